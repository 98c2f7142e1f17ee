"""Cross-entropy from the head's weight, without holding all the logits at once."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

FEW_LOGITS = 1 << 22  # so few that a second pass through the head is not worth it
MOST_CHUNKS = 8  # their gradients for the head are added up in the compute dtype


def loss_of_logits(logits: Tensor, targets: Tensor) -> Tensor:
    logits, targets = logits.flatten(0, -2).float(), targets.flatten()
    return F.cross_entropy(logits, targets, reduction="sum")


def loss_in_chunks(hidden: Tensor, head: nn.Linear, targets: Tensor) -> Tensor:
    """The sum over the targets. Call it while the head's weight is gathered."""
    weight, bias = head.weight, head.bias

    def loss_of_chunk(hidden: Tensor, targets: Tensor) -> Tensor:
        return loss_of_logits(F.linear(hidden, weight, bias), targets)

    chunks = min(-(-targets.numel() * len(weight) // FEW_LOGITS), MOST_CHUNKS)
    if chunks == 1:
        return loss_of_chunk(hidden, targets)
    parts = hidden.flatten(0, -2).chunk(chunks), targets.flatten().chunk(chunks)
    losses = [
        checkpoint(loss_of_chunk, *part, use_reentrant=False, preserve_rng_state=False)
        for part in zip(*parts, strict=True)
    ]
    return torch.stack(losses).sum()
