"""Runs a script cell by cell on one rank, keeping each cell's output and figures.

A launcher starts this file by its path: ``cell_driver.py LOGS STARTS SCRIPT [ARGS]``.
STARTS is a JSON list of the lines on which the cells begin.
"""

import __future__

import ast
import bisect
import json
import os
import shutil
import sys
import types
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist


def send_output_to(path: Path) -> None:
    """At the level of file descriptors, to catch C++ and child processes too."""
    sys.stdout.flush()
    sys.stderr.flush()
    with path.open("wb") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


def main() -> None:
    logs, starts, script = Path(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3]
    rank = int(os.environ["RANK"])
    sys.argv, sys.path[0] = sys.argv[3:], str(Path(script).resolve().parent)
    # A copy must not need our package, of which a forked rank has imported some.
    ours = [name for name in sys.modules if name.startswith("fsdp2_cookbook.")]
    blocked: Any = dict.fromkeys(["fsdp2_cookbook", *ours])
    sys.modules.update(blocked)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = script

    cells: list[list[ast.stmt]] = [[] for _ in starts]
    for statement in ast.parse(Path(script).read_bytes()).body:
        cells[max(0, bisect.bisect(starts, statement.lineno) - 1)].append(statement)

    flags = 0
    figures: set[Path] = set()
    for index, statements in enumerate(cells):
        send_output_to(logs / f"{index:03}-rank{rank}.txt")
        code = compile(ast.Module(statements, []), script, "exec", flags)
        flags |= code.co_flags & __future__.annotations.compiler_flag
        exec(code, vars(module))
        if rank != 0:
            continue
        for number, path in enumerate(sorted(set(Path().rglob("*.png")) - figures)):
            shutil.copy(path, logs / f"{index:03}-{number}.png")
            figures.add(path)
        if dist.is_initialized():
            on_gpu = "nccl" in dist.get_backend_config()
            (logs / "gpu").write_text(torch.cuda.get_device_name() if on_gpu else "")
    if rank == 0 and torch.cuda.is_initialized():
        (logs / "gpu-memory").write_text(str(torch.cuda.max_memory_reserved()))


if __name__ == "__main__":
    main()
