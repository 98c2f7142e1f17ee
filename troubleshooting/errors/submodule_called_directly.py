"""got mixed torch.Tensor and DTensor: a submodule was called from outside

Why: A layer without a `fully_shard` call of its own is gathered only while the module
that owns its group runs. Called from outside, its weight is still a shard.

Fix: Call the layer inside its owner's `forward`, or give it a `fully_shard` call of its
own.

Typical callers are `model.get_input_embeddings()(tokens)` and `model.lm_head(hidden)`.
A layer with its own group [must not be called before the root has
run](block_called_before_root).
"""

import torch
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
    "message": "got mixed torch.Tensor and DTensor",
    "clue": "in _call_impl",
    "see": ["what_to_shard"],
    "fixed": "< 1e-4",
}
FIXED = False

device, mesh = start_job()
model = demo_model(device)
if FIXED:
    fully_shard(model.embedding, mesh=mesh)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
train(model, sgd(model), my_batches(device))
with torch.no_grad():
    vectors = model.embedding(torch.arange(4, device=device))

# --- Measure
report("update error", update_error(model, demo_model(device)))
