"""Cuts tokens into batches that are the same at any rank count."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import torch.distributed as dist

from .errors import UserError
from .ranks import show

MASKED = -100  # the target that cross_entropy ignores
MOST_HELD_OUT_ROWS = 256


@dataclass(frozen=True)
class MicroBatch:
    inputs: torch.Tensor
    targets: torch.Tensor
    tokens: int  # unmasked targets, counted on the host


@dataclass(frozen=True)
class Rows:
    """Tokens as rows of ``length``, in which all but the first are a target once."""

    tokens: np.ndarray
    length: int

    def __len__(self) -> int:
        return -(-(len(self.tokens) - 1) // self.length)

    def window(self, row: int) -> np.ndarray:
        return self.tokens[row * self.length : (row + 1) * self.length + 1]

    def count_targets(self, rows: Sequence[int]) -> int:
        return sum(len(self.window(row)) - 1 for row in rows)

    def share(self, rows: Sequence[int], rank: int, ranks: int) -> np.ndarray:
        """A rank's inputs and targets, padded so that all ranks have as many rows."""
        share = np.zeros((2, -(-len(rows) // ranks), self.length), np.int64)
        share[1] = MASKED
        for place, row in enumerate(rows[rank::ranks]):
            window = self.window(row)
            share[:, place, : len(window) - 1] = window[:-1], window[1:]
        return share

    def micro_batches(
        self, rows: Sequence[int], size: int, device: torch.device
    ) -> list[MicroBatch]:
        share = self.share(rows, dist.get_rank(), dist.get_world_size())
        inputs, targets = torch.from_numpy(share).to(device)
        cuts = [slice(first, first + size) for first in range(0, len(inputs), size)]
        return [
            MicroBatch(inputs[cut], targets[cut], int((share[1, cut] != MASKED).sum()))
            for cut in cuts
        ]


def split_rows(tokens: np.ndarray, length: int) -> tuple[Rows, Rows]:
    """Rows for training, and the last twentieth of the tokens held out."""
    if len(tokens) < 2 * (length + 1):
        raise UserError(
            f"--data has {len(tokens):,} tokens, and --seq-len {length} needs at least "
            f"{2 * (length + 1):,}: one sequence to train on and one to hold out."
        )
    held = min(max(len(tokens) // 20, length), MOST_HELD_OUT_ROWS * length) + 1
    return Rows(tokens[:-held], length), Rows(tokens[-held:], length)


@lru_cache(maxsize=2)
def epoch_order(rows: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(rows)


def rows_of_step(step: int, rows: int, global_batch: int, seed: int) -> list[int]:
    """The rows that ``step`` (from 1) trains on. Each epoch is shuffled anew."""
    places = range((step - 1) * global_batch, step * global_batch)
    return [int(epoch_order(rows, seed, at // rows)[at % rows]) for at in places]


def warn_of_padding(global_batch: int) -> None:
    ranks = dist.get_world_size()
    padding = -global_batch % ranks
    if padding > (global_batch + padding) / 10:
        show(
            f"warning: --global-batch {global_batch} on {ranks} ranks makes "
            f"{padding / (global_batch + padding):.0%} of each step padding. The "
            f"result is the same, but {global_batch + padding} would take no longer."
        )
