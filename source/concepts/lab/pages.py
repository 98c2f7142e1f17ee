"""Runs a concept page's cells, whose assertions hold its formulas to a real run."""

import re
import traceback
from functools import cache, partial
from typing import Any

from fsdp2_cookbook.processes.fingerprints import fingerprint, sources_in
from fsdp2_cookbook.processes.recordings import (
    Recordable,
    Recording,
    RunFailed,
    made_here,
)

from .results import PAGES, RANKS, measured
from .show import SHOWN

CELL = re.compile(r"(?ms)^```\{cell\}\n(?::[^\n]*\n)*(.*?)^```$")


def page_names() -> list[str]:
    return sorted(path.stem for path in PAGES.glob("*.md") if path.stem != "index")


def cells_of(page: str) -> list[str]:
    return CELL.findall((PAGES / f"{page}.md").read_text("utf-8"))


def run_page(page: str) -> Recording:
    names: dict[str, Any] = {}
    cells, files = [], dict[str, bytes]()
    for number, code in enumerate(cells_of(page), 1):
        SHOWN.clear()
        try:
            exec(compile(code, f"{page}.md, cell {number}", "exec"), names)
        except AssertionError as error:
            raise RunFailed(traceback.format_exc()) from error
        outputs = []
        for kind, text in SHOWN:
            if kind == "svg":  # a file of its own, to which the output refers
                file = f"{len(files)}.svg"
                files[file], text = text.encode(), file
            outputs.append([kind, text])
        cells.append(outputs)
    output: dict[str, Any] = {"cells": cells}
    if "step_through" in names:  # so that a browser test can hold the picture to it
        output["step"] = measured("step")
    return made_here(output, RANKS, ["torch"], files=files)


@cache
def recordable_page(page: str) -> Recordable:
    code = fingerprint([*cells_of(page), *sources_in(PAGES)])
    return Recordable(f"concepts/{page}", code, partial(run_page, page))
