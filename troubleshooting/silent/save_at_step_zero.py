"""A checkpoint before the first step changes the training

Why: To have something to return, `get_optimizer_state_dict` steps a new optimizer once,
with zero gradients. Adam's count is then one too high, which changes its bias
correction.

Fix: Before the first step, save the model alone.

`get_state_dict` does the same. It is harmless when you then load a checkpoint, but not
when you look for one and find none.
"""

from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard

from fsdp2_cookbook.kit.demo import demo_model
from fsdp2_cookbook.kit.toy_job import (
    error_of_move,
    my_batches,
    report,
    start_job,
    train,
)

ENTRY = {
    "torch": ">=2.11,<2.15",
    "see": ["save_and_resume"],
    "wrong": "> 0.05",
    "fixed": "< 1e-12",
}
FIXED = False

device, mesh = start_job()
model = demo_model(device)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())
state: dict[str, Any] = {"model": get_model_state_dict(model)}
if not FIXED:
    state["optimizer"] = get_optimizer_state_dict(model, optimizer)
dcp.save(state, checkpoint_id="step-0")
train(model, optimizer, my_batches(device))

# --- Measure
unsaved = demo_model(device)
for module in (*unsaved.blocks, unsaved):
    fully_shard(module, mesh=mesh)
train(unsaved, torch.optim.AdamW(unsaved.parameters()), my_batches(device))
report("update error", error_of_move(model, unsaved, demo_model(device)))
