"""Gradients are wrong with dropout under activation checkpointing

Why: With `preserve_rng_state=False`, the forward that is repeated for the backward
draws new dropout masks. The gradients then belong to another network than the loss did.

Fix: Leave `preserve_rng_state` at True wherever the checkpointed code draws random
numbers.

Accelerate's FSDP2 activation checkpointing passes False. With dropout, [apply the
checkpointing yourself](/accelerate_deepspeed.md#accelerate).
"""

import functools

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from fsdp2_cookbook.kit.demo import demo_model
from fsdp2_cookbook.kit.toy_job import (
    error_of_move,
    my_batches,
    report,
    sgd,
    start_job,
    train,
)

ENTRY = {
    "torch": ">=2.11,<2.15",
    "see": ["activation_checkpointing"],
    "wrong": "> 0.1",
    "fixed": "< 1e-4",
}
FIXED = False

device, mesh = start_job()
model = demo_model(device, dropout=0.5)
for block in model.blocks:
    recompute = functools.partial(checkpoint, block.forward, use_reentrant=False)
    if FIXED:
        block.forward = recompute
    else:
        block.forward = functools.partial(recompute, preserve_rng_state=False)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
torch.manual_seed(dist.get_rank())
train(model, sgd(model), my_batches(device))

# --- Measure
plain = demo_model(device, dropout=0.5)
fully_shard(plain, mesh=mesh)
torch.manual_seed(dist.get_rank())
train(plain, sgd(plain), my_batches(device))
report("update error", error_of_move(model, plain, demo_model(device)))
