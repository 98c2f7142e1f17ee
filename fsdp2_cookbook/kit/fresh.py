"""Runs the current script again in fresh processes, for a clean measurement."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import torch.distributed as dist

from .ranks import from_every_rank, on_some_ranks


def in_fresh_ranks(args: Sequence[str]) -> Any:
    """Have each rank start the script with ``args``; return what rank 0's reports."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        port = from_every_rank(probe.getsockname()[1])[0]
    environment = os.environ | {
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # they form a group of their own
        "MALLOC_MMAP_THRESHOLD_": "65536",  # a freed tensor goes back to the system
    }

    def run() -> str:
        command = [sys.executable, sys.argv[0], *args]
        child = subprocess.run(command, env=environment, stdout=subprocess.PIPE)
        if child.returncode:  # it has said why
            os._exit(abs(child.returncode))
        return child.stdout.decode().splitlines()[-1]

    return json.loads(from_every_rank(on_some_ranks(True, run))[0] or "null")


def report_and_exit(result: object) -> NoReturn:
    """End a fresh rank, handing ``result`` to ``in_fresh_ranks``."""
    dist.destroy_process_group()
    print(f"\n{json.dumps(result)}", flush=True)
    os._exit(0)
