"""Imports point one way."""

import ast
from importlib.util import resolve_name

import pytest
from support import ROOT

# Each part of the package, and the other parts that it may import.
KIT = {"kit", "kit.run", "kit.text", "kit.hf"}
BELOW_TOOLS = KIT | {"processes", "recipe_files"}
MAY_IMPORT = {
    "kit": set(),
    "kit.run": {"kit"},
    "kit.text": {"kit", "kit.run"},
    "kit.hf": {"kit", "kit.run", "kit.text"},
    "recipe_files": set(),
    "processes": {"kit", "recipe_files"},
    "catalogue": BELOW_TOOLS,
    "check": BELOW_TOOLS | {"catalogue"},
    "migrate": BELOW_TOOLS,
    "plan": BELOW_TOOLS,
    "runner": BELOW_TOOLS | {"catalogue"},
    "cli": {"kit", "check", "migrate", "plan", "runner"},
    "__main__": {"cli"},
    "__init__": set(),
}


def imports_in(source, package=""):
    """Every absolute name that is imported, inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def modules_under(folder):
    """Each module's name, and what it imports."""
    found = {}
    for path in sorted((ROOT / folder).rglob("*.py")):
        *package, name = path.relative_to(ROOT).with_suffix("").parts
        imported = imports_in(path.read_bytes(), ".".join(package))
        found[".".join([*package, name])] = set(imported)
    assert found, folder
    return found


def part_of(name):
    """Which part of our package a name is in, if any."""
    top, *rest = name.split(".")
    if top != "fsdp2_cookbook" or not rest:
        return None
    return ".".join(rest[:2]) if ".".join(rest[:2]) in KIT else rest[0]


def against_the_direction(modules):
    return [
        f"{module} imports {name}"
        for module, names in modules.items()
        for name in names
        if part_of(name) not in {None, part_of(module), *MAY_IMPORT[part_of(module)]}
    ]


def reached_from(module, modules):
    """What a module imports, itself or through others of ours."""
    seen, unread = set(), [module]
    while unread:
        for name in modules[unread.pop()] - seen:
            seen.add(name)
            unread += [one for one in (name, name.rpartition(".")[0]) if one in modules]
    return seen


def test_each_part_imports_only_those_below_it():
    assert not against_the_direction(modules_under("fsdp2_cookbook"))


@pytest.mark.parametrize(
    ("module", "line"),
    [
        ("kit.run.metrics", "from ..text.batches import Rows"),
        ("kit.ranks", "from .run import folder"),
        ("kit.text.tokens", "def late():\n    from .. import hf"),
        ("plan.trace", "import fsdp2_cookbook.runner.recipes"),
        ("catalogue.runs", "from ..runner import inline"),
    ],
)
def test_an_import_the_wrong_way_is_seen(module, line):
    module = f"fsdp2_cookbook.{module}"
    names = set(imports_in(line, module.rpartition(".")[0]))
    assert against_the_direction({module: names})


@pytest.mark.parametrize(
    ("folder", "banned"),
    [
        ("run", ("argparse", "peft", "tokenizers", "transformers")),
        ("text", ("peft", "transformers")),
    ],
)
def test_the_kits_lower_folders_do_without(folder, banned):
    modules = modules_under("fsdp2_cookbook")
    for module in modules_under(f"fsdp2_cookbook/kit/{folder}"):
        found = [n for n in reached_from(module, modules) if n.split(".")[0] in banned]
        assert not found, module


def test_reading_data_does_not_import_the_launcher():
    modules = modules_under("fsdp2_cookbook")
    for module in modules_under("fsdp2_cookbook/kit/text"):
        found = [n for n in reached_from(module, modules) if ".kit.launch" in n]
        assert not found, module


@pytest.mark.parametrize("folder", ["recipes", "troubleshooting"])
def test_recipes_and_entries_import_only_the_kit_and_never_each_other(folder):
    scripts = modules_under(folder)
    siblings = {name.rpartition(".")[2] for name in scripts} | {folder}
    for script, names in scripts.items():
        for name in names:
            assert part_of(name) in {None, *KIT}, f"{script} imports {name}"
            assert name.split(".")[0] not in siblings, f"{script} imports {name}"
