"""Runs a script under torchrun, with a deadline, leaving no process behind."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from ..kit.launch import local_environment

DEADLINE = 900  # seconds; a hung rank ends its run sooner, by the kit's own guard


def kill_tree(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def torchrun(
    ranks: int, command: Sequence[str], cwd: Path, deadline: float = DEADLINE
) -> tuple[int, str]:
    """Return the exit status and everything that was printed."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    with subprocess.Popen(
        [*launcher, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", *command],
        cwd=cwd,
        env=local_environment(ranks) | dict(os.environ),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        try:
            output = process.communicate(timeout=deadline)[0]
        except BaseException as error:
            kill_tree(process.pid)
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            output = f"{process.communicate()[0]}\nended after {deadline} s"
    return process.returncode, output
