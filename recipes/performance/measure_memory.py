"""
Measure your own model's memory
===============================

Find what a step holds on each GPU, by kind, before you have the GPUs.

:doc:`/will_it_fit` answers for Hugging Face models under ``finetune``. For a model or a
step of your own, run it on fake tensors, which have shapes and take no memory, as one
rank of a job that does not exist. Then check the answer against a small real run.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from fsdp2_cookbook.kit.demo import TinyLM, loss_of
from fsdp2_cookbook.kit.launch import launch
from fsdp2_cookbook.kit.measures import TensorMemory
from fsdp2_cookbook.kit.plots import figure
from fsdp2_cookbook.kit.ranks import show, start_ranks
from fsdp2_cookbook.kit.tables import show_table

launch(ranks=2)
device = start_ranks()
rank, ranks = dist.get_rank(), dist.get_world_size()

# %%
# Your model and your step
# ------------------------
# Replace these two functions with your own. Neither may read a tensor's value, as
# ``loss.item()`` does, because a fake tensor has none.


def build(mesh: DeviceMesh, width: int, tokens: int) -> tuple[Any, Any, Any]:
    with torch.device(mesh.device_type):
        model = TinyLM(width, depth=4)
        batch = torch.zeros(4, tokens + 1, dtype=torch.long)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters(), fused=True), batch


def step(model: Any, optimizer: Any, batch: torch.Tensor) -> None:
    loss_of(model, batch).backward()
    optimizer.step()
    optimizer.zero_grad()


# %%
# Measure the second step
# -----------------------
# AdamW makes its state at the end of the first step, when the activations have gone.
# So a job can survive its first step and run out of memory in its second.
# ``TensorMemory`` adds up the live tensors after each operator, on any device.

small = {"width": 256, "tokens": 128}
job = build(init_device_mesh(device.type, (ranks,)), **small)
memory, peaks = TensorMemory(device), []
for _ in range(2):
    with memory:
        step(*job)
    peaks.append(max(memory.timeline))
first, measured = peaks
show(f"peak of step 1: {first / 1e6:.1f} MB\npeak of step 2: {measured / 1e6:.1f} MB")
assert measured > first
dist.destroy_process_group()

# %% [key]
# Take a step that takes no memory
# --------------------------------
# The fake process group sends nothing, so one process can stand for any number of GPUs.
# The tracker sorts the tensors by kind. All three imports are private to PyTorch, so
# expect them to move.


def dry_run(gpus: int, **size: int) -> dict[str, int]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=gpus)
    mesh = init_device_mesh("cpu", (gpus,))
    with FakeTensorMode(allow_non_fake_inputs=True):
        model, optimizer, batch = build(mesh, **size)
        step(model, optimizer, batch)  # untracked, to make the optimizer's state
        with FSDPMemTracker(model, optimizer) as tracker:
            step(model, optimizer, batch)
    dist.destroy_process_group()
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]


# %%
# The proof
# ---------
# At the real run's size and rank count, the dry run must find the real peak.

predicted = dry_run(ranks, **small)["Total"]
large = {gpus: dry_run(gpus, width=8192, tokens=1024) for gpus in (4, 32)}
