"""The root is not sharded, so ranks drift apart

Why: Only the blocks were given to `fully_shard`. The embedding, the last norm and the
head belong to no group, so nothing averages their gradients and each rank trains its
own copy.

Fix: Call `fully_shard` on the whole model too, after its blocks.

The loss still falls on every rank. Parameters in `ignored_params` are in the same
position: their gradients are yours to average.
"""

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
    "finding": "not-sharded",
    "see": ["what_to_shard"],
    "wrong": "> 0.1",
    "fixed": "< 1e-4",
}
FIXED = False

device, mesh = start_job()
model = demo_model(device)
for block in model.blocks:
    fully_shard(block, mesh=mesh)
if FIXED:
    fully_shard(model, mesh=mesh)
train(model, sgd(model), my_batches(device))

# --- Measure
report("update error", update_error(model, demo_model(device)))
