"""Saves the training state with torch.distributed.checkpoint."""

from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

from .errors import UserError
from .ranks import on_some_ranks, without_timeout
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
    # The writer keeps a host copy of all that goes into a file until the file is done.
    my_bytes = 12 * sum(p.numel() for p in model.parameters()) / dist.get_world_size()
    with without_timeout() as group:
        try:
            writer = dcp.FileSystemWriter(partial, single_file_per_rank=my_bytes < 2e9)
            dcp.save(state, storage_writer=writer, process_group=group)
        except dcp.CheckpointException as error:  # it reaches every rank
            cause, _ = next(iter(error.failures.values()))
            raise UserError(f"could not save {folder}: {cause}") from error
    on_some_ranks(dist.get_rank() == 0, lambda: partial.rename(folder))
