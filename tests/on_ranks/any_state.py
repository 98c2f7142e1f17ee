"""Trains two models with two optimizers and much else. Prints all that it ends with."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from fsdp2_cookbook.kit.launch import launch
from fsdp2_cookbook.kit.ranks import show, start_ranks
from fsdp2_cookbook.kit.run.checkpoints import Checkpoints
from fsdp2_cookbook.kit.run.folder import Run
from fsdp2_cookbook.kit.run.metrics import Metrics
from fsdp2_cookbook.kit.run.shards import gathered

launch()
device = start_ranks()
out, steps, *left_out = sys.argv[1:]
resuming = Path(out).exists()


class Counting(nn.Linear):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Average:
    def __init__(self, model):
        self.shadows = [weight.detach().clone() for weight in model.parameters()]
        self.updates = 0

    def state_dict(self):
        return {"shadows": self.shadows, "updates": self.updates}

    def load_state_dict(self, state):
        self.shadows, self.updates = state["shadows"], state["updates"]


class Stream:
    """As a stateful loader: its state is empty at first, and differs by rank."""

    def __init__(self):
        self.state = {}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


torch.manual_seed(resuming)  # whatever a checkpoint lacks is now different
maker = fully_shard(nn.Sequential(Counting(3, 5), nn.Linear(5, 3)))
maker[1].requires_grad_(False)
maker.register_buffer("shift", torch.rand(3))
judge, scale = fully_shard(nn.Linear(3, 1)), nn.Parameter(torch.rand(()))
adam = torch.optim.AdamW(maker.parameters(), 0.1)
sgd = torch.optim.SGD([*judge.parameters(), scale], 0.1, momentum=0.9, foreach=False)
decay = torch.optim.lr_scheduler.ExponentialLR(sgd, 0.5)
average, stream, notes = Average(maker), Stream(), {}
state = {"maker": maker, "judge": judge, "scale": scale, "adam": adam, "sgd": sgd}
state |= {"decay": decay, "average": average, "stream": stream, "notes": notes}

run = Run(Path(out), {"job": ("two", "models")})
with Checkpoints(run, {k: v for k, v in state.items() if k not in left_out}) as saves:
    done = saves.resume()
    metrics = Metrics(run, done, int(steps))
    for step in range(done + 1, int(steps) + 1):
        stream.state["place"] = stream.state.get("place", dist.get_rank()) + 7
        x = torch.full([2, 3], 1.0 if "stream" in left_out else stream.state["place"])
        reward = judge(maker(x.cos()) + maker.shift).mean()
        (reward + scale.square()).backward()
        for optimizer in (adam, sgd):
            optimizer.step()
            optimizer.zero_grad()
        decay.step()
        for shadow, weight in zip(average.shadows, maker.parameters(), strict=True):
            shadow.lerp_(weight.detach(), 0.5)
        maker[0].calls, average.updates = maker[0].calls + 1, average.updates + 1
        notes[f"step {step}"] = step
        metrics.log(step, reward=reward, kl=torch.nan, pairs_per_s=9.0, phase="warm")
        saves.after_step(step)
metrics.close()

tensors = *maker.parameters(), *judge.parameters(), scale, *average.shadows
values = [gathered(one.detach()).tolist() for one in (*tensors, maker.shift)]
show("ends with", values, maker[0].calls, average.updates, notes, decay.get_last_lr())
dist.destroy_process_group()
