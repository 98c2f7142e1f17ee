"""Decides how a model's micro-batches are laid out."""

from dataclasses import replace
from typing import Any

import torch

from ..text.batches import Rows


def choose_batching(
    model: Any, sets: tuple[Rows, ...], pack: bool, compiled: bool, device: torch.device
) -> tuple[Rows, ...]:
    return tuple(replace(rows, trim=not compiled) for rows in sets)
