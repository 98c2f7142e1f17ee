"""Splits an entry's code, which branches on ``FIXED``, into its two versions."""

import ast


def branch_taken(node: ast.If | ast.IfExp, fixed: bool) -> bool | None:
    """Whether the condition holds, if it is ``FIXED`` or ``not FIXED``."""
    return {"FIXED": fixed, "not FIXED": not fixed}.get(ast.unparse(node.test))


def without_statement(source: str, node: ast.If, holds: bool) -> str:
    lines = source.splitlines(keepends=True)
    first, body_end, end = node.lineno, node.body[-1].end_lineno or 0, node.end_lineno
    # Cut by lines and not by statements, so that comments stay.
    branch = lines[first:body_end] if holds else lines[body_end + 1 : end]
    kept = [line.removeprefix("    ") for line in branch]
    return "".join([*lines[: first - 1], *kept, *lines[end:]])


def without_expression(source: str, node: ast.IfExp, holds: bool) -> str:
    whole = ast.get_source_segment(source, node) or ""
    kept = ast.get_source_segment(source, node.body if holds else node.orelse) or ""
    return source.replace(whole, kept)


def version_of(source: str, fixed: bool) -> str:
    """The code as someone would have written it who knew of one version only."""
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.If | ast.IfExp):
            continue
        if (holds := branch_taken(node, fixed)) is None:
            continue
        if isinstance(node, ast.If):
            return version_of(without_statement(source, node, holds), fixed)
        return version_of(without_expression(source, node, holds), fixed)
    return source
