"""FSDP parameters should be materialized from meta device before training: to_empty was
not called

Why: A model built on the meta device has shapes and no memory, and `fully_shard` leaves
it so.

Fix: After sharding, call `model.to_empty(device=device)`. Then load or initialise every
parameter and buffer.

The message suggests `reset_parameters()`, which can give [identical
shards](identical_shards) and [miss a parameter](uninitialised_parameters).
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
    "message": "FSDP parameters should be materialized from meta device",
    "see": ["meta_init"],
    "fixed": "< 1e-4",
}
FIXED = False

device, mesh = start_job()
with torch.device("meta"):
    model = TinyLM()
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
if FIXED:
    model.to_empty(device=device)
    options = StateDictOptions(full_state_dict=True)
    set_model_state_dict(model, demo_model(device).state_dict(), options=options)
train(model, sgd(model), my_batches(device))

# --- Measure
report("update error", update_error(model, demo_model(device)))
