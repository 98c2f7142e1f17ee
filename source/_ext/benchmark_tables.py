"""Directives that turn the committed results of ``make bench`` into tables."""

import json
from statistics import median
from typing import Any

from directives import Generated
from sphinx.application import Sphinx

COLUMNS = {  # a measurement's key: its heading, and the size of its unit
    "seconds": ("Time (ms)", 1e-3),
    "lost_seconds": ("Time lost in all (ms)", 1e-3),
    "library_seconds": ("The tokenizer alone (ms)", 1e-3),
    "peak_bytes": ("Peak memory (MB)", 1e6),
    "wasted": ("Wasted token slots (%)", 1e-2),
    "same_loss": ("Same loss", 1),
    "best": ("Chosen", 1),
}


def table(head: list[str], rows: list[list[str]]) -> str:
    lines = [head, ["---", *["--:"] * (len(head) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def ratio_table(report: dict[str, Any]) -> str:
    rows = []
    for key, ratio in report["ratios"].items():
        spread = " to ".join(f"{x:.2f}" for x in report["quartiles"].get(key, []))
        target = report["targets"][key]
        verdict = "met" if ratio <= target else "**missed**"
        rows.append([f"`{key}`", f"{ratio:.3f}", spread, f"{target:.2f}", verdict])
    versions = ", ".join(" ".join(pair) for pair in report["versions"].items())
    dates = " and ".join(sorted({report["date"], *report.get("dates", {}).values()}))
    where = f"Measured on {report['hardware']}, with {versions}, on {dates}."
    return f"{where}\n\n" + table(["Ratio", "Median", "Quartiles", "At most", ""], rows)


def part_table(part: dict[str, Any]) -> str:
    keys = [key for key in COLUMNS if any(key in one for one in part.values())]

    def cell(value: Any, key: str) -> str:
        if value is None or isinstance(value, bool):
            return {None: "", False: "no", True: "yes"}[value]
        middle = median(value) if isinstance(value, list) else value
        return f"{middle / COLUMNS[key][1]:,.0f}"

    rows = [[name, *(cell(one.get(k), k) for k in keys)] for name, one in part.items()]
    return table(["", *(COLUMNS[key][0] for key in keys)], rows)


class Benchmark(Generated):
    """``FILE ratios``, or ``FILE PART`` or ``FILE PART/TABLE`` for its medians."""

    required_arguments = 2

    def markdown(self) -> str:
        name, part = self.arguments
        report = json.loads((self.env.srcdir / "benchmarks" / name).read_bytes())
        if part == "ratios":
            return ratio_table(report)
        measured = report["measured"]
        for key in part.split("/"):
            measured = measured[key]
        return part_table(measured)


def setup(app: Sphinx) -> dict[str, Any]:
    app.add_directive("benchmark", Benchmark)
    return {"parallel_read_safe": True}
