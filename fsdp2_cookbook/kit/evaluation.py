"""Held-out loss and sampled text. Every rank must call these together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from .batches import MicroBatch, Rows
from .tokens import Codec


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    model.eval()
    with torch.no_grad():  # inference_mode would poison FSDP2's gathered weights
        yield
    model.reshard()  # the root stays gathered after a forward that has no backward
    model.train()


def held_out_loss(
    model: Any,
    summed_loss: Callable[[Any, MicroBatch], torch.Tensor],
    rows: Rows,
    micro_batch: int,
    device: torch.device,
) -> float:
    """The mean over every held-out token, each counted once."""
    everything = range(len(rows))
    total = torch.zeros((), dtype=torch.float64, device=device)
    with evaluating(model):
        for batch in rows.micro_batches(everything, micro_batch, device):
            total += summed_loss(model, batch)
    dist.all_reduce(total)
    return total.item() / rows.count_targets(everything)


def sample_text(
    model: Any, codec: Codec, rows: Rows, count: int, device: torch.device
) -> str:
    """Carry on the start of the held-out text for ``count`` tokens.

    Each forward gathers weights, so no rank may stop early at an end token.
    """
    ids = rows.tokens[: max(1, count // 4)].tolist()
    prompt = codec.decode(ids)
    generator = torch.Generator(device).manual_seed(0)
    with evaluating(model):
        for _ in range(count):
            output = model(torch.tensor([ids[-rows.length :]], device=device))
            logits = getattr(output, "logits", output)[0, -1].float()
            chances = (logits / 0.7).softmax(-1)
            ids.append(int(torch.multinomial(chances, 1, generator=generator)))
    text = f"[{prompt}]{codec.decode(ids).removeprefix(prompt)}"
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)
