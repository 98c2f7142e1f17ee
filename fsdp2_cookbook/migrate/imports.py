"""Gives a migrated file the imports and helpers that its new code names."""

import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import libcst as cst

from .helpers import HELPERS, IMPORTS
from .python_file import PythonFile


def aliased(name: str, alias: str) -> str:
    return name if alias == name else f"{name} as {alias}"


def top_imports(file: PythonFile) -> list[Any]:
    lines = [
        line for line in file.module.body if isinstance(line, cst.SimpleStatementLine)
    ]
    return [
        line for line in lines if isinstance(line.body[-1], cst.Import | cst.ImportFrom)
    ]


def imported_as(file: PythonFile, target: str) -> str | None:
    """The name under which the file imports it, if nothing else takes that name."""
    for line in top_imports(file):
        node = line.body[-1]
        prefix = (
            f"{file.text_of(node.module)}." if getattr(node, "module", None) else ""
        )
        for alias in () if isinstance(node.names, cst.ImportStar) else node.names:
            full, name = prefix + alias.evaluated_name, alias.evaluated_alias
            if full == target and not getattr(node, "relative", None):
                name = name or alias.evaluated_name
                if not is_bound(file, name.partition(".")[0], by_import=False):
                    return name
            elif (
                not (prefix or name)
                and full.startswith(f"{target}.")
                and "." not in target
            ):
                return target  # as `import torch.nn` gives `torch`
    return None


def is_bound(file: PythonFile, name: str, by_import: bool = True) -> bool:
    return any(
        by_import or not isinstance(one.node, cst.Import | cst.ImportFrom)
        for scope in set(filter(None, file.scopes.values()))
        for one in scope.assignments[name]
    )


def local_name(file: PythonFile, name: str) -> str:
    if name in IMPORTS and (known := imported_as(file, IMPORTS[name])):
        return known
    if name == "torch" and not is_bound(file, name, by_import=False):
        return name
    while is_bound(file, name):
        name = f"fsdp_{name}"
    return name


def additions(file: PythonFile, needed: Mapping[str, str]) -> dict[int, str]:
    """The text to insert, by its place in the file."""
    helpers = [template for name, template in HELPERS.items() if name in needed]
    used = {name for template in helpers for name in template.get_identifiers()}
    names = {name: local_name(file, name) for name in used} | dict(needed)
    plain, grouped = [], defaultdict(list)
    for name, target in IMPORTS.items():
        if name in names and not imported_as(file, target):
            module, _, own = target.rpartition(".")
            if name in ("torch", "dist"):
                plain.append(f"import {aliased(target, names[name])}")
            else:
                grouped[module].append(aliased(own, names[name]))
    unit, standard = file.module.default_indent, list[str]()
    for module, items in sorted(grouped.items()):
        line = f"from {module} import {', '.join(items)}"
        if len(line) > 88:
            listed = "".join(f"{unit}{item},\n" for item in items)
            line = f"from {module} import (\n{listed})"
        (plain if module.startswith("torch") else standard).append(line)
    functions = [f"\n\n{t.substitute(names)}".replace("    ", unit) for t in helpers]

    first, middle, last = places_for_imports(file)
    texts: dict[int, str] = defaultdict(str)
    for place, lines in ((first, standard), (middle, plain), (last, functions)):
        if lines:
            start = "\n" if place > 0 and file.text[place - 1] not in "\r\n" else ""
            texts[place] += start + "".join(f"{line}\n" for line in lines)
    if functions:
        following = file.text[last:]
        blank = following[: len(following) - len(following.lstrip("\r\n"))]
        texts[last] += "\n" * (2 - blank.count(file.module.default_newline))
    return {k: v.replace("\n", file.module.default_newline) for k, v in texts.items()}


def places_for_imports(file: PythonFile) -> tuple[int, int, int]:
    """After the standard library's, after FSDP1's, and after those around that."""
    body, imports = list(file.module.body), top_imports(file)
    if not imports:
        first: Any = body[file.module.get_docstring() is not None]
        start = file.line_starts[
            file.line([*getattr(first, "decorators", ()), first][0]) - 1
        ]
        return start, start, start
    anchor = next((one for one in imports if "fsdp" in file.text_of(one)), None)
    run = [anchor or imports[0]]
    for line in body[body.index(run[0]) + 1 :]:
        if line not in imports:
            break
        run.append(line)

    def after(line: Any) -> int:
        return file.line_starts[file.places[line].end.line]

    def is_standard(line: Any) -> bool:
        node = line.body[-1]
        named = getattr(node, "module", None)
        text = file.text_of(named or node).removeprefix("import ").split()[0].strip(",")
        return text.partition(".")[0] in sys.stdlib_module_names

    earlier = imports[: imports.index(run[-1]) + 1]
    standard = [after(line) for line in earlier if is_standard(line)]
    top = file.line_starts[file.line(imports[0]) - 1]
    return max(standard, default=top), after(anchor or run[-1]), after(run[-1])
