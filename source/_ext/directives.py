"""Directives that fill prose pages from the code and from real runs."""

import difflib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from docutils import nodes
from docutils.parsers.rst import directives
from gallery import docname_of, recording_for
from sphinx.application import Sphinx
from sphinx.errors import ExtensionError
from sphinx.util.docutils import SphinxDirective

from fsdp2_cookbook.catalogue.entries import find_entry
from fsdp2_cookbook.migrate.python_code import migrate_python
from fsdp2_cookbook.processes.machine import cpu_description
from fsdp2_cookbook.recipe_files import RECIPES
from fsdp2_cookbook.runner.cells import split_cells
from fsdp2_cookbook.runner.recipes import all_recipes, find_recipe
from fsdp2_cookbook.runner.recording import Recording, fingerprint


class Generated(SphinxDirective):
    """Its content comes from outside the page, so it is made anew in each build."""

    def run(self) -> list[nodes.Node]:
        self.env.note_reread()
        return self.parse_text_to_nodes(self.markdown())

    def markdown(self) -> str:
        raise NotImplementedError


def fenced(head: str, text: str) -> str:
    fence = "~" * max(3, text.count("~") + 1)  # longer than any run inside the text
    return f"{fence}{head}\n{text.strip()}\n{fence}\n"


def recorded(text: str, hardware: str) -> str:
    options = f":class: recorded-output\n:caption: Output on {hardware}"
    block = fenced("{code-block} none", f"{options}\n\n{text}")
    return fenced("{container} recorded", block)


def run_command(*args: str, cwd: str | None = None) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "fsdp2_cookbook", *args]
    paths = os.pathsep.join([str(RECIPES.parent), os.environ.get("PYTHONPATH", "")])
    env = os.environ | {"COLUMNS": "86", "NO_COLOR": "1", "PYTHONPATH": paths}
    env["CUDA_VISIBLE_DEVICES"] = ""  # the captions name the CPU
    return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True)


class KeyLines(Generated):
    """A recipe's ``[key]`` cell."""

    required_arguments = 1

    def markdown(self) -> str:
        cells = split_cells(find_recipe(self.arguments[0]).source)
        return fenced("python", "\n\n".join(cell.code for cell in cells if cell.key))


class RecordedOutput(Generated):
    """All that rank 0 printed in a recipe's recording, and where it ran."""

    required_arguments = 1

    def markdown(self) -> str:
        recording = recording_for(find_recipe(self.arguments[0]))
        if isinstance(recording, str):
            return f"Not run in this build: {recording}"
        text = "".join(cell[0] for cell in recording.outputs)
        return recorded(text, recording.hardware)


class CommandHelp(Generated):
    """What ``fsdp2-cookbook ARGUMENTS --help`` prints."""

    optional_arguments = 3

    def markdown(self) -> str:
        done = run_command(*self.arguments, "--help")
        done.check_returncode()
        return fenced("none", done.stdout)


class CheckReport(Generated):
    """What ``check`` prints for the wrong version of a troubleshooting entry."""

    required_arguments = 1

    def markdown(self) -> str:
        with tempfile.TemporaryDirectory() as folder:
            script = find_entry(self.arguments[0]).script(fixed=False)
            Path(folder, "train.py").write_text(script, encoding="utf-8")
            done = run_command("check", "train.py", "--ranks=2", cwd=folder)
        if done.returncode != 1:
            raise ExtensionError(f"check found nothing:\n{done.stdout}{done.stderr}")
        return recorded(
            done.stdout.strip(), f"2 CPU ranks over gloo ({cpu_description()})"
        )


class MigrationDiff(Generated):
    """What ``migrate`` does to one of the tests' FSDP1 scripts."""

    required_arguments = 1

    def markdown(self) -> str:
        text = (RECIPES.parent / "tests/fsdp1_scripts" / self.arguments[0]).read_text()
        before, after = (
            text.splitlines(),
            migrate_python(text, {"toy"}).text.splitlines(),
        )
        lines = list(difflib.unified_diff(before, after, n=99, lineterm=""))
        return fenced("diff", "\n".join(lines[3:]))


class WhatRanWhere(Generated):
    """Each recipe's recording, beside the committed results of ``make test-gpu``."""

    required_arguments = 1  # the file of results

    def markdown(self) -> str:
        path = self.env.srcdir / directives.path(self.arguments[0])
        report = json.loads(path.read_bytes())
        checks = report["checks"]
        runs = {recipe: recording_for(recipe) for recipe in all_recipes()}
        on_cpus = [r for r in runs.values() if isinstance(r, Recording) and not r.gpu]
        cpus = "; ".join(sorted({run.cpu for run in on_cpus}))
        text = f"CPU ranks ran over gloo ({cpus}). " * bool(cpus) + (
            f"The last column is the latest `make test-gpu`, of {report['date']}: "
            f"{report['hardware']}, torch {report['torch']}."
        )
        text += "\n\n| Recipe | Lowest torch | The run on its page | On GPUs |\n"
        text += "|---|---|---|---|\n"
        for recipe, run in runs.items():
            check = checks.pop(recipe.name, None)
            result = describe(check) if check else "no record"
            if check and check.get("code", fingerprint(recipe)) != fingerprint(recipe):
                result += " (the code has changed since)"
            link = f"[{recipe.name}](/{docname_of(recipe)})"
            cells = link, recipe.needs.lowest_torch, in_brief(run), result
            text += f"| {' | '.join(cells)} |\n"
        for name, check in checks.items():
            text += f"| {name} | | | {describe(check)}, as the code was then |\n"
        return text


def in_brief(run: Recording | str) -> str:
    if isinstance(run, str):
        return run
    ranks = run.hardware if run.gpu else f"{run.ranks} CPU ranks"
    return f"{ranks}, {run.seconds:.0f} s"


def describe(check: dict[str, Any]) -> str:
    parts = [check["result"], check.get("reason"), *check.get("not_exercised", [])]
    if check.get("flags"):
        parts.append(f"`{' '.join(check['flags'])}`")
    if check.get("tokens_per_s"):
        parts.append(f"{check['tokens_per_s']:,.0f} tokens/s")
    if "plan_error" in check:
        parts.append(f"within {abs(check['plan_error']):.1%} of the allocator's peak")
    if check.get("mfu"):
        parts.append(f"MFU {check['mfu']:.1%}")
    if check.get("allocated_bytes"):
        parts.append(f"{check['allocated_bytes'] / 2**30:.1f} GiB allocated")
    if check.get("gpu_memory_bytes"):
        parts.append(f"{check['gpu_memory_bytes'] / 2**20:,.0f} MiB reserved")
    return "; ".join(" ".join(part.replace("|", "/").split()) for part in parts if part)


def setup(app: Sphinx) -> dict[str, Any]:
    app.add_directive("key-lines", KeyLines)
    app.add_directive("recorded-output", RecordedOutput)
    app.add_directive("command-help", CommandHelp)
    app.add_directive("check-report", CheckReport)
    app.add_directive("migration-diff", MigrationDiff)
    app.add_directive("what-ran-where", WhatRanWhere)
    return {"parallel_read_safe": True}
