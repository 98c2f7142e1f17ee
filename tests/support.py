"""Helpers that tests and the scripts in on_ranks/ share. It does not need pytest."""

import ast
import json
from pathlib import Path

from fsdp2_cookbook.runner.recipes import find_recipe

ROOT = Path(__file__).resolve().parents[1]
ON_RANKS = ROOT / "tests" / "on_ranks"


def definitions_of(name):
    """A recipe's imports, functions, classes and constants, without running it."""
    recipe = find_recipe(name)

    def is_definition(node):
        if isinstance(node, ast.Assign):
            return ast.unparse(node.targets[0]).isupper()
        return isinstance(
            node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef
        )

    body = list(filter(is_definition, ast.parse(recipe.source).body))
    names = {}
    exec(compile(ast.Module(body, []), recipe.path, "exec"), names)
    return names


def metrics_of(folder):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def doctest_pages():
    pages = sorted((ROOT / "source").glob("*.md"))
    return [str(page) for page in pages if "```pycon" in page.read_text()]
