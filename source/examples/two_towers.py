"""The three functions of train_your_model, for a job unlike its example."""

from typing import Any

import torch
from torch import Tensor, nn


def build_model() -> tuple[nn.Module, list[nn.Module]]:
    class TwoTowers(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.left = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.GELU())
            self.right = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 32))
            self.temperature = nn.Parameter(torch.tensor(0.2))

        def forward(self, query: Tensor, item: Tensor) -> dict[str, Tensor]:
            similarity = (self.left(query) * self.right(item)).sum(-1)
            return {"score": similarity * self.temperature}

    model = TwoTowers()
    return model, [model.left, model.right]


def build_datasets() -> tuple[Any, Any]:
    queries, items = torch.randn(2, 2000, 8)
    matches = ((queries * items).sum(-1) > 0).float()
    pairs = torch.utils.data.TensorDataset(queries, items, matches)
    training, validation = torch.utils.data.random_split(pairs, [1900, 100])
    return training, validation


def compute_loss(model: nn.Module, batch: Any) -> Tensor:
    query, item, match = batch
    score = model(query, item)["score"]
    return nn.functional.binary_cross_entropy_with_logits(score, match)
