"""Digests of code that ignore its prose, its layout and where our own names live."""

import ast
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path


def is_ignored(node: object) -> bool:
    match node:
        case ast.Expr(ast.Constant(str())):  # a docstring
            return True
        case ast.ImportFrom(module, _, level):
            return level > 0 or str(module).startswith("fsdp2_cookbook.")
    return False


def outline(node: object) -> object:
    """Like ``ast.dump``, which differs from one version of Python to the next."""
    if isinstance(node, list):
        return [outline(item) for item in node if not is_ignored(item)]
    if isinstance(node, ast.JoinedStr):  # some versions add empty pieces to f-strings
        pieces = [one for one in node.values if getattr(one, "value", None) != ""]
        return ["JoinedStr", outline(pieces)]
    if isinstance(node, ast.AST):
        fields = {
            k: outline(v) for k, v in ast.iter_fields(node) if v not in (None, [])
        }
        return [type(node).__name__, fields]
    return ascii(node)


def fingerprint(sources: Iterable[str], *settings: object) -> str:
    """Of some pieces of Python, and of whatever else decides what they print."""
    outlines = [outline(ast.parse(source)) for source in sources]
    text = json.dumps([outlines, settings], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def sources_in(folder: Path, pattern: str = "*.py") -> list[str]:
    return [path.read_text("utf-8") for path in sorted(folder.rglob(pattern))]
