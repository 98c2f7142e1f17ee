"""Tokenised chats with log-normal lengths, and the token slots that batching wastes."""

import math
from dataclasses import replace

import numpy as np
import torch

from fsdp2_cookbook.kit.run.schedule import samples_of_step
from fsdp2_cookbook.kit.text.batches import Rows
from fsdp2_cookbook.kit.text.tokens import CONTEXT

SIGMA, CHATS_A_RANK, VOCABULARY = 0.8, 8, 4096


def random_chats(count: int, median: int, seq_len: int) -> Rows:
    """A third of each is the prompt. Tokens follow Zipf's law, so the loss can fall."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(math.log(median), SIGMA, count).clip(3, seq_len)
    bounds = np.cumsum([0, *lengths.astype(int)])
    tokens = (random.zipf(1.2, bounds[-1]) % VOCABULARY).astype(np.uint32)
    for start, length in zip(bounds, np.diff(bounds), strict=False):
        tokens[start : start + length // 3] |= CONTEXT
    return Rows(np.zeros(0, np.uint32), seq_len, tokens, bounds)


def wasted_share(ranks: int, packed: bool, steps: int = 20) -> list[float]:
    """In each step, from the very micro-batches that finetune would give each rank.

    A micro-batch takes part in collectives, so all ranks wait for the longest one.
    """
    batch, cpu = CHATS_A_RANK * ranks, torch.device("cpu")
    rows = replace(random_chats(steps * batch, 490, 4096), trim=True)
    lay_out = rows.packed_batches if packed else rows.padded_batches
    shares = []
    for step in range(1, steps + 1):
        samples = samples_of_step(step, len(rows), batch, seed=0)
        sizes = [
            [one.inputs.numel() for one in lay_out(samples, 1, rank, ranks, cpu)]
            for rank in range(ranks)
        ]
        slots = ranks * int(np.max(sizes, axis=0).sum())
        shares.append(1 - rows.count_inputs(samples) / slots)
    return shares
