"""Random records, and the gradients that they give one at a time."""

import numpy as np
import torch
import torch.nn.functional as F

from fsdp2_cookbook.kit.text.batches import Rows
from fsdp2_cookbook.kit.text.tokens import CONTEXT


def records_of(lengths, seq_len, text=0, seed=0):
    """Records with so many inputs, about half of them learned, and ``text`` tokens."""
    random = np.random.default_rng(seed)
    bounds = np.cumsum([0, *(length + 1 for length in lengths)])
    tokens = random.integers(200, size=bounds[-1], dtype=np.uint32)
    context = random.random(bounds[-1]) < 0.5
    context[bounds[:-1]], context[bounds[1:] - 1] = True, False
    tokens[context] |= CONTEXT
    return Rows(
        random.integers(200, size=text, dtype=np.uint32), seq_len, tokens, bounds
    )


def loss_alone(model, rows, device="cpu"):
    """The mean over all targets, with each row in a forward of its own."""
    total = count = 0
    for row in range(len(rows)):
        window = torch.tensor(rows.window(row).astype(np.int64), device=device)
        learned = window[1:] < CONTEXT
        logits = model(input_ids=window[None, :-1] % CONTEXT).logits[0].float()
        total += F.cross_entropy(logits[learned], window[1:][learned], reduction="sum")
        count += int(learned.sum())
    return total / count
