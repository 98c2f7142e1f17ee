"""Where the recipes and the troubleshooting entries are, for the runner and tools."""

import ast
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).resolve().parent
# A wheel carries the recipes inside the package; a checkout has them beside it.
RECIPES = next(
    p for p in (PACKAGE / "recipes", PACKAGE.parent / "recipes") if p.is_dir()
)
TROUBLESHOOTING = RECIPES.with_name("troubleshooting")


def recipe_path(name: str) -> Path:
    (path,) = RECIPES.glob(f"*/{name}.py")
    return path


def definitions_of(name: str) -> dict[str, Any]:
    """A recipe's imports, functions, classes and constants, without running it."""

    def is_definition(node: ast.stmt) -> bool:
        if isinstance(node, ast.Assign):
            return ast.unparse(node.targets[0]).isupper()
        return isinstance(
            node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef
        )

    path = recipe_path(name)
    body = list(filter(is_definition, ast.parse(path.read_bytes()).body))
    names: dict[str, Any] = {}
    exec(compile(ast.Module(body, []), path, "exec"), names)
    return names
