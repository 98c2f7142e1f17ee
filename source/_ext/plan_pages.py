"""Puts the planner's figures on pages. Its traces are kept in build/plan."""

import hashlib
import json
import shlex
from collections.abc import Callable
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmark_tables import table
from directives import Generated, fenced
from sphinx.application import Sphinx

from fsdp2_cookbook.cli import build_parser
from fsdp2_cookbook.kit.launch import hush_torchao
from fsdp2_cookbook.plan.command import plan
from fsdp2_cookbook.plan.timeline import KINDS
from fsdp2_cookbook.recipe_files import RECIPES
from fsdp2_cookbook.runner.recipes import find_recipe

ROOT = RECIPES.parent
CACHE = ROOT / "build" / "plan"
CALCULATOR = "will_it_fit"


@cache
def code_and_versions() -> bytes:
    files = [
        find_recipe("finetune").path,
        Path(__file__).with_name("calculator_data.py"),
    ]
    for package in ("kit", "plan"):
        files += sorted((ROOT / "fsdp2_cookbook" / package).glob("*.py"))
    versions = [metadata.version(name) for name in ("torch", "transformers", "peft")]
    return b"".join(file.read_bytes() for file in files) + " ".join(versions).encode()


def cached(name: str, work: Callable[[], str]) -> str:
    path = CACHE / hashlib.sha256(code_and_versions() + name.encode()).hexdigest()[:16]
    if not path.exists():
        hush_torchao()
        CACHE.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".partial").write_text(work(), encoding="utf-8")
        path.with_suffix(".partial").replace(path)
    return path.read_text(encoding="utf-8")


def plan_output(arguments: str) -> str:
    args = build_parser().parse_args(["plan", *shlex.split(arguments)])
    return cached(arguments, lambda: plan(args))


class PlanOutput(Generated):
    """``fsdp2-cookbook plan ARGUMENTS``, and what it prints."""

    required_arguments = 1
    final_argument_whitespace = True

    def markdown(self) -> str:
        caption = "From the planner, not measured on a GPU"
        options = f":class: recorded-output\n:caption: {caption}"
        text = f"{options}\n\n{plan_output(self.arguments[0])}"
        words = self.arguments[0].replace(" --seq-len", " \\\n    --seq-len")
        return fenced("bash", f"fsdp2-cookbook plan {words}") + fenced(
            "{container} recorded planned", fenced("{code-block} none", text)
        )


class PlanFigure(Generated):
    """The content as a sentence, in which ``{key}`` is that key of the plan in GiB."""

    required_arguments = 1
    final_argument_whitespace = True
    has_content = True

    def markdown(self) -> str:
        result = json.loads(plan_output(f"{self.arguments[0]} --json"))
        sizes = result | result["host_bytes"] | result["peak_by_kind"]
        figures = {
            k: f"{n / 2**30:,.1f} GiB" for k, n in sizes.items() if type(n) is int
        }
        return "\n".join(self.content).format(**figures)


class PlanAccuracy(Generated):
    """The committed results of ``make plan-accuracy``."""

    def markdown(self) -> str:
        path = self.env.srcdir / "benchmarks" / "plan_accuracy.json"
        report, rows = json.loads(path.read_bytes()), []
        for case in report["cases"]:
            planned, real = case["planned"], case["real"]
            kind, most = max(planned["peak_by_kind"].items(), key=lambda pair: pair[1])
            exact = planned["collective_bytes"] == real["collective_bytes"]
            flags = f"`{case['flags']}`" if case["flags"] else ""
            model = case["model"].rpartition("/")[2]
            rows.append(
                [
                    f"{model}, {case['ranks']} rank(s) {flags}",
                    f"{real['peak_bytes'] / 1e6:,.1f}",
                    f"{case['error']:+.2%}",
                    f"{KINDS[kind]}, {most / planned['peak_bytes']:.0%}",
                    "exact" if exact else "**differ**",
                ]
            )
        head = ["Run", "Real peak (MB)", "Plan's error", "Largest kind", "Collectives"]
        return f"{provenance(report)}\n\n{table(head, rows)}"


class PlanSpeed(Generated):
    """The committed results of benchmarks/plan_speed.py."""

    def markdown(self) -> str:
        path = self.env.srcdir / "benchmarks" / "plan_speed.json"
        report = json.loads(path.read_bytes())
        rows = [
            [
                f"`{arguments}`",
                f"{run['seconds']:.0f}",
                f"{run['peak_bytes'] / 1e9:.2f}",
            ]
            for arguments, run in report["runs"].items()
        ]
        head = ["Arguments", "Time (s)", "Peak memory (GB)"]
        return f"{provenance(report)}\n\n{table(head, rows)}"


def provenance(report: dict[str, Any]) -> str:
    versions = ", ".join(" ".join(pair) for pair in report["versions"].items())
    return f"Measured on {report['hardware']}, with {versions}, on {report['date']}."


def trace_for_calculator() -> str:
    from calculator_data import calculator_data  # it imports transformers

    data = calculator_data() | {"kinds": KINDS}
    return json.dumps(data, separators=(",", ":"))


def write_calculator_data(app: Sphinx) -> None:
    static = Path(app.outdir, "_static")
    static.mkdir(parents=True, exist_ok=True)
    data = cached(CALCULATOR, trace_for_calculator)
    (static / "will_it_fit_data.js").write_text(f"const PLANS = {data};\n")


def add_calculator(app: Sphinx, page: str, *_: Any) -> None:
    if page == CALCULATOR:
        app.add_css_file("will_it_fit.css")
        for name in ("will_it_fit_data.js", "will_it_fit.js"):
            app.add_js_file(name, loading_method="defer")


def setup(app: Sphinx) -> dict[str, Any]:
    app.add_directive("plan-output", PlanOutput)
    app.add_directive("plan-figures", PlanFigure)
    app.add_directive("plan-accuracy", PlanAccuracy)
    app.add_directive("plan-speed", PlanSpeed)
    app.connect("builder-inited", write_calculator_data)
    app.connect("html-page-context", add_calculator)
    return {"parallel_read_safe": True}
