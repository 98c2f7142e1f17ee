"""Times ``fsdp2-cookbook plan`` on its largest questions, into source/benchmarks/."""

import datetime
import json
import os
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

from fsdp2_cookbook.processes.machine import cpu_description

RESULTS = Path(__file__).parents[1] / "source" / "benchmarks" / "plan_speed.json"
LARGE = "llama-3-70b --gpus 512 --seq-len 8192"
QUESTIONS = [
    LARGE,
    f"{LARGE} --gpu-memory 80",
    f"{LARGE} --gpu-memory 16",  # nothing fits, so it searches up to 4,096 GPUs
    "llama-3-70b --gpus 8 --seq-len 8192 --gpu-memory 80",
]


def measure(arguments: str) -> dict[str, float]:
    command = [sys.executable, "-m", "fsdp2_cookbook", "plan", *arguments.split()]
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"plan {arguments} failed")
    return {
        "seconds": round(time.perf_counter() - started, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_bytes": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
    }


def main() -> None:
    report = {
        "date": datetime.date.today().isoformat(),
        "hardware": cpu_description(),
        "versions": {
            name: metadata.version(name) for name in ("torch", "transformers")
        },
        "runs": {arguments: measure(arguments) for arguments in QUESTIONS},
    }
    print(json.dumps(report, indent=1))
    RESULTS.write_text(json.dumps(report) + "\n")


if __name__ == "__main__":
    main()
