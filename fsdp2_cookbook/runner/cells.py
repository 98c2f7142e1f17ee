"""Splits a recipe into its cells, as sphinx-gallery's format has them."""

import ast
import itertools
import re
from dataclasses import dataclass

MARKER = re.compile(r"# %%( \[key\])?$")


@dataclass(frozen=True)
class Cell:
    prose: str  # reStructuredText
    code: str
    line: int  # where the code starts, from 1
    key: bool  # shown again at the top of the page


def split_cells(source: str) -> list[Cell]:
    """The first cell's prose is the docstring; a later one's, the comment on top."""
    lines, module = source.splitlines(), ast.parse(source)
    docstring = ast.get_docstring(module)
    start = (module.body[0].end_lineno or 0) if docstring else 0
    markers = [at for at, line in enumerate(lines) if MARKER.match(line)]

    def cell(prose: str, first: int, end: int, key: bool = False) -> Cell:
        while first < end and not lines[first].strip():
            first += 1
        return Cell(prose, "\n".join(lines[first:end]).rstrip(), first + 1, key)

    cells = [cell(docstring or "", start, [*markers, len(lines)][0])]
    for at, end in itertools.pairwise([*markers, len(lines)]):
        below = lines[at + 1 : end]
        comment = list(itertools.takewhile(lambda line: line.startswith("#"), below))
        prose = "\n".join(line[2:] for line in comment)
        cells.append(cell(prose, at + 1 + len(comment), end, "[key]" in lines[at]))
    return cells
