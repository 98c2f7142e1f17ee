"""FSDPMemTracker's peak has the wrong size of optimizer state

Why: AdamW makes its state at the end of the first step, when the activations have gone.
A peak from that step leaves the state out, and every later step holds it beside them.

Fix: Take one step before you start tracking.

Under fake tensors, the first step can read far too high instead, and the fix is the
same. The tracker is private to PyTorch, so expect its import to move.
"""

import torch
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed.fsdp import fully_shard

from fsdp2_cookbook.kit.demo import demo_model
from fsdp2_cookbook.kit.toy_job import my_batches, report, start_job, train

ENTRY = {
    "torch": ">=2.11,<2.15",
    "see": ["measure_memory"],
    "wrong": "> 0.99",
    "fixed": "< 0.05",
}
FIXED = False

device, mesh = start_job()
model = demo_model(device)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())
first, second = my_batches(device, steps=2)
if FIXED:
    train(model, optimizer, [first])
with FSDPMemTracker(model, optimizer) as tracker:
    train(model, optimizer, [second])

# --- Measure
tracked = tracker.get_tracker_snapshot("peak")[device]["OptState"]
held = 2 * sum(weight.to_local().nbytes for weight in model.parameters())
report("error in optimizer state, as a share of it", abs(tracked / held - 1))
