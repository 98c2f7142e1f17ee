"""Out of memory before the first step: the whole model is moved to the device

Why: `model.to(device)` before `fully_shard` puts all the weights on every rank, however
many ranks there are.

Fix: Build on the meta device, shard, call `to_empty`, and then load each rank's slices.

A model that fits in host memory can also stay there: `fully_shard` moves it one group
at a time.
"""

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard

from fsdp2_cookbook.kit.demo import TinyLM, demo_model
from fsdp2_cookbook.kit.measures import TensorMemory
from fsdp2_cookbook.kit.toy_job import my_batches, report, sgd, start_job, train

ENTRY = {
    "torch": ">=2.11,<2.15",
    "see": ["meta_init", "cpu_efficient_loading"],
    "wrong": "> 14",
    "fixed": "< 10",
}
FIXED = False

device, mesh = start_job()
dcp.save(demo_model(device, width=192, depth=8).state_dict(), checkpoint_id="weights")

with TensorMemory(device) as memory:
    with torch.device("meta") if FIXED else device:
        model = TinyLM(width=192, depth=8)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    if FIXED:
        model.to_empty(device=device)
    dcp.load(model.state_dict(), checkpoint_id="weights")
train(model, sgd(model), my_batches(device, steps=2))

# --- Measure
report("peak MB of tensors while building", max(memory.timeline) / 1e6)
