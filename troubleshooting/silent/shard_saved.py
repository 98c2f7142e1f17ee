"""The saved file holds one rank's shard, not the model

Why: `model.state_dict()` returns DTensors and gathers nothing. `torch.save` on rank 0
writes that rank's rows, under the right names and with the whole shapes.

Fix: Call `get_model_state_dict` with `full_state_dict=True` on every rank and save on
rank 0, or save the shards with `torch.distributed.checkpoint`.

The other rows are lost when the job ends. Compare the file's size with the parameter
count.
"""

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from fsdp2_cookbook.kit.demo import demo_model
from fsdp2_cookbook.kit.toy_job import my_batches, report, sgd, start_job, train

ENTRY = {
    "torch": ">=2.11,<2.15",
    "finding": "shard-saved",
    "see": ["export_weights", "save_and_resume"],
    "wrong": "< 0.51",
    "fixed": "> 0.999",
}
FIXED = False

device, mesh = start_job()
model = demo_model(device)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
train(model, sgd(model), my_batches(device))
if FIXED:
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    state = get_model_state_dict(model, options=options)
else:
    state = model.state_dict()
if dist.get_rank() == 0:
    torch.save(state, "model.pt")

# --- Measure
if dist.get_rank() == 0:
    saved = torch.load("model.pt").values()
    held = [w.to_local() if isinstance(w, DTensor) else w for w in saved]
    count = sum(weight.numel() for weight in model.parameters())
    report("share of the weights in the file", sum(w.numel() for w in held) / count)
