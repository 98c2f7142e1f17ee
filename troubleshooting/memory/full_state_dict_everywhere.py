"""Out of memory when saving: every rank keeps the full state dict

Why: `full_state_dict=True` alone leaves a whole copy of the model on every rank's
device.

Fix: Add `cpu_offload=True`, which keeps one copy, on rank 0's host. For checkpoints,
use `dcp.save`, which gathers nothing.
"""

from typing import Any

from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
)
from torch.distributed.fsdp import fully_shard

from fsdp2_cookbook.kit.demo import demo_model
from fsdp2_cookbook.kit.ranks import from_every_rank
from fsdp2_cookbook.kit.toy_job import (
    flat_weights,
    my_batches,
    report,
    sgd,
    start_job,
    train,
)

ENTRY = {
    "torch": ">=2.11,<2.15",
    "see": ["export_weights"],
    "wrong": "> 1.99",
    "fixed": "< 1.01",
}
FIXED = False

device, mesh = start_job()
model = demo_model(device)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
train(model, sgd(model), my_batches(device))
if FIXED:
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
else:
    options = StateDictOptions(full_state_dict=True)
state: Any = get_model_state_dict(model, options=options)

# --- Measure
held = sum(from_every_rank(sum(weight.numel() for weight in state.values())))
report("copies of the model on 2 ranks", held / len(flat_weights(model)))
