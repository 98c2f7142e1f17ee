"""Saves the training state with torch.distributed.checkpoint."""

from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

from .ranks import on_some_ranks
from .run_folder import RUN_FORMAT


def save_checkpoint(
    out: Path,
    step: int,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
) -> None:
    """Each rank writes its own shards. The folder gets its name once it is whole."""
    model_state, optimizer_state = get_state_dict(model, optimizer)
    state = {
        "format_version": RUN_FORMAT,
        "step": step,
        "model": model_state,
        "optimizer": optimizer_state,
        "scaler": scaler.state_dict(),
    }
    folder = out / "checkpoints" / f"step-{step:08}"
    partial = folder.with_suffix(".partial")
    on_some_ranks(True, lambda: dcp.save(state, checkpoint_id=partial))
    on_some_ranks(dist.get_rank() == 0, lambda: partial.rename(folder))
