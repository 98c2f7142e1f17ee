"""Memory jumps with gradient accumulation: sync is off

Why: While gradient sync is off, nothing is reduce-scattered, so every rank accumulates
whole gradients, in `reduce_dtype`.

Fix: If memory is short, leave sync on, so that gradients accumulate as shards. That
costs a reduce-scatter for each micro-batch.
"""

from torch import Tensor
from torch.distributed.fsdp import fully_shard

from fsdp2_cookbook.kit.demo import demo_model, loss_of
from fsdp2_cookbook.kit.measures import TensorMemory
from fsdp2_cookbook.kit.toy_job import my_batches, report, sgd, start_job

ENTRY = {
    "torch": ">=2.11,<2.15",
    "see": ["gradient_accumulation"],
    "wrong": "> 28",
    "fixed": "< 28",
}
FIXED = False


def step(batch: Tensor) -> None:
    if FIXED:
        for rows in batch.chunk(2):
            (loss_of(model, rows) / 2).backward()
    else:
        for index, rows in enumerate(batch.chunk(2)):
            model.set_requires_gradient_sync(index == 1)
            (loss_of(model, rows) / 2).backward()
    optimizer.step()
    optimizer.zero_grad()


device, mesh = start_job()
model = demo_model(device, width=192, depth=8)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
optimizer = sgd(model)
for batch in my_batches(device, steps=2):
    step(batch)

# --- Measure
with TensorMemory(device) as memory:
    step(batch)
report("peak MB of tensors in a step", max(memory.timeline) / 1e6)
