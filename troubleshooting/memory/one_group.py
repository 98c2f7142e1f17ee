"""Sharding saves little memory: the whole model is one group

Why: A group is gathered whole. With `fully_shard` on the root alone, every rank holds
all the weights and all the gradients during a step, and no communication overlaps with
compute.

Fix: Shard each block, and then the root.

A wrap rule that matches nothing has the same effect and raises no error. transformers'
own sharding makes one group of some models, GPT-2 among them. Count the modules that
are an `FSDPModule`.
"""

from torch.distributed.fsdp import fully_shard

from fsdp2_cookbook.kit.demo import demo_model
from fsdp2_cookbook.kit.toy_job import (
    my_batches,
    peak_megabytes,
    report,
    sgd,
    start_job,
    train,
)

ENTRY = {
    "torch": ">=2.11,<2.15",
    "see": ["what_to_shard"],
    "wrong": "> 36",
    "fixed": "< 27",
}
FIXED = False

device, mesh = start_job()
model = demo_model(device, width=192, depth=8)
if FIXED:
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
fully_shard(model, mesh=mesh)
train(model, sgd(model), my_batches(device, steps=2))

# --- Measure
report("peak MB of tensors in a step", peak_megabytes(model, device))
