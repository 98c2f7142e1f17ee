"""Forward uses old weights: resharding was left off

Why: After `set_reshard_after_backward(False)`, the gathered weights outlive the step.
The optimizer updates the shards, but the next forward finds weights already gathered
and uses those.

Fix: Set it before every micro-batch, to True for the last one of a step.
"""

from torch.distributed.fsdp import fully_shard

from fsdp2_cookbook.kit.demo import demo_model, loss_of
from fsdp2_cookbook.kit.toy_job import my_batches, report, sgd, start_job, update_error

ENTRY = {
    "torch": ">=2.11,<2.15",
    "finding": "unsynced-step",
    "see": ["gradient_accumulation"],
    "wrong": "> 0.005",
    "fixed": "< 1e-4",
}
FIXED = False

device, mesh = start_job()
model = demo_model(device)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh, reshard_after_forward=False)
optimizer = sgd(model)
for batch in my_batches(device):
    for index, rows in enumerate(batch.chunk(2)):
        model.set_requires_gradient_sync(index == 1)
        model.set_reshard_after_backward(index == 1 if FIXED else False)
        (loss_of(model, rows) / 2).backward()
    optimizer.step()
    optimizer.zero_grad()

# --- Measure
for module in (*model.blocks, model):
    module.reshard()
report("update error", update_error(model, demo_model(device)))
