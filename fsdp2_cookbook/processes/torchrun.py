"""Runs a script under torchrun, with a deadline, leaving no process behind."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ..kit.launch import local_environment
from .ranks import DEADLINE, kill_tree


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
