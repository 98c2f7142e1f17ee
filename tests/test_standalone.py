"""Standalone copies, and when a recording is made anew."""

import ast
import re
import subprocess
import sys
import tomllib

import pytest

from fsdp2_cookbook.runner import recording
from fsdp2_cookbook.runner.cells import split_cells
from fsdp2_cookbook.runner.inline import KIT, NameClash, inline_kit, kit_definitions
from fsdp2_cookbook.runner.recipes import Recipe, all_recipes, find_recipe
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


SMALL = '''"""
Title
=====

Purpose.
"""

from __future__ import annotations

import os

import torch.distributed as dist

dist.init_process_group("gloo")
os.write(1, b"below Python\\n")

# %%
# Prose.


def later(x: NotDefined):
    """A docstring."""


print("rank", dist.get_rank(), "50%\\rdone")  # a comment
'''


def small_recipe(tmp_path, *edit):
    (tmp_path / "small.py").write_text(SMALL.replace(*edit) if edit else SMALL)
    return Recipe(tmp_path / "small.py")


@pytest.mark.parametrize(
    ("old", "new", "reruns"),
    [
        ("Purpose.", "Another\npurpose.", False),
        ("# Prose.", "# More.\n\n# %%\n# A new section.", False),
        ("A docstring.", "Reworded.", False),
        ("# a comment", "", False),
        ('"rank"', '"Rank"', True),
        ("\nprint", "\n# %%\n\nprint", True),
    ],
)
def test_only_code_changes_the_fingerprint(old, new, reruns, tmp_path):
    before = recording.fingerprint(small_recipe(tmp_path))
    assert (recording.fingerprint(small_recipe(tmp_path, old, new)) != before) == reruns


@pytest.mark.ranks
def test_a_recording_is_by_cell_and_rank_and_is_reused(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "gpu_count", lambda: 0)
    first = recording.record(small_recipe(tmp_path), tmp_path)
    assert first.outputs == [["below Python\n"] * 2, ["done\n"] * 2]
    assert recording.gpu_recording(small_recipe(tmp_path), tmp_path) is None

    monkeypatch.setattr(recording, "make_recording", lambda *_: "made anew")
    assert recording.record(small_recipe(tmp_path, "Prose", "Words"), tmp_path) == first
    assert recording.record(small_recipe(tmp_path, "50", "60"), tmp_path) == "made anew"

    stored = first.folder / "recording.json"
    stored.write_text(stored.read_text().replace('"gpu": ""', '"gpu": "imagined"'))
    assert recording.gpu_recording(small_recipe(tmp_path), tmp_path).gpu == "imagined"
    assert not recording.gpu_recording(small_recipe(tmp_path, "50", "60"), tmp_path)

    monkeypatch.setattr(recording, "installed_versions", lambda _: {"torch": "newer"})
    assert recording.record(small_recipe(tmp_path), tmp_path) == "made anew"


@pytest.mark.ranks
def test_our_package_cannot_be_imported_in_a_recording(tmp_path):
    recipe = small_recipe(tmp_path, "import os\n", "import os, fsdp2_cookbook\n")
    with pytest.raises(recording.RecipeFailed, match="ModuleNotFoundError"):
        recording.make_recording(recipe, 1, tmp_path / "kept")
    assert not (tmp_path / "kept").exists()
