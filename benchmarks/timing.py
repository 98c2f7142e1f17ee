"""What the benchmarks' ranks share: a clock, a batch, and a way to report."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from fsdp2_cookbook.kit.ranks import wait_for_ranks
from fsdp2_cookbook.kit.text.batches import MicroBatch, Rows
from fsdp2_cookbook.kit.text.embedded import embedded_text


def when_all_are_done() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    wait_for_ranks()
    return time.perf_counter()


def batches_of_step(step: int, device: torch.device) -> tuple[list[MicroBatch], int]:
    """Four micro-batches of 128 tokens for each rank, and the count over all ranks."""
    rows = Rows(np.frombuffer(embedded_text().encode(), np.uint8).astype("<u4"), 128)
    count = 4 * dist.get_world_size()
    chosen = [(step * count + row) % (len(rows) - 1) for row in range(count)]
    return rows.micro_batches(chosen, 1, device), 128 * count


def report(result: object) -> None:
    """To the file that the first argument names."""
    if dist.get_rank() == 0:
        Path(sys.argv[1]).write_text(json.dumps(result))
    wait_for_ranks()
    dist.destroy_process_group()
