"""Tied weights come apart after to_empty

Why: On an unsharded meta model, `to_empty` makes a new parameter for every use of a
tied one. The checkpoint fills the embedding and the head with equal values, and they
then train separately.

Fix: Shard first and call `to_empty` afterwards, with both users of the weight in one
group. Then assert that `model.head.weight is model.embedding.weight`.

If you must materialise first, tie the weights again before `fully_shard`. In
transformers that is `model.tie_weights()`.
"""

import torch
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    set_model_state_dict,
)
from torch.distributed.fsdp import fully_shard

from fsdp2_cookbook.kit.demo import TinyLM, demo_model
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
    "finding": "tie-lost",
    "see": ["what_to_shard", "cpu_efficient_loading"],
    "wrong": "> 0.1",
    "fixed": "< 1e-4",
}
FIXED = False

device, mesh = start_job()
pretrained = demo_model(device)
pretrained.embedding.weight = pretrained.head.weight

with torch.device("meta"):
    model = TinyLM()
model.embedding.weight = model.head.weight
if not FIXED:
    model.to_empty(device=device)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
if FIXED:
    model.to_empty(device=device)
    assert model.head.weight is model.embedding.weight
options = StateDictOptions(full_state_dict=True)
set_model_state_dict(model, pretrained.state_dict(), options=options)
train(model, sgd(model), my_batches(device))

# --- Measure
report("update error", update_error(model, pretrained))
