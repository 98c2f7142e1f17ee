"""Runs a recipe's standalone copy once, and keeps the result for tests and site."""

import ast
import datetime
import hashlib
import json
import re
import shutil
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock
from PIL import Image

from ..processes.machine import (
    cpu_description,
    gpu_count,
    gpu_hardware,
    installed_versions,
)
from ..processes.torchrun import torchrun
from ..recipe_files import RECIPES
from .cells import split_cells
from .recipes import Recipe
from .standalone import copy_recipe, standalone_files

RECORDINGS = RECIPES.parent / "build" / "recordings"
GPU_RECORDINGS = RECIPES.parent / "build" / "gpu-recordings"
DRIVER = Path(__file__).with_name("cell_driver.py")
GLOO_GREETING = re.compile(r"\[Gloo\] Rank \d+ is connected to .*\n")


class RecipeFailed(Exception):
    """The message holds what each rank printed in the cell where it stopped."""


@dataclass(frozen=True)
class Recording:
    folder: Path
    code: str  # the fingerprint of what ran
    versions: dict[str, str]
    ranks: int
    gpu: str  # its name, or nothing for CPU ranks
    gpu_memory_bytes: int | None
    cpu: str
    date: str
    seconds: float
    outputs: list[list[str]]  # by cell with code, then by rank
    figures: list[dict[str, str]]  # by cell with code: each file's alt text

    @property
    def text(self) -> str:
        return "".join(output for cell in self.outputs for output in cell)

    @property
    def hardware(self) -> str:
        if not self.gpu:
            return f"{self.ranks} CPU ranks over gloo ({self.cpu})"
        return gpu_hardware(self.ranks, self.gpu)


def without_prose(source: str) -> str:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        documented = ast.Module | ast.ClassDef | ast.FunctionDef
        if isinstance(node, documented) and ast.get_docstring(node):
            node.body[0] = ast.Pass()
    return ast.unparse(tree)


def fingerprint(recipe: Recipe) -> str:
    """Changes with the copy's code and its division into cells, not with its prose."""
    script, *kit = standalone_files(recipe).values()
    cells = [cell.code for cell in split_cells(script) if cell.code]
    code = [without_prose(source) for source in (*cells, *kit)]
    return hashlib.sha256(json.dumps(code).encode()).hexdigest()


def read_recording(folder: Path) -> Recording | None:
    try:
        return Recording(folder, **json.loads((folder / "recording.json").read_bytes()))
    except (OSError, ValueError, TypeError):  # absent, cut short, or of another layout
        return None


def as_on_a_terminal(path: Path) -> str:
    text = path.read_bytes().decode(errors="replace") if path.exists() else ""
    lines = GLOO_GREETING.sub("", text).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


def make_recording(recipe: Recipe, ranks: int, folder: Path) -> Recording:
    with tempfile.TemporaryDirectory() as scratch:
        work, logs = Path(scratch, "work"), Path(scratch, "logs")
        logs.mkdir()
        script = copy_recipe(recipe, work)
        cells = split_cells(script.read_text(encoding="utf-8"))
        starts = [cell.line for cell in cells if cell.code]
        command = [str(DRIVER), str(logs), json.dumps(starts), script.name]
        started = time.monotonic()
        status, log = torchrun(ranks, [*command, *recipe.needs.recorded_args], work)
        seconds = round(time.monotonic() - started, 1)
        outputs = [
            [as_on_a_terminal(logs / f"{i:03}-rank{rank}.txt") for rank in range(ranks)]
            for i in range(len(starts))
        ]
        if status:
            last = [
                sorted(logs.glob(f"*-rank{rank}.txt"))[-1:] for rank in range(ranks)
            ]
            said = "".join(as_on_a_terminal(path) for paths in last for path in paths)
            raise RecipeFailed(f"{recipe.name} failed:\n{said}\n{log[-1500:]}")

        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        figures: list[dict[str, str]] = [{} for _ in starts]
        for path in sorted(logs.glob("*.png")):
            with Image.open(shutil.copy(path, folder)) as image:
                figures[int(path.name[:3])][path.name] = image.info["Description"]
        for path in work.glob("runs/*/metrics.jsonl"):
            shutil.copy(path, folder)
        memory = logs / "gpu-memory"
        recording = Recording(
            folder=folder,
            code=fingerprint(recipe),
            versions=installed_versions(recipe.needs.requirements),
            ranks=ranks,
            gpu=(logs / "gpu").read_text(),
            gpu_memory_bytes=int(memory.read_text()) if memory.exists() else None,
            cpu=cpu_description(),
            date=datetime.date.today().isoformat(),
            seconds=seconds,
            outputs=outputs,
            figures=figures,
        )
    stored = {key: value for key, value in asdict(recording).items() if key != "folder"}
    (folder / "recording.json").write_text(json.dumps(stored, indent=1))
    return recording


def record(recipe: Recipe, store: Path = RECORDINGS) -> Recording:
    """The recipe's recording, made anew only if its code or its packages changed."""
    store.mkdir(parents=True, exist_ok=True)
    with FileLock(store / f"{recipe.name}.lock"):
        kept = read_recording(store / recipe.name)
        current = fingerprint(recipe), installed_versions(recipe.needs.requirements)
        if kept and (kept.code, kept.versions) == current:
            return kept
        ranks = (recipe.needs.every_gpu and gpu_count()) or recipe.needs.ranks
        print(f"recording {recipe.name} on {ranks} ranks", flush=True)
        return make_recording(recipe, ranks, store / recipe.name)


def gpu_recording(recipe: Recipe, store: Path = GPU_RECORDINGS) -> Recording | None:
    """What ``make test-gpu`` recorded, if it ran this very code."""
    kept = read_recording(store / recipe.name)
    return kept if kept and kept.gpu and kept.code == fingerprint(recipe) else None
