"""Parameter is shared with a parameter already managed by another FSDP group: tied
weights are in two groups

Why: A weight can belong to one group only. The embedding and the head share theirs, and
each was given its own `fully_shard` call.

Fix: Leave both to the root, or pass them together as `fully_shard([model.embedding,
model.head])`.

Older versions of torch raise nothing here, and [the weights come apart](tie_lost).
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
    "torch": ">=2.13,<2.15",
    "message": "is shared with a parameter already managed by another FSDP group",
    "see": ["what_to_shard"],
    "fixed": "< 1e-4",
}
FIXED = False

device, mesh = start_job()
model = demo_model(device)
model.embedding.weight = model.head.weight
if not FIXED:
    fully_shard(model.embedding, mesh=mesh)
    fully_shard(model.head, mesh=mesh)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
train(model, sgd(model), my_batches(device))

# --- Measure
start = demo_model(device)
start.embedding.weight = start.head.weight
report("update error", update_error(model, start))
