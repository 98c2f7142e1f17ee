"""Makes a run's folder and says in it what was run."""

import itertools
import json
import platform
from argparse import Namespace
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .errors import UserError
from .ranks import from_every_rank, on_some_ranks

RUN_FORMAT = 1


def claim_folder(out: Path | None, name: str) -> Path:
    """``out`` if it is new or empty; without it, the first free ``runs/name-N``."""

    def claim() -> Path:
        if out is None:
            return new_numbered_folder(Path("runs"), name)
        if out.exists() and not out.is_dir():
            raise UserError(f"--out {out} is a file, not a folder")
        # A run that was killed while it tokenised leaves only its token file.
        if any(not path.name.startswith(".tokens-") for path in out.glob("*")):
            raise UserError(f"--out {out} is not empty. Name a new folder.")
        out.mkdir(parents=True, exist_ok=True)
        return out

    claimed: Any = from_every_rank(on_some_ranks(dist.get_rank() == 0, claim))[0]
    return claimed


def new_numbered_folder(parent: Path, name: str) -> Path:
    parent.mkdir(exist_ok=True)
    for number in itertools.count(1):
        try:
            (folder := parent / f"{name}-{number}").mkdir()
            break
        except FileExistsError:
            continue
    return folder


def describe_run(args: Namespace, device: torch.device) -> None:
    """Write ``run.json``. It fails if another run has taken the folder meanwhile."""
    on_gpu = device.type != "cpu"
    name = torch.get_device_module(device).get_device_name() if on_gpu else None
    versions = {"python": platform.python_version(), "torch": torch.__version__}
    if hasattr(args, "model"):
        versions["transformers"] = metadata.version("transformers")
    description = {
        "format_version": RUN_FORMAT,
        "settings": vars(args),
        "versions": versions,
        "hardware": {
            "device": device.type,
            "name": name or platform.machine(),
            "ranks": dist.get_world_size(),
        },
    }

    def write() -> None:
        with (args.out / "run.json").open("x") as file:
            print(json.dumps(description, indent=2, default=str), file=file)

    on_some_ranks(dist.get_rank() == 0, write)
