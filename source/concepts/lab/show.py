"""Tables and provenance, as outputs of a notebook's cell."""

from collections.abc import Mapping, Sequence

from IPython.display import Markdown, display

from .results import measured


def table(rows: Sequence[Mapping[str, object]], align: str = "") -> None:
    """``align`` has "l" or "r" for each column. By default only the first is "l"."""
    sides = align or "l".ljust(len(rows[0]), "r")
    rule = [":--" if side == "l" else "--:" for side in sides]
    cells = [[f"{c:,}" if type(c) is int else str(c) for c in r.values()] for r in rows]
    lines = [f"| {' | '.join(line)} |" for line in (list(rows[0]), rule, *cells)]
    say("\n".join(lines))


def say(text: str) -> None:
    display(Markdown(text))


def provenance(what: str) -> None:
    text = f"{what} Measured on {measured('hardware')}. None of it has run on a GPU."
    say(f"```{{container}} provenance\n{text}\n```")


def megabytes(nbytes: float) -> str:
    return f"{nbytes / 1e6:.2f}"
