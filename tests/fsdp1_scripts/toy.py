"""The model and data of the FSDP1 scripts beside it. It holds nothing of FSDP."""

import os

import torch
import torch.distributed as dist
from torch import nn

rank = int(os.environ["RANK"])
device = torch.device("cpu")
if torch.cuda.is_available():
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
dist.init_process_group("gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 24), nn.Linear(24, 8)
        self.register_buffer("shift", torch.rand(8) + 100)

    def forward(self, x, phase):
        # Both terms change if the fp32 phase or the buffer is rounded to bf16.
        extra = phase.float().sin() + self.shift.float().cos()
        return x + self.down(self.up(x + extra.to(x.dtype)).tanh())


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 1)
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        x, phase = self.first(x), torch.arange(8.0, device=x.device) + 1001
        for block in self.blocks:
            x = block(x, phase)
        return self.last(x)


def loss_at(model, step):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    x = torch.randn(4, 8, generator=generator).to(device)
    return (model(x).float() - x.sum(1, keepdim=True)).square().mean()


def report(value):
    print("value", float(value.detach() if torch.is_tensor(value) else value))


def fit(model, optimizer=None, steps=range(4)):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.02)
    for step in steps:
        loss = loss_at(model, step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        report(loss)
