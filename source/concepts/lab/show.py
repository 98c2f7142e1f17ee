"""Tables and provenance, as outputs of a page's cell."""

from collections.abc import Mapping, Sequence

# What the running cell has shown so far: each output's kind, and its text.
SHOWN: list[tuple[str, str]] = []


def table(rows: Sequence[Mapping[str, object]], align: str = "") -> None:
    """``align`` has "l" or "r" for each column. By default only the first is "l"."""
    sides = align or "l".ljust(len(rows[0]), "r")
    rule = [":--" if side == "l" else "--:" for side in sides]
    cells = [[f"{c:,}" if type(c) is int else str(c) for c in r.values()] for r in rows]
    lines = [f"| {' | '.join(line)} |" for line in (list(rows[0]), rule, *cells)]
    say("\n".join(lines))


def say(text: str) -> None:
    SHOWN.append(("markdown", text))


def provenance(what: str) -> None:
    """The page adds where and when it was measured."""
    SHOWN.append(("provenance", what))


def megabytes(nbytes: float) -> str:
    return f"{nbytes / 1e6:.2f}"
