"""Cuts tokens into batches that are the same at any rank count."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ..errors import UserError
from ..ranks import show
from .tokens import CONTEXT

MASKED = -100  # the target that cross_entropy ignores
MOST_HELD_OUT_ROWS = 256


@dataclass(frozen=True)
class MicroBatch:
    inputs: torch.Tensor
    targets: torch.Tensor
    tokens: int  # unmasked targets, counted on the host
    boundaries: dict[str, Any] = field(default_factory=dict)  # of packed records


@dataclass(frozen=True)
class Rows:
    """Packed text as rows of ``length``, and after those a row for each dialogue.

    A dialogue is alone in its row, with padding after it, so it attends to no other.
    """

    tokens: np.ndarray
    length: int
    dialogues: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint32))
    bounds: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))
    trim: bool = False  # cut a micro-batch to its longest row

    @property
    def text_rows(self) -> int:
        return -(-max(len(self.tokens) - 1, 0) // self.length)

    @property
    def size(self) -> int:
        return len(self.tokens) + int(self.bounds[-1] - self.bounds[0])

    def __len__(self) -> int:
        return self.text_rows + len(self.bounds) - 1

    def window(self, row: int) -> np.ndarray:
        if (at := row - self.text_rows) >= 0:
            return self.dialogues[self.bounds[at] : self.bounds[at + 1]]
        return self.tokens[row * self.length : (row + 1) * self.length + 1]

    def count_inputs(self, rows: Sequence[int]) -> int:
        return sum(len(self.window(row)) - 1 for row in rows)

    def count_targets(self, rows: Sequence[int]) -> int:
        return sum(int((self.window(row)[1:] < CONTEXT).sum()) for row in rows)

    def share(self, rows: Sequence[int], rank: int, ranks: int) -> np.ndarray:
        """A rank's inputs and targets, padded so that all ranks have as many rows."""
        share = np.zeros((2, -(-len(rows) // ranks), self.length), np.int64)
        share[1] = MASKED
        for place, row in enumerate(rows[rank::ranks]):
            window = self.window(row).astype(np.int64)
            targets = np.where(window[1:] < CONTEXT, window[1:], MASKED)
            share[:, place, : len(targets)] = window[:-1] % CONTEXT, targets
        return share

    def micro_batches(
        self, rows: Sequence[int], size: int, device: torch.device
    ) -> list[MicroBatch]:
        share = self.share(rows, dist.get_rank(), dist.get_world_size())
        on_device, batches = torch.from_numpy(share).to(device), []
        for first in range(0, share.shape[1], size):
            real, length = share[1, first : first + size] != MASKED, self.length
            if self.trim and len(self.bounds) > 1:
                length = (real.nonzero()[1].max(initial=0) // 16 + 1) * 16
            inputs, targets = on_device[:, first : first + size, :length].contiguous()
            batches.append(MicroBatch(inputs, targets, int(real.sum())))
        return batches


def split_rows(
    rows: Rows, held_out: Rows | None = None, name: str = "--data"
) -> tuple[Rows, Rows]:
    """Without ``held_out``, hold out the last twentieth of the text and dialogues."""
    length, tokens, records = rows.length, len(rows.tokens), len(rows.bounds) - 1
    needed = (length + 1) * (1 if held_out else 2)
    if tokens < needed and records < (1 if held_out else 2):
        found = f"{records} record(s)" if records else f"{tokens:,} tokens"
        wanted = "two" if records else f"{needed:,} for --seq-len {length}"
        spare = "" if held_out else " and one to hold out"
        raise UserError(
            f"{name} is too small: it has {found}, and needs at least {wanted}, "
            f"to have a sequence to train on{spare}."
        )
    if held_out:
        return rows, held_out
    held = min(max(tokens // 20, length), MOST_HELD_OUT_ROWS * length) + 1
    cut = tokens - held * (tokens >= needed)
    last = records - min(max(records // 20, 1), MOST_HELD_OUT_ROWS) * (records > 1)
    return (
        replace(rows, tokens=rows.tokens[:cut], bounds=rows.bounds[: last + 1]),
        replace(rows, tokens=rows.tokens[cut:], bounds=rows.bounds[last:]),
    )


def warn_of_padding(global_batch: int) -> None:
    ranks = dist.get_world_size()
    padding = -global_batch % ranks
    if padding > (global_batch + padding) / 10:
        show(
            f"warning: --global-batch {global_batch} on {ranks} ranks makes "
            f"{padding / (global_batch + padding):.0%} of each step padding. The "
            f"result is the same, but {global_batch + padding} would take no longer."
        )
