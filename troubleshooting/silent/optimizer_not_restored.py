"""The loss jumps on resuming: the optimizer's state was not restored

Why: `dcp.load` fills only the keys that it is given. A new optimizer's `state_dict()`
has no state yet, so nothing is read, and Adam starts again from zero.

Fix: Take the dict from `get_optimizer_state_dict`, which makes the state first, and put
it back with `set_optimizer_state_dict`.
"""

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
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
    "wrong": "> 0.1",
    "fixed": "< 1e-12",
}
FIXED = False

device, mesh = start_job()
model = demo_model(device)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
batches = my_batches(device, steps=4)
optimizer = torch.optim.AdamW(model.parameters())
train(model, optimizer, batches[:2])
if FIXED:
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id="optimizer")
else:
    dcp.save(optimizer.state_dict(), checkpoint_id="optimizer")

optimizer = torch.optim.AdamW(model.parameters())  # as after a restart
state = get_optimizer_state_dict(model, optimizer) if FIXED else optimizer.state_dict()
dcp.load(state, checkpoint_id="optimizer")
if FIXED:
    set_optimizer_state_dict(model, optimizer, state)
else:
    optimizer.load_state_dict(state)
train(model, optimizer, batches[2:])

# --- Measure
unbroken = demo_model(device)
for module in (*unbroken.blocks, unbroken):
    fully_shard(module, mesh=mesh)
train(unbroken, torch.optim.AdamW(unbroken.parameters()), batches)
report("update error", error_of_move(model, unbroken, demo_model(device)))
