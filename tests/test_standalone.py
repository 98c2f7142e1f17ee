"""Standalone copies."""

import ast
import re
import subprocess
import sys
import tomllib

import pytest

from fsdp2_cookbook.runner.cells import split_cells
from fsdp2_cookbook.runner.inline import KIT, NameClash, inline_kit, kit_definitions
from fsdp2_cookbook.runner.recipes import all_recipes, find_recipe
from fsdp2_cookbook.runner.standalone import copy_recipe, standalone_files

every_recipe = pytest.mark.parametrize("recipe", all_recipes(), ids=lambda r: r.name)


@every_recipe
def test_a_copy_has_a_header_and_needs_nothing_of_ours(recipe, tmp_path):
    files = standalone_files(recipe)
    assert not any("fsdp2_cookbook" in text for text in files.values())
    script = files[f"{recipe.name}.py"]
    block = re.match(r"# /// script\n(.*?)# ///\n", script, re.S)[1]
    header = tomllib.loads(re.sub(r"(?m)^# ", "", block))
    assert set(recipe.needs.requirements) < set(header["dependencies"])
    assert sum(cell.key for cell in split_cells(script)) >= 1

    copy_recipe(recipe, tmp_path)
    lint = ["ruff", "check", "--isolated", "--no-cache", "--select=F401,F821", tmp_path]
    subprocess.run([sys.executable, "-m", *lint], check=True)


@pytest.mark.parametrize(
    ("name", "most"), [("minimal_training", 200), ("pretrain", 300), ("finetune", 300)]
)
def test_pipelines_stay_short_and_their_kit_is_verbatim(name, most):
    (_, script), *kit = standalone_files(find_recipe(name)).items()
    assert len(script.splitlines()) <= most
    assert bool(kit) == ("kit" in script) == (name != "minimal_training")
    assert all(text == (KIT.parent / path).read_text() for path, text in kit)
    assert any("\nimport transformers" in text for _, text in kit) == (
        name == "finetune"
    )


def test_names_of_recipes_are_unique_and_unnumbered():
    names = [recipe.name for recipe in all_recipes()]
    assert len(set(names)) == len(names) and not any(n[0].isdigit() for n in names)


def test_the_kit_imports_nothing_above_itself():
    for path in KIT.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not re.search(r"\.\.|fsdp2_cookbook|sphinx", ast.unparse(node))


def test_only_what_is_used_is_inlined():
    copy = inline_kit("from fsdp2_cookbook.kit.checks import weights_of\n")
    assert "def whole(" in copy and "def assert_same(" not in copy


@pytest.mark.parametrize(
    "line", ["for whole in []: ...", "nn = 1", "import x as Tensor"]
)
def test_a_clash_with_the_kit_fails(line):
    with pytest.raises(NameClash):
        inline_kit(f"from fsdp2_cookbook.kit.checks import weights_of\n{line}\n")


def test_a_name_defined_twice_in_the_kit_fails(tmp_path):
    for name in ("a.py", "b.py"):
        (tmp_path / name).write_text('"""Doc."""\nLIMIT = 1\n')
    with pytest.raises(NameClash, match="LIMIT"):
        kit_definitions(tmp_path)
