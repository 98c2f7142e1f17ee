"""fully_shard does not support containers that do not implement forward: a ModuleList
was sharded

Why: A group is gathered when its module is called, and nothing ever calls a
`ModuleList` or a `ModuleDict`.

Fix: Shard each module in the container.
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
    "message": "does not support containers that do not implement forward",
    "see": ["what_to_shard"],
    "fixed": "< 1e-4",
}
FIXED = False

device, mesh = start_job()
model = demo_model(device)
if FIXED:
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
else:
    fully_shard(model.blocks, mesh=mesh)
fully_shard(model, mesh=mesh)
train(model, sgd(model), my_batches(device))

# --- Measure
report("update error", update_error(model, demo_model(device)))
