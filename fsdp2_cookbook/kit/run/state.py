"""What a checkpoint holds, and how it is copied to the host and loaded back."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.tensor import DTensor


class TrainingState:
    """The schedule, the data's order and the RNG follow from the step's number."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        scaler: torch.amp.GradScaler,
    ) -> None:
        self.model, self.optimizer, self.scaler = model, optimizer, scaler
        saved = model.state_dict().keys()
        self.saved_buffers = [n for n, _ in model.named_buffers() if n in saved]
        self.host_copies: dict[tuple[str, ...], Tensor] = {}

    def live(self, step: int) -> dict[str, Any]:
        """The tensors themselves. Frozen weights are left out: the source has them."""
        trained = {n: w for n, w in self.model.named_parameters() if w.requires_grad}
        buffers = {name: self.model.get_buffer(name) for name in self.saved_buffers}
        state = self.optimizer.state
        return {
            "step": step,
            "model": trained | buffers,
            "optimizer": {
                "state": {n: state[w] for n, w in trained.items() if w in state}
            },
            "scaler": self.scaler.state_dict(),
        }

    @torch.no_grad()
    def on_host(self, value: Any, path: tuple[str, ...] = ()) -> Any:
        """A copy that later steps leave alone. It reuses the last call's memory."""
        if isinstance(value, dict):
            return {key: self.on_host(one, (*path, key)) for key, one in value.items()}
        if not isinstance(value, Tensor):
            return value
        if (copy := self.host_copies.get(path)) is None:
            copy = self.host_copies[path] = value.to("cpu", copy=True)
        elif isinstance(copy, DTensor) and isinstance(value, DTensor):
            copy.to_local().copy_(value.to_local())
        else:
            copy.copy_(value)
        return copy

    @torch.no_grad()
    def load(self, folder: Path, group: Any) -> None:
        stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        get_optimizer_state_dict(
            self.model, self.optimizer
        )  # which allocates its state
        stepped = {key.rpartition(".")[0] for key in stored}
        for name, weight in self.model.named_parameters():
            if f"optimizer.state.{name}" not in stepped:  # it has had no gradient yet
                self.optimizer.state.pop(weight, None)
        state = self.live(0)
        if "scaler.scale" not in stored:  # --precision has changed
            del state["scaler"]
        dcp.load(state, checkpoint_id=folder, process_group=group)
        if state.get("scaler"):
            self.scaler.load_state_dict(state["scaler"])
