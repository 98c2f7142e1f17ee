"""A hang at the end of an epoch: ranks have unequal numbers of batches

Why: Every forward and backward is a series of collectives that all ranks must join. The
rank with one batch more waits for weights from a rank that has left the loop.

Fix: Agree on the number of steps first, as the smallest count of any rank. To drop no
data, give the short ranks filler batches whose loss counts for nothing.

Filtering, packing and streaming all make counts unequal, in evaluation as in training.
DDP's `join()` has no FSDP2 counterpart.
"""

import torch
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
    "see": ["evaluate_and_generate"],
    "waits": ["dist.barrier()", "train("],
    "fixed": "< 1e-4",
}
FIXED = False

device, mesh = start_job()
model = demo_model(device)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
batches = my_batches(device, steps=3 + dist.get_rank())
if FIXED:
    steps = torch.tensor(len(batches), device=device)
    dist.all_reduce(steps, dist.ReduceOp.MIN)
    batches = batches[: int(steps)]
train(model, sgd(model), batches)
dist.barrier()

# --- Measure
report("update error", update_error(model, demo_model(device)))
