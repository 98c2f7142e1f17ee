"""`make test-gpu`: every check on every GPU, needing neither pytest nor Sphinx.

Names on the command line pick some checks; their results are merged into the file.
"""

import datetime
import json
import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from support import ON_RANKS, ROOT, doctest_pages, metrics_of

from fsdp2_cookbook.runner import doctests
from fsdp2_cookbook.runner.machine import gpu_count, why_not_runnable
from fsdp2_cookbook.runner.processes import torchrun
from fsdp2_cookbook.runner.recipes import all_recipes, find_recipe
from fsdp2_cookbook.runner.recording import (
    GPU_RECORDINGS,
    RecipeFailed,
    fingerprint,
    gpu_hardware,
    make_recording,
)

RESULTS = ROOT / "source" / "gpu_results.json"
ON_CPU = "it ran on CPU ranks"


class Skipped(Exception):
    pass


def median_speed(folder):
    return round(statistics.median(m["tokens_per_s"] for m in metrics_of(folder)[1:]))


def check_recipe(recipe, ranks, _):
    if reason := why_not_runnable(recipe):
        raise Skipped(reason)
    run = make_recording(recipe, ranks, GPU_RECORDINGS / recipe.name)
    assert run.gpu, ON_CPU
    result = {
        "code": fingerprint(recipe),
        "seconds": run.seconds,
        "gpu_memory_bytes": run.gpu_memory_bytes,
        "not_exercised": [x for x in run.text.splitlines() if "not exercised" in x],
    }
    if (run.folder / "metrics.jsonl").exists():
        result["tokens_per_s"] = median_speed(run.folder)
    return result


def run_on_gpus(ranks, command, scratch):
    status, output = torchrun(ranks, list(map(str, command)), scratch)
    assert status == 0, output
    assert "on cuda" in output or "cuda rank(s)" in output, ON_CPU


def check_doctests(ranks, scratch):
    run_on_gpus(ranks, [doctests.__file__, *doctest_pages()], scratch)


def tiny_checkpoints(scratch):
    try:
        from architectures import ARCHITECTURES, save_tiny
    except ImportError as error:
        raise Skipped(f"{error.name} is not installed") from None
    return [save_tiny(kind, scratch / kind) for kind in ARCHITECTURES]


def check_architectures(ranks, scratch):
    script = ON_RANKS / "finetune_parity.py"
    run_on_gpus(ranks, [script, *tiny_checkpoints(scratch)], scratch)


def check_precisions(ranks, scratch):
    """Each precision learns as fp32 does, and --deterministic repeats a run exactly."""
    losses = []
    for number, precision in enumerate(["fp32", "fp16", "auto", "auto"]):
        flags = f"--steps=20 --deterministic --precision={precision} --out={number}"
        run_on_gpus(ranks, [find_recipe("pretrain").path, *flags.split()], scratch)
        losses.append([m["loss"] for m in metrics_of(scratch / str(number))[1:]])
    assert losses[2] == losses[3], "two deterministic runs differ"
    assert all(abs(run[-1] / losses[0][-1] - 1) < 0.05 for run in losses), losses


def main(names):
    ranks = gpu_count()
    if not ranks:
        sys.exit("error: torch finds no GPU here, and this never falls back to the CPU")
    checks = {recipe.name: partial(check_recipe, recipe) for recipe in all_recipes()}
    checks["doctests"] = check_doctests
    checks["architectures"] = check_architectures
    checks["precisions"] = check_precisions
    if unknown := set(names) - checks.keys():
        sys.exit(f"error: there is no check called {min(unknown)}")

    report = {
        "format_version": 1,
        "date": datetime.date.today().isoformat(),
        "hardware": gpu_hardware(ranks, torch.cuda.get_device_name()),
        "torch": torch.__version__,
        "checks": {},
    }
    earlier = json.loads(RESULTS.read_text()) if names and RESULTS.exists() else {}
    if all(earlier.get(key) == report[key] for key in ("hardware", "torch")):
        report["checks"] = earlier["checks"]
    for name in names or checks:
        try:
            with tempfile.TemporaryDirectory() as scratch:
                details = checks[name](ranks, Path(scratch)) or {}
            result = {"result": "passed", **details}
        except Skipped as reason:
            result = {"result": "skipped", "reason": str(reason)}
        except (AssertionError, RecipeFailed) as error:
            print(error, file=sys.stderr)
            result = {
                "result": "failed",
                "reason": ON_CPU if str(error) == ON_CPU else "",
            }
        print(name, json.dumps(result), flush=True)
        report["checks"][name] = result
        RESULTS.write_text(json.dumps(report, indent=1) + "\n")
    if failed := [n for n, c in report["checks"].items() if c["result"] == "failed"]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]
    )
    main(sys.argv[1:])
