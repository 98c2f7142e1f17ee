"""Runs every experiment on this rank. Rank 0 writes all ranks' results to a file."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from lab.on_ranks import costs, dtensors, layouts, memory, step

from fsdp2_cookbook.kit.ranks import from_every_rank, join_ranks

join_ranks(torch.device("cpu"))
results = {
    experiment.__name__.rpartition(".")[2]: from_every_rank(experiment.measure())
    for experiment in (step, dtensors, memory, costs, layouts)
}
if dist.get_rank() == 0:
    Path(sys.argv[1]).write_text(json.dumps(results))
dist.destroy_process_group()
