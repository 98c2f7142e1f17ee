"""allow_partial_load loads nothing when the names differ

Why: `allow_partial_load=True` skips every key that the checkpoint lacks, however many.
If the file's names differ by a prefix, that is all of them, and the model keeps what it
had.

Fix: Rename the keys to match the file, and load strictly.

The option is tempting as a cure for [a missing tied weight](missing_key). GPT-2's file
has no `transformer.` prefix, and after `to_empty` the result is leftover memory or NaN.
"""

import torch.distributed.checkpoint as dcp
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
    "see": ["cpu_efficient_loading"],
    "wrong": "> 1",
    "fixed": "< 1e-4",
}
FIXED = False

device, mesh = start_job()
dcp.save({"transformer": demo_model(device).state_dict()}, checkpoint_id="pretrained")

model = TinyLM().to(device)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
if FIXED:
    dcp.load({"transformer": model.state_dict()}, checkpoint_id="pretrained")
else:
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(model.state_dict(), checkpoint_id="pretrained", planner=planner)
train(model, sgd(model), my_batches(device))

# --- Measure
report("update error", update_error(model, demo_model(device)))
