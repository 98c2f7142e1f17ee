"""A hang when logging: only rank 0 gathers a tensor

Why: `full_tensor()` is an all-gather, and so is a full state dict. Under `if rank ==
0`, rank 0 waits for shards that the others never send.

Fix: Gather on every rank, and keep only the printing or writing under the condition.

The same goes for a forward, `generate` or `clip_grad_norm_` on one rank.
"""

import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from fsdp2_cookbook.kit.demo import demo_model
from fsdp2_cookbook.kit.toy_job import (
    my_batches,
    report,
    sgd,
    start_job,
    train,
    update_error,
)

ENTRY = {
    "torch": ">=2.11,<2.15",
    "finding": "ranks-diverge",
    "see": ["export_weights"],
    "waits": ["full_tensor()", "dist.barrier()"],
    "fixed": "< 1e-4",
}
FIXED = False

device, mesh = start_job()
model = demo_model(device)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
train(model, sgd(model), my_batches(device))
if FIXED:
    head = model.head.weight.full_tensor()
if dist.get_rank() == 0:
    if not FIXED:
        head = model.head.weight.full_tensor()
    print(f"the head's norm is {head.norm():.2f}")
dist.barrier()

# --- Measure
report("update error", update_error(model, demo_model(device)))
