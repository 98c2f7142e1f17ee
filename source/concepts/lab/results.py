"""One run on real ranks serves every page, until the code or torch changes."""

import hashlib
import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock

from fsdp2_cookbook.processes.forked import run_forked
from fsdp2_cookbook.processes.machine import cpu_description

RANKS = 4
PAGES = Path(__file__).resolve().parents[1]
ROOT = PAGES.parents[1]
STORE = ROOT / "build/concepts"


def fingerprint() -> str:
    folders = PAGES / "lab/on_ranks", ROOT / "fsdp2_cookbook/kit"
    files = [
        PAGES / "measure.py",
        *(p for f in folders for p in sorted(f.glob("*.py"))),
    ]
    parts = [metadata.version("torch"), *(file.read_text("utf-8") for file in files)]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def run_experiments() -> None:
    draft, code = STORE / "draft.json", fingerprint()
    outcome = run_forked([PAGES / "measure.py", draft], RANKS, STORE)
    if not outcome.ok:
        sys.exit(outcome.text)
    ranks = f"{RANKS} CPU ranks over gloo ({cpu_description()})"
    about = {
        "hardware": f"{ranks}, with torch {metadata.version('torch')}",
        "code": code,
    }
    draft.write_text(json.dumps(json.loads(draft.read_bytes()) | about))
    draft.replace(STORE / "results.json")


def measured(name: str) -> Any:
    """An experiment's results by rank or, for "hardware", where they all ran."""
    STORE.mkdir(parents=True, exist_ok=True)
    file = STORE / "results.json"
    with FileLock(STORE / "lock"):
        if not file.exists() or json.loads(file.read_bytes())["code"] != fingerprint():
            # In a process of its own, or what the imports log would land in the page.
            command = [sys.executable, "-m", "lab.results"]
            run = subprocess.run(command, cwd=PAGES, capture_output=True, text=True)
            if run.returncode:
                raise RuntimeError(f"an experiment failed:\n{run.stderr}")
        return json.loads(file.read_bytes())[name]


if __name__ == "__main__":
    run_experiments()
