"""A checkpoint on disk: its manifest, finding a sound one, and removing old ones."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import torch.distributed as dist

from ..errors import UserError
from ..ranks import from_every_rank, on_first_rank, on_some_ranks, show
from .durable import checksum_of, flush_to_disk, rename_durably, write_json
from .folder import RUN_FORMAT, Run, refuse_newer_format


def checkpoint_folder(run: Run, step: int) -> Path:
    return run.args.out / "checkpoints" / f"step-{step:08}"


def saved_steps(run: Run) -> list[int]:
    """The newest first."""
    names = (path.name for path in run.args.out.glob("checkpoints/step-*"))
    steps = [int(name[5:]) for name in names if re.fullmatch(r"step-\d{8,}", name)]
    return sorted(steps, reverse=True)


def partial_folder(run: Run, step: int) -> Path:
    """Marked as this launch's, since a rank of a killed one may still be writing."""
    return checkpoint_folder(run, step).with_suffix(f".{run.mark}.partial")


def my_checksums(folder: Path) -> dict[str, str]:
    rank = dist.get_rank()
    files = [*folder.glob(f"__{rank}_*"), *[folder / ".metadata"] * (rank == 0)]
    return {path.name: checksum_of(path) for path in files}


def commit_checkpoint(run: Run, step: int, checksums: dict[str, str]) -> None:
    """Give a written checkpoint its name, and only then let older ones go."""
    manifest = {
        "format_version": RUN_FORMAT,
        "step": step,
        "fingerprint": run.fingerprint,
        "sha256": checksums,
    }
    write_json(partial_folder(run, step) / "manifest.json", manifest)
    flush_to_disk(run.args.out / "metrics.jsonl")
    rename_durably(partial_folder(run, step), checkpoint_folder(run, step))
    run.describe(step)
    for old in saved_steps(run)[run.args.keep :]:
        shutil.rmtree(checkpoint_folder(run, old).rename(partial_folder(run, old)))


def damage_in(run: Run, step: int) -> str | None:
    """Check this rank's share of the files."""
    path = checkpoint_folder(run, step) / "manifest.json"
    try:
        manifest = json.loads(path.read_bytes())
        refuse_newer_format(path, manifest["format_version"])
        if (manifest["step"], manifest["fingerprint"]) != (step, run.fingerprint):
            return "manifest.json is of another run or step"
        files = sorted(manifest["sha256"].items())
        for name, checksum in files[dist.get_rank() :: dist.get_world_size()]:
            path = path.with_name(name)
            if checksum_of(path) != checksum:
                return f"{name} does not match its checksum"
    except FileNotFoundError:
        return f"{path.name} is missing"
    except PermissionError:  # no damage, so no reason to give up its steps
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return f"{path.name} is unreadable"
    return None


def newest_sound_step(run: Run) -> int:
    """0 for a run that has never saved."""
    steps = on_first_rank(lambda: saved_steps(run))
    expected = run.earlier.get("last_saved_step", 0)
    if expected > max(steps, default=0):
        show(f"warning: {checkpoint_folder(run, expected)} is missing")
    for step in steps:
        mine = on_some_ranks(True, partial(damage_in, run, step))
        if not (damage := next(filter(None, from_every_rank(mine)), None)):
            return step
        show(f"warning: {checkpoint_folder(run, step)} is damaged: {damage}")
    if steps or expected:
        raise UserError(
            f"cannot resume {run.args.out}: none of its checkpoints is sound. "
            "Restore one from a backup, or name a new --out to start over."
        )
    return 0


def restart_from(run: Run, step: int) -> None:
    """Remove what was cut short. Set damaged checkpoints aside, for a person."""
    for pattern in ("checkpoints/step-*.partial", "model.partial", "adapter.partial"):
        for path in run.args.out.glob(pattern):
            shutil.rmtree(path, ignore_errors=True)
    for later in (saved for saved in saved_steps(run) if saved > step):
        folder = checkpoint_folder(run, later)
        folder.rename(folder.with_suffix(f".{run.mark}.damaged"))
    run.describe(step)
