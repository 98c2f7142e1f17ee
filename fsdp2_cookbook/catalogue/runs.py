"""Runs both versions of an entry once, and keeps the result for tests and site."""

import datetime
import hashlib
import json
import platform
import re
import signal
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock
from packaging.requirements import Requirement

from ..processes.forked import run_forked
from ..processes.machine import cpu_description
from ..runner.inline import inline_kit
from ..runner.recording import GLOO_GREETING, RECORDINGS, without_prose
from .entries import Entry
from .outcomes import Rank, Run, Runs, complaint_about

RUNS = RECORDINGS.with_name("troubleshooting")
DRIVER = Path(__file__).with_name("rank_driver.py")
# The seconds for which every rank must be idle at once before it counts as a hang.
# Where none is expected, a wrong verdict would be a false alarm, so wait far longer.
PATIENCE = {"expected": 0.75, "unexpected": 30}
# The folders of the machine that ran it, or that built torch, tell a reader nothing.
LIBRARY_FOLDER = re.compile(r"/\S*/(?:site-packages|dist-packages|third_party)/")


def file_name(entry: Entry, fixed: bool) -> str:
    return f"{entry.name}{'_fixed' * fixed}.py"


def standalone_script(entry: Entry, fixed: bool) -> str:
    """What runs here and what readers download. It needs nothing of ours installed."""
    command = f"torchrun --standalone --nproc-per-node {entry.ranks}"
    head = f"# {'Fixed' if fixed else 'Goes wrong'}: {entry.title}\n"
    head += f"# {command} {file_name(entry, fixed)}\n\n"
    return head + inline_kit(entry.script(fixed, measured=True))


def read_note(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}


def run_script(script: str, ranks: int, hang_expected: bool = False) -> Run:
    waits: list[dict[str, Any]] = []  # each rank's note, once all of them wait

    def end_a_hang(processes: list[BaseProcess]) -> None:
        while not waits and all(process.is_alive() for process in processes):
            time.sleep(0.02)
            found = list(map(read_note, notes))
            if all(note and not note["error"] for note in found):
                waits.extend(found)
        if not waits:
            return
        for process in processes:  # it ends a rank, unless that dumps its stack on it
            with suppress(psutil.NoSuchProcess):
                psutil.Process(process.pid).send_signal(signal.SIGUSR2)
        for process in processes:
            process.join(1)
        for process in processes:
            process.kill()

    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "train.py").write_text(script, encoding="utf-8")
        notes = [Path(scratch, f"rank{rank}.json") for rank in range(ranks)]
        patience = PATIENCE["expected" if hang_expected else "unexpected"]
        command = [str(DRIVER), "train.py", str(patience)]
        outcome = run_forked(command, ranks, Path(scratch), meanwhile=end_a_hang)
        places = waits or list(map(read_note, notes))

    def tidy(text: str) -> str:
        text = GLOO_GREETING.sub("", text).replace(f"{scratch}/", "")
        return LIBRARY_FOLDER.sub("", text)

    results = []
    for rank, place in enumerate(places):
        place |= {key: tidy(place.get(key, "")) for key in ("error", "traceback")}
        output = tidy(outcome.outputs[rank])
        results.append(Rank(outcome.statuses[rank], output, **place))
    return Run(bool(waits), results)


def installed_versions(entry: Entry) -> dict[str, str]:
    names = ["torch", *(Requirement(text).name for text in entry.packages)]
    versions = {name: metadata.version(name) for name in names}
    return versions | {"Python": platform.python_version()}


def read_runs(path: Path) -> Runs | None:
    try:
        kept = json.loads(path.read_bytes())
        for name in ("wrong", "fixed"):
            ranks = [Rank(**rank) for rank in kept[name]["ranks"]]
            kept[name] = Run(kept[name]["hung"], ranks)
        return Runs(**kept)
    except (OSError, ValueError, TypeError, KeyError):  # absent, or of another layout
        return None


def runs_of(entry: Entry, store: Path = RUNS) -> Runs:
    """Both versions' runs, made anew only if the code or the packages changed."""
    wrong, fixed = (standalone_script(entry, fixed) for fixed in (False, True))
    code = [without_prose(text) for text in (wrong, fixed, DRIVER.read_text())]
    versions = installed_versions(entry)
    what = json.dumps([code, versions, entry.ranks, bool(entry.waits)])
    key = hashlib.sha256(what.encode()).hexdigest()
    store.mkdir(parents=True, exist_ok=True)
    path = store / f"{entry.name}.json"
    with FileLock(path.with_suffix(".lock")):
        if (kept := read_runs(path)) and kept.key == key:
            return kept
        runs = Runs(
            key=key,
            versions=versions,
            cpu=cpu_description(),
            date=datetime.date.today().isoformat(),
            wrong=run_script(wrong, entry.ranks, hang_expected=bool(entry.waits)),
            fixed=run_script(fixed, entry.ranks),
        )
        if not complaint_about(entry, runs):  # a failure is tried afresh next time
            path.write_text(json.dumps(asdict(runs), indent=1))
        return runs
