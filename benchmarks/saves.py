"""Times the pause for a checkpoint, and all the time that one takes from training."""

import ctypes
import random
import shutil
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from contenders import pretrain_with
from timing import batches_of_step, report, when_all_are_done
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh

from fsdp2_cookbook.kit.host_memory import peak_host_memory
from fsdp2_cookbook.kit.ranks import on_first_rank, start_ranks
from fsdp2_cookbook.kit.run.checkpoints import Checkpoints
from fsdp2_cookbook.kit.run.folder import Run

ROUNDS = 12
device = start_ranks()
mesh = init_device_mesh(device.type, (dist.get_world_size(),))
recipe = pretrain_with("deferred", device, mesh)
model, optimizer = recipe["model"], recipe["optimizer"]
state = {"model": model, "optimizer": optimizer, "scaler": recipe["scaler"]}
checkpoints = Checkpoints(Run(None, {}, device=device), state)
work = batches_of_step(0, device)


def plain_save(step: int) -> None:
    state = dict(enumerate(get_state_dict(model, optimizer)))
    dcp.save({"model": state[0], "optimizer": state[1]}, checkpoint_id=f"plain/{step}")


SAVES: dict[str, Callable[[int], None]] = {
    "no save": lambda step: None,
    "dcp.save": plain_save,
    "ours": checkpoints.save,
}
results: dict[str, Any] = {name: {"seconds": [], "total": []} for name in SAVES}
recipe["train_step"](*work)
for name, save in SAVES.items():
    if sys.platform == "linux":  # or memory that the step freed would hide the copy
        ctypes.CDLL(None).malloc_trim(0)
    with peak_host_memory() as peak:
        save(1)
        checkpoints.finish_saving()
    results[name]["peak_bytes"] = peak["anonymous"]

for step in range(2, 2 + ROUNDS):
    for name in random.Random(step).sample(list(SAVES), len(SAVES)):
        started = when_all_are_done()
        SAVES[name](step)
        results[name]["seconds"].append(when_all_are_done() - started)
        for _ in range(4):
            recipe["train_step"](*work)
        checkpoints.finish_saving()
        results[name]["total"].append(when_all_are_done() - started)
    on_first_rank(lambda: shutil.rmtree("plain"))
report(results)
