"""op.preamble.length <= op.nbytes: async_save shares the training's group

Why: gloo aborts when ranks meet in collectives of different sizes. `async_save` runs
its collectives in a thread, so on the default group they fall among those of training,
in another order on each rank.

Fix: Give `async_save` a gloo group of its own, as `process_group`.

It is a race, which may also hang or pass. The two pauses here make it come out the same
each time. Any other mismatch gives this message too: see [branches that
differ](branches_differ) and [unused parameters](unused_parameters).
"""

import time
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard

from fsdp2_cookbook.kit.demo import demo_model
from fsdp2_cookbook.kit.toy_job import (
    my_batches,
    report,
    sgd,
    start_job,
    train,
    update_error,
)

ENTRY = {
    "torch": ">=2.11,<2.15",
    "message": r"op\.preamble\.length <= op\.nbytes",
    "see": ["async_checkpoints"],
    "fixed": "< 1e-4",
}
FIXED = False


class SlowDisk(dcp.FileSystemWriter):
    def prepare_local_plan(self, plan: Any) -> Any:
        time.sleep(1 if dist.get_rank() == 1 else 0)
        return super().prepare_local_plan(plan)


device, mesh = start_job()
model = demo_model(device)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
group = dist.new_group(backend="gloo") if FIXED else None
writer = SlowDisk("checkpoint")
saving: Any = dcp.async_save(
    model.state_dict(), storage_writer=writer, process_group=group
)
time.sleep(1 if dist.get_rank() == 0 else 0)  # stands for logging
train(model, sgd(model), my_batches(device))
saving.result()

# --- Measure
report("update error", update_error(model, demo_model(device)))
