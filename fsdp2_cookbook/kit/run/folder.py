"""Claims a run's folder, and keeps in ``run.json`` what a resume must not change."""

import hashlib
import itertools
import json
import platform
import sys
from argparse import Namespace
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..errors import UserError
from ..ranks import on_first_rank, on_some_ranks, show
from .durable import write_json
from .lock import LOCK_NAME, lock_folder, refuse_unless_shared

RUN_FORMAT = 1
HARMLESS_FILES = {".DS_Store", "lost+found"}
EARLY_FILES = {LOCK_NAME, "tokens", "run.json.partial"}  # written before run.json


class Run:
    """Every rank has one. Only rank 0 writes."""

    def __init__(self, pipeline: str, args: Namespace, device: torch.device) -> None:
        self.args, self.device = args, device
        args.out, self.mark, self.earlier = on_first_rank(
            lambda: claim_folder(args.out, pipeline)
        )
        self.out = args.out
        others = dist.get_rank() > 0
        on_some_ranks(others, lambda: refuse_unless_shared(args.out, self.mark))
        self.fixed: dict[str, object] = {}
        self.problem: str | None = None  # met by this rank; all stop after the step
        self.fix({"the pipeline": pipeline})
        self.fix(
            {
                "--global-batch": args.global_batch,
                "--seq-len": args.seq_len,
                "--seed": args.seed,
                "held-out data": "--eval-data" if args.eval_data else "part of --data",
            }
        )

    def fix(self, facts: dict[str, object]) -> None:
        """Note what decides the result, and refuse if the folder's run had another."""
        self.fixed |= facts
        before = self.earlier.get("fixed", {})
        changes = [
            f"{name} was {before[name]}, and is now {value}"
            for name, value in facts.items()
            if before.get(name, value) != value
        ]
        if changes:
            raise UserError(
                f"cannot resume {self.args.out}: {'; '.join(changes)}. "
                "Change that back, or name a new --out."
            )

    @property
    def fingerprint(self) -> str:
        """Ties a checkpoint to its run."""
        facts = json.dumps(self.fixed, sort_keys=True).encode()
        return self.earlier.get("fingerprint") or hashlib.sha256(facts).hexdigest()

    def describe(self, saved_step: int) -> None:
        write_json(
            self.args.out / "run.json",
            {
                "format_version": RUN_FORMAT,
                "last_saved_step": saved_step,
                "fingerprint": self.fingerprint,
                "fixed": self.fixed,
                "settings": vars(self.args),
                **describe_machine(self.args, self.device),
            },
        )


def describe_machine(args: Namespace, device: torch.device) -> dict[str, object]:
    versions = {"python": platform.python_version(), "torch": torch.__version__}
    if hasattr(args, "model"):
        versions["transformers"] = metadata.version("transformers")
    name = platform.machine()
    if device.type != "cpu":
        name = torch.get_device_module(device).get_device_name(device)
    hardware = {"device": device.type, "name": name, "ranks": dist.get_world_size()}
    return {"versions": versions, "hardware": hardware}


def claim_folder(out: Path | None, pipeline: str) -> tuple[Path, str, dict[str, Any]]:
    """The folder, its lock's mark, and its ``run.json`` if it has work to keep."""
    is_new = out is None or not out.exists()
    out = out or new_numbered_folder(Path("runs"), pipeline)
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file, not a folder")
    out.mkdir(parents=True, exist_ok=True)
    read_description(out)  # before the lock puts a file in someone else's folder
    mark, earlier = lock_folder(out), read_description(out)
    if is_new:
        remove_if_unused_on_error(out)
    work = [*out.glob("checkpoints/step-????????"), *out.glob("model")]
    if earlier and not earlier["last_saved_step"] and not work:
        show(f"the earlier run in {out} saved nothing, so this one starts at step 1")
        earlier = {}
    return out, mark, earlier


def read_description(out: Path) -> dict[str, Any]:
    names = {path.name for path in out.iterdir()} - HARMLESS_FILES
    if "run.json" not in names:
        if foreign := names - (EARLY_FILES if LOCK_NAME in names else set()):
            raise UserError(
                f"--out {out} is not empty, and has no run.json to resume from: it "
                f"holds {min(foreign)}. Name a new folder."
            )
        return {}
    try:
        description = json.loads((out / "run.json").read_bytes())
        refuse_newer_format(out / "run.json", description["format_version"])
        kinds = {"last_saved_step": int, "fixed": dict, "settings": dict}
        if all(isinstance(description[key], kind) for key, kind in kinds.items()):
            return description
    except (ValueError, KeyError, TypeError):
        pass
    raise UserError(
        f"{out / 'run.json'} is damaged, or another program's. Name a new --out."
    )


def refuse_newer_format(path: Path, version: int) -> None:
    if version > RUN_FORMAT:
        raise UserError(
            f"{path} is of format {version}, and this script reads up to {RUN_FORMAT}. "
            "Use the newer script that wrote it."
        )


def new_numbered_folder(parent: Path, name: str) -> Path:
    parent.mkdir(exist_ok=True)
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (folder := parent / f"{name}-{number}").mkdir()
            break
    return folder


def remove_if_unused_on_error(out: Path) -> None:
    report = sys.excepthook

    def tidy_and_report(*error: Any) -> None:
        with suppress(OSError):
            (out / "tokens").rmdir()
        with suppress(OSError):
            if [path.name for path in out.iterdir()] == [LOCK_NAME]:
                (out / LOCK_NAME).unlink()
                out.rmdir()
        report(*error)

    sys.excepthook = tidy_and_report
