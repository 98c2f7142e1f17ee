"""Collects changes to a file as replacements of its text, so all else stays."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import libcst as cst

from .findings import Finding, entry_for
from .flow import Flow
from .imports import local_name
from .python_file import Node, PythonFile

# Placeholders, which tidy.py turns into what needs the syntax tree.
REMOVED = "__migrate_removed__"
UNWRAPPED = "__migrate_unwrapped__"
ATOMS = cst.Name, cst.Attribute, cst.Call, cst.Subscript, cst.Integer, cst.SimpleString


def aligned(code: str, indent: str) -> str:
    """Move a bracket's lines so that the one that closes it has ``indent``."""
    last = re.search(r"[\r\n]([ \t]*)[\])}][^\r\n]*\Z", code)
    if not last or re.search(r"\"{3}|'{3}|\\[\r\n]", code):  # a string may span lines
        return code
    return re.sub(rf"(?<=[\r\n]){last[1]}(?![\r\n])", indent, code)


def with_subject(comment: cst.Comment, file: PythonFile) -> str:
    """Away from its argument's line, a comment must say what it is about."""
    argument = file.around(comment, cst.Arg)
    if argument and argument.keyword and file.line(argument) == file.line(comment):
        return f"# {argument.keyword.value}: {comment.value.lstrip('# ')}"
    return comment.value


class Edits:
    def __init__(self, file: PythonFile) -> None:
        self.file, self.flow = file, Flow(file)
        self.replacements: dict[tuple[int, int], str] = {}
        self.preludes: dict[Any, list[str]] = {}  # by statement
        self.marks: dict[tuple[Any, str], Finding] = {}
        self.notes: list[Finding] = []
        self.spent: set[Any] = set()  # bindings to remove if nothing uses them now
        self.needed: dict[str, str] = {}  # imports and helpers, with their local names

    def replace(self, node: Node, text: str) -> None:
        self.replacements[self.file.start(node), self.file.end(node)] = text

    def remove(self, statement: cst.BaseSmallStatement) -> None:
        self.replace(statement, REMOVED)

    def unwrap(self, block: cst.With, item: cst.WithItem) -> None:
        """Drop one context manager, and the ``with`` if it was the only one."""
        others = [self.code(one).rstrip(", ") for one in block.items if one is not item]
        header = self.file.start(block), self.file.start(block.whitespace_before_colon)
        self.replacements[header] = f"with {', '.join(others) or UNWRAPPED}"

    def before(self, node: Node, lines: Iterable[str]) -> None:
        self.preludes.setdefault(self.file.statement_of(node), []).extend(lines)

    def mark(self, node: Node, reason: str, entry: str) -> None:
        finding = Finding(self.file.line(node), reason, entry_for(entry))
        self.marks.setdefault((self.file.statement_of(node), reason), finding)

    def is_marked(self, node: Node) -> bool:
        return any(self.file.statement_of(node) is place for place, _ in self.marks)

    def note(self, node: Node, reason: str, entry: str) -> None:
        self.notes.append(Finding(self.file.line(node), reason, entry_for(entry)))

    def is_replaced(self, node: Node) -> bool:
        start, end = self.file.start(node), self.file.end(node)
        return any(a <= start and end <= b for a, b in self.replacements)

    def code(self, node: Node) -> str:
        """Its text, with the changes made so far."""
        text = self.spliced(
            self.file.start(node), self.file.end(node), self.replacements
        )
        bare = isinstance(node, cst.Tuple | cst.GeneratorExp | cst.NamedExpr)
        # A node's own parentheses lie outside its position, with a few exceptions.
        needed = getattr(node, "lpar", None) and (bare or re.search("[\r\n]", text))
        return f"({text})" if needed else text

    def atom(self, node: Node) -> str:
        """Its code, safe to put beside any operator."""
        return self.code(node) if isinstance(node, ATOMS) else f"({self.code(node)})"

    def spliced(self, start: int, end: int, changes: dict[tuple[int, int], str]) -> str:
        parts = []
        for first, last in sorted(changes, key=lambda s: (s[0], s[0] != s[1], -s[1])):
            if start <= first and last <= end:
                parts += [self.file.text[start:first], changes[first, last]]
                start = last
        return "".join(parts) + self.file.text[start:end]

    def need(self, name: str) -> str:
        """The file's name for an import or a helper from helpers.py."""
        if name not in self.needed:
            self.needed[name] = local_name(self.file, name)
        return self.needed[name]

    def fresh(self, name: str, place: Node) -> str:
        """A variable's name that hides nothing there."""
        while name in self.file.scopes[place]:
            name = f"fsdp_{name}"
        return name

    def call(self, function: str, args: Sequence[str], at: Node, used: int = 0) -> str:
        """A call that fits the line. ``used`` is the width of what stands before it."""
        indent, unit = self.file.indent_of(at), self.file.module.default_indent
        joined, newline = ", ".join(args), self.file.module.default_newline
        if (
            len(indent.expandtabs(4)) + used + len(f"{function}({joined})") <= 88
            and newline not in joined
        ):
            return f"{function}({joined})"
        fits = (
            len((indent + unit).expandtabs(4) + joined) <= 84 and newline not in joined
        )
        lines = [joined] if fits else [f"{aligned(a, indent + unit)}," for a in args]
        inner = "".join(f"{indent}{unit}{line}{newline}" for line in lines)
        return f"{function}({newline}{inner}{indent})"

    def replace_by_call(self, node: Node, function: str, *args: str) -> None:
        used = self.file.places[node].start.column - len(self.file.indent_of(node))
        self.replace(node, self.call(function, args, node, used))

    def apply(self) -> str:
        file, changes = self.file, dict(self.replacements)
        leads: dict[Any, list[str]] = {}
        for comment in file.all(cst.Comment):  # those in replaced code move above it
            place = file.start(comment)
            texts = [new for (a, b), new in changes.items() if a <= place < b]
            kept = [*texts, *self.preludes.get(file.statement_of(comment), [])]
            if texts and not any(comment.value in text for text in kept):
                moved = with_subject(comment, file)
                leads.setdefault(file.statement_of(comment), []).append(moved)
        for (statement, _), finding in self.marks.items():
            lines = finding.comment(file.indent_of(statement))
            leads.setdefault(statement, []).extend(lines)
        for statement in {*leads, *self.preludes}:
            start = file.start(statement)
            lines = [*leads.get(statement, []), *self.preludes.get(statement, [])]
            after = file.module.default_newline + file.indent_of(statement)
            changes[start, start] = "".join(line + after for line in lines)
        return self.spliced(0, len(file.text), changes)
