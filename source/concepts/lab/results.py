"""One run on real ranks serves every page."""

import json
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from fsdp2_cookbook.processes.forked import run_forked
from fsdp2_cookbook.processes.recordings import RunFailed

RANKS = 4
PAGES = Path(__file__).resolve().parents[1]


@cache
def run_experiments() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results.json")
        outcome = run_forked([PAGES / "measure.py", results], RANKS, Path(scratch))
        if not outcome.ok:
            raise RunFailed(f"an experiment failed:\n{outcome.text}")
        return json.loads(results.read_bytes())


def measured(name: str) -> Any:
    """An experiment's results, by rank."""
    return run_experiments()[name]
