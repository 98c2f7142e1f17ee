"""Times the contenders' steps in shuffled rounds, and checks that the losses agree."""

import gc
import random
from typing import Any

import torch.distributed as dist
from contenders import all_contenders
from timing import batches_of_step, report, when_all_are_done
from torch.distributed.device_mesh import init_device_mesh

from fsdp2_cookbook.kit.measures import TensorMemory
from fsdp2_cookbook.kit.ranks import start_ranks

WARM_UP, ROUNDS = 2, 30
device = start_ranks()
steps = all_contenders(device, init_device_mesh(device.type, (dist.get_world_size(),)))
results: dict[str, Any] = {name: {"seconds": []} for name in steps}
gc.freeze()  # or a collection of the imports' objects would hit one at random

for number in range(WARM_UP + ROUNDS):
    work = batches_of_step(number, device)
    for name in random.Random(number).sample(list(steps), len(steps)):
        started = when_all_are_done()
        results[name]["loss"] = steps[name](*work)[0]
        if number >= WARM_UP:
            results[name]["seconds"].append(when_all_are_done() - started)
    losses = {name: result["loss"] for name, result in results.items()}
    assert max(losses.values()) - min(losses.values()) < 1e-3, losses

for name, step in steps.items():
    with TensorMemory(device) as memory:  # it learns of a tensor at its first use
        step(*work)
        memory.timeline.clear()
        step(*work)
    results[name]["peak_bytes"] = max(memory.timeline)
report(results)
