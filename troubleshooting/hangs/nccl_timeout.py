"""Watchdog caught collective operation timeout

Why: A collective waited for ten minutes, NCCL's default, because some rank never joined
it. That rank is in another collective, has died, or is busy with long work of its own.

Fix: Find the rank that does not report this collective, and its line. If it is only
busy, let the others wait in a gloo group with a long timeout.

[Find the rank and the line of a hang](finding_a_hang) shows how. On GPUs, every other
hang in this section ends in this message, or with `Timed out waiting` if the collective
is gloo's. A longer timeout cures only the busy rank, which is the case below.
"""

from datetime import timedelta

import torch.distributed as dist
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
    "message": (
        r"Watchdog caught collective operation timeout|Timed out waiting \d+ms for "
        "(recv|send) operation"
    ),
    "on_gpus": (
        "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=…, OpType=…,"
        " NumelIn=…, NumelOut=…, Timeout(ms)=…) ran for … milliseconds before "
        "timing out."
    ),
    "quoted_from": "ProcessGroupNCCL.cpp",
    "fixed": "< 1e-4",
}
FIXED = False


def tokenise_the_corpus() -> None:
    """Stands for work that takes an hour."""


device, mesh = start_job()
if FIXED:
    patient = dist.new_group(backend="gloo", timeout=timedelta(days=1))
if dist.get_rank() == 0:
    tokenise_the_corpus()
dist.barrier(patient) if FIXED else dist.barrier()
model = demo_model(device)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
train(model, sgd(model), my_batches(device))

# --- Measure
report("update error", update_error(model, demo_model(device)))
