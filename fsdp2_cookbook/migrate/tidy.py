"""Removes what the rewrite has left unused, and keeps its comments."""

from collections.abc import Collection, Sequence
from typing import Any

import libcst as cst
from libcst import matchers
from libcst.codemod import CodemodContext
from libcst.codemod.visitors import RemoveImportsVisitor

from .edits import REMOVED, UNWRAPPED
from .python_file import PythonFile

ONLY_PASS = matchers.SimpleStatementLine([matchers.Pass()])


class Prune(cst.CSTTransformer):
    def __init__(self, unused: Collection[cst.CSTNode]) -> None:
        self.unused = unused

    def leave_SimpleStatementLine(self, original_node: Any, updated_node: Any) -> Any:
        if original_node not in self.unused:
            return updated_node
        inner = [c for part in updated_node.body for c in comments_in(part)]
        return updated_node.with_changes(
            body=[cst.Expr(cst.Name(REMOVED))],
            leading_lines=[*updated_node.leading_lines, *inner],
        )

    def leave_IndentedBlock(self, original_node: Any, updated_node: Any) -> Any:
        body, footer = without_placeholders(updated_node.body)
        body = body or [cst.SimpleStatementLine([cst.Pass()])]
        return updated_node.with_changes(
            body=body, footer=[*footer, *updated_node.footer]
        )

    def leave_Module(self, original_node: Any, updated_node: Any) -> Any:
        body, footer = without_placeholders(updated_node.body)
        return updated_node.with_changes(
            body=body, footer=[*footer, *updated_node.footer]
        )


def comments_in(node: cst.CSTNode) -> list[Any]:
    found: Any = matchers.findall(node, matchers.Comment())
    return [cst.EmptyLine(comment=comment) for comment in found]


def is_named(node: Any, name: str) -> bool:
    return isinstance(node, cst.Name) and node.value == name


def without_placeholders(statements: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The statements, and the comments that are left over after the last."""
    kept, waiting = [], list[Any]()
    for statement in statements:
        inner, after = [statement], []
        if isinstance(statement, cst.With) and is_named(
            statement.items[0].item, UNWRAPPED
        ):
            block: Any = statement.body
            waiting += statement.leading_lines
            if isinstance(block, cst.IndentedBlock):
                waiting += comments_in(block.header)
                inner, after = list(block.body), list(block.footer)
                inner = [s for s in inner if not matchers.matches(s, ONLY_PASS)]
            else:
                inner = [
                    cst.SimpleStatementLine(block.body, [], block.trailing_whitespace)
                ]
        for one in inner:
            line = isinstance(one, cst.SimpleStatementLine)
            if line and all(
                is_named(getattr(s, "value", 0), REMOVED) for s in one.body
            ):
                waiting += [*one.leading_lines, *comments_in(one.trailing_whitespace)]
                continue
            if waiting:
                spaced = any(not lead.comment for lead in one.leading_lines[:1])
                if spaced and not any(lead.comment for lead in waiting):
                    waiting = waiting[len(one.leading_lines) :]
                one = one.with_changes(leading_lines=[*waiting, *one.leading_lines])
            kept.append(one)
            waiting = []
        waiting += after
    return kept, [line for line in waiting if line.comment]


def squeezed(name: str, value: str) -> tuple[str, str]:
    """What tells an assignment from others, before the rewrite and after."""
    return name, "".join(value.split()).strip("()")


def unused_lines(file: PythonFile, spent: Collection[tuple[str, str]]) -> list[Any]:
    found = []
    node: Any
    for node in (*file.all(cst.Assign), *file.all(cst.AnnAssign)):
        target, *more = [one.target for one in getattr(node, "targets", [node])]
        line = file.parents[node]
        if (
            more
            or not node.value
            or not isinstance(target, cst.Name)
            or len(line.body) > 1
        ):
            continue
        if squeezed(target.value, file.text_of(node.value)) in spent:
            bindings = file.scopes[target][target.value]
            if not any(one.references for one in bindings):
                found.append(line)
    return found


def tidy(text: str, spent: Collection[tuple[str, str]], used: Collection[str]) -> str:
    """``used`` holds the imported names that the file used before the rewrite."""
    while True:
        file = PythonFile(text)
        pruned = file.module.visit(Prune(unused_lines(file, spent))).code
        if pruned == text:
            break
        text = pruned
    context = CodemodContext()
    for alias in file.all(cst.ImportAlias):
        node = file.parents[alias]
        module = file.text_of(node.module) if getattr(node, "module", None) else ""
        full = f"{module}.{alias.evaluated_name}".strip(".")
        if full.startswith("torch.distributed.fsdp") or full in used:
            name = alias.evaluated_name if module else None
            RemoveImportsVisitor.remove_unused_import(
                context, module or full, name, alias.evaluated_alias
            )
    return (
        RemoveImportsVisitor(context)
        .transform_module(file.module)
        .code.replace(REMOVED, "pass")
    )
