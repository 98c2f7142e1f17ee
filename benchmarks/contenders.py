"""One training step of the same model: by pretrain's own code, and by each peer.

All compute in fp32, clip the gradients, and add the loss up over the ranks.
"""

import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP1
from torch.distributed.fsdp import ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

from fsdp2_cookbook.kit.text.batches import MicroBatch
from fsdp2_cookbook.kit.text.llama import Llama, LlamaBlock, shape_of_size
from fsdp2_cookbook.recipe_files import definitions_of

Step = Callable[[list[MicroBatch], int], Any]  # it returns the loss first


def new_model(device: torch.device) -> Any:
    torch.manual_seed(0)
    return Llama(shape_of_size(11_000_000, 257)).to(device)


def adamw(model: Any, fused: bool | None = True) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), 1e-4, (0.9, 0.95), fused=fused)


def pretrain_with(mode: str, device: torch.device, mesh: DeviceMesh) -> dict[str, Any]:
    """What pretrain saves, and its step."""
    recipe, model = definitions_of("pretrain"), new_model(device)
    deferred = mode == "deferred"
    recipe["shard"](model, mesh, torch.float32, deferred)
    scaler = torch.amp.GradScaler(device.type, enabled=False)
    state = {"model": model, "optimizer": adamw(model), "scaler": scaler}
    step = partial(recipe["train_step"], *state.values(), deferred=deferred)
    return state | {"train_step": step}


def peer_step(
    model: Any,
    optimizer: Any,
    accumulating: Callable[[bool], Any] = lambda last: nullcontext(),
    backward: Callable[[torch.Tensor], object] = torch.Tensor.backward,
) -> Step:
    clip = partial(torch.nn.utils.clip_grad_norm_, list(model.parameters()))

    def step(batches: list[MicroBatch], tokens: int) -> tuple[float]:
        loss = torch.zeros((), device=batches[0].inputs.device)
        for batch in batches:
            with accumulating(batch is batches[-1]):
                share = model(batch.inputs, batch.targets) / tokens
                backward(share * dist.get_world_size())
            loss += share.detach()
        getattr(model, "clip_grad_norm_", clip)(1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss)
        return (loss.item(),)

    return step


def with_no_sync(model: Any) -> Step:
    return peer_step(
        model, adamw(model), lambda last: nullcontext() if last else model.no_sync()
    )


def fsdp1(strategy: ShardingStrategy, flat: bool, device: torch.device) -> Step:
    model = FSDP1(
        new_model(device),
        sharding_strategy=strategy,
        auto_wrap_policy=ModuleWrapPolicy([LlamaBlock]),
        use_orig_params=not flat,
        device_id=device,
    )
    return with_no_sync(model)


def shard_blocks(model: Any, mesh: DeviceMesh, reshard: bool | None = None) -> Any:
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=reshard)
    return model


def default_fsdp2(device: torch.device, mesh: DeviceMesh) -> Step:
    model = shard_blocks(new_model(device), mesh)
    return peer_step(model, adamw(model, fused=None))


def fabric_step(deferred: bool, device: torch.device) -> Step:
    def parallelize(model: Any, mesh: DeviceMesh) -> Any:
        return shard_blocks(model, mesh["data_parallel"], False if deferred else None)

    ranks, per_node = dist.get_world_size(), int(os.environ["LOCAL_WORLD_SIZE"])
    strategy = ModelParallelStrategy(parallelize, ranks, 1)
    fabric = Fabric(
        accelerator=device.type,
        strategy=strategy,
        devices=per_node,
        num_nodes=ranks // per_node,
    )
    fabric.launch()
    model = fabric.setup(new_model(device))

    def accumulating(last: bool) -> Any:
        model.module.set_reshard_after_backward(last or not deferred)
        return fabric.no_backward_sync(model, enabled=deferred and not last)

    optimizer = fabric.setup_optimizers(adamw(model))
    return peer_step(model, optimizer, accumulating, fabric.backward)


def all_contenders(device: torch.device, mesh: DeviceMesh) -> dict[str, Step]:
    ddp = DistributedDataParallel(new_model(device), gradient_as_bucket_view=True)
    grad_op = ShardingStrategy.SHARD_GRAD_OP
    return {
        "ours, deferred": pretrain_with("deferred", device, mesh)["train_step"],
        "ours, sharded": pretrain_with("sharded", device, mesh)["train_step"],
        "DDP": with_no_sync(ddp),
        "FSDP2 defaults": default_fsdp2(device, mesh),
        "FSDP1 SHARD_GRAD_OP": fsdp1(grad_op, True, device),
        "FSDP1 SHARD_GRAD_OP, use_orig_params": fsdp1(grad_op, False, device),
        "FSDP1 FULL_SHARD": fsdp1(ShardingStrategy.FULL_SHARD, True, device),
        "Fabric, deferred": fabric_step(True, device),
        "Fabric, sharded": fabric_step(False, device),
    }
