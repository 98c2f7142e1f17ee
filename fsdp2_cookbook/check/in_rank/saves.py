"""Reports each ``torch.save`` of shards, for ``shard-saved``."""

import os
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..events import ShardsSaved
from . import internals
from .digests import is_constant, tensors_within
from .hooks import Hooks
from .internals import local_part
from .models import Models
from .samples import mesh_lines


def is_split(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and any(
        not replicas for _, replicas in mesh_lines(tensor)
    )


class SaveWatch:
    def __init__(self, hooks: Hooks, models: Models) -> None:
        self.channel, self.models = hooks.channel, models
        hooks.wrap(torch, "save", before=self.saving)

    def shard_that_is(self, tensor: Tensor) -> Tensor | None:
        """The DTensor of which this is, or copies, one rank's part."""
        if is_split(tensor):
            return tensor
        if (saved := local_part(tensor)) is None:
            return None
        for group in self.models.groups:
            for shard in internals.shards_of(group):
                local = local_part(shard)
                if local is None or not shard.shape != local.shape == saved.shape:
                    continue
                same = torch.equal(local.to(saved.device, saved.dtype), saved)
                if same and not is_constant(local):
                    return shard
        return None

    def saving(self, obj: object, f: Any, *_: Any, **__: Any) -> None:
        path = f if isinstance(f, str | os.PathLike) else getattr(f, "name", None)
        if not isinstance(path, str | os.PathLike) or str(path).endswith(
            (".distcp", ".distcp.tmp")  # DCP saves each rank's parts this way
        ):
            return
        self.channel.exercised("shard-saved")
        for name, tensor in tensors_within(obj):
            if isinstance(shard := self.shard_that_is(tensor), DTensor):
                ranks = next(r for r, replicas in mesh_lines(shard) if not replicas)
                example = (
                    f"{name or 'the tensor'} holds {list(shard.to_local().shape)} of "
                    f"{list(shard.shape)}"
                )
                stack = self.channel.stack()
                self.channel.send(
                    ShardsSaved(os.path.abspath(path), ranks, example, stack)
                )
                return
