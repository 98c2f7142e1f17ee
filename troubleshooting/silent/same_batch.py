"""More GPUs do not help: every rank trains on the same batch

Why: FSDP2 shards the model and not the data. With one seed and no sampler, every rank's
loader yields the same rows, so N ranks do the work of one.

Fix: Give the loader a `DistributedSampler`, and call its `set_epoch` each epoch. Split
a streamed data set by rank.

With tensor parallelism, split by the rank in the data-parallel mesh: the ranks of one
tensor-parallel group must share their batch.
"""

from typing import Any

import torch
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

from fsdp2_cookbook.kit.demo import demo_batch, demo_model
from fsdp2_cookbook.kit.ranks import from_every_rank
from fsdp2_cookbook.kit.toy_job import report, sgd, start_job, train

ENTRY = {
    "torch": ">=2.11,<2.15",
    "finding": "same-batch",
    "see": ["minimal_training"],
    "wrong": "> 0.49",
    "fixed": "< 0.01",
}
FIXED = False

device, mesh = start_job()
model = demo_model(device)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
rows: Any = demo_batch(24, device).unique(dim=0)
if FIXED:
    loader = DataLoader(rows, 4, sampler=DistributedSampler(rows, drop_last=True))
else:
    loader = DataLoader(rows, 4, shuffle=True)
batches = list(loader)
train(model, sgd(model), batches)

# --- Measure
seen = torch.cat(from_every_rank(torch.cat(batches).cpu()))
report("share of the rows that are repeats", 1 - len(seen.unique(dim=0)) / len(seen))
