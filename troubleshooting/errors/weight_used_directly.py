"""got mixed torch.Tensor and DTensor: a weight was used outside forward

Why: Outside its group's forward, a parameter is a DTensor that holds one shard. An
operator cannot combine that with a plain tensor.

Fix: Move the computation into the `forward` that owns the weight. If it needs no
gradient, take `weight.full_tensor()` on every rank.

A fused or chunked loss that takes `model.head.weight` is the usual case in training.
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
    "clue": r"\.weight\b",
    "see": ["chunked_loss"],
    "fixed": "< 1e-4",
}
FIXED = False

device, mesh = start_job()
model = demo_model(device)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
train(model, sgd(model), my_batches(device))
query = torch.ones(64, device=device)
with torch.no_grad():
    if FIXED:
        scores = model.embedding.weight.full_tensor() @ query
    else:
        scores = model.embedding.weight @ query

# --- Measure
report("update error", update_error(model, demo_model(device)))
