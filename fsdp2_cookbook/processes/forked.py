"""Runs a script on CPU ranks forked from a server that has already imported torch.

They start in a fraction of torchrun's time, which makes many small checks cheap.
"""

import multiprocessing
import multiprocessing.connection
import os
import runpy
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..kit.launch import local_environment
from .torchrun import DEADLINE, kill_tree

PRELOADED = [
    f"{__package__}.quiet_imports",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch._dynamo",  # the first optimizer imports it
    "matplotlib.figure",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
]


@dataclass(frozen=True)
class Outcome:
    statuses: list[int | None]
    outputs: list[str]  # by rank

    @property
    def ok(self) -> bool:
        return all(status == 0 for status in self.statuses)

    @property
    def text(self) -> str:
        return "".join(self.outputs)


def rank_environments(
    ranks: int,
    scratch: Path,
    env: Mapping[str, str] | None = None,
    nodes: int = 1,
    on_gpus: bool = False,
) -> Iterator[dict[str, str]]:
    """Each rank's variables, as torchrun sets them."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    for rank in range(ranks):
        node, local_rank = divmod(rank, ranks // nodes)
        folder = scratch / f"node{node}" / str(local_rank)
        folder.mkdir(parents=True)
        place = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "RANK": rank,
            "WORLD_SIZE": ranks,
            "GROUP_RANK": node,
            "GROUP_WORLD_SIZE": nodes,
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": ranks // nodes,
            "TORCHELASTIC_ERROR_FILE": folder / "error.json",
            "TORCHELASTIC_RUN_ID": scratch.name,
        }
        if not on_gpus:
            place["CUDA_VISIBLE_DEVICES"] = ""
        variables = local_environment(ranks) | dict(os.environ) | dict(env or {})
        yield variables | {name: str(value) for name, value in place.items()}


def become_rank(command: list[str], cwd: Path, env: dict[str, str]) -> None:
    """Make this process look as if Python had been started with ``command``."""
    import torch

    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    torch.set_num_threads(int(env["OMP_NUM_THREADS"]))
    sys.argv = command
    sys.path.insert(0, str(Path(command[0]).resolve().parent))


def be_a_rank(command: list[str], cwd: Path, env: dict[str, str], log: Path) -> None:
    with log.open("wb") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    become_rank(command, cwd, env)
    try:
        runpy.run_path(command[0], run_name="__main__")
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


def fork_context() -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    return context


def run_forked(
    command: Sequence[str | Path | int],
    ranks: int,
    cwd: Path,
    env: Mapping[str, str] | None = None,
    nodes: int = 1,
    meanwhile: Callable[[list[Any]], object] | None = None,
) -> Outcome:
    """Run a script with its arguments. With ``nodes``, ranks are told of several.

    ``meanwhile`` is called with the ranks' processes once they have started.
    """
    context = fork_context()
    with tempfile.TemporaryDirectory() as scratch:
        logs, processes = [], []
        for variables in rank_environments(ranks, Path(scratch), env, nodes):
            logs.append(Path(variables["TORCHELASTIC_ERROR_FILE"]).with_name("output"))
            arguments = list(map(str, command)), cwd, variables, logs[-1]
            processes.append(context.Process(target=be_a_rank, args=arguments))
            processes[-1].start()

        end = time.monotonic() + DEADLINE
        try:
            if meanwhile:
                meanwhile(processes)
            while (alive := [p for p in processes if p.is_alive()]) and (
                left := end - time.monotonic()
            ) > 0:
                multiprocessing.connection.wait([p.sentinel for p in alive], left)
                if any(process.exitcode for process in processes):
                    end = min(end, time.monotonic() + 10)  # as torchrun ends the rest
        finally:
            for process in processes:
                if process.pid and process.is_alive():
                    kill_tree(process.pid)
                process.join()
        outputs = [log.read_text(errors="replace") for log in logs]
    return Outcome([process.exitcode for process in processes], outputs)
