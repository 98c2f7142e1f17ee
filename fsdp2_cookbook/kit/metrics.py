"""Writes ``metrics.jsonl`` as a run goes, and draws ``loss.png`` from it."""

import json
import math
import resource
import sys
from argparse import Namespace
from typing import Any

import torch
import torch.distributed as dist

from .errors import UserError
from .plots import figure
from .progress import Progress
from .ranks import show


def peak_memory(device: torch.device) -> int:
    """The most that any rank has held: GPU tensors, or a CPU rank's resident size."""
    if device.type == "cpu":
        unit = 1 if sys.platform == "darwin" else 1024
        mine = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    else:
        mine = torch.accelerator.max_memory_allocated()
    most = torch.tensor(mine, device=device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most)


class Metrics:
    def __init__(self, args: Namespace, device: torch.device, eval_loss: float) -> None:
        self.args, self.device = args, device
        self.path = args.out / "metrics.jsonl"
        if not math.isfinite(eval_loss):
            cause = f"held-out loss is {eval_loss} in {args.precision}"
            raise UserError(f"before any training, {cause}. Are the weights sound?")
        self.write({"step": 0, "eval_loss": eval_loss})
        show(f"before training: held out {eval_loss:.3f}")
        self.progress = Progress(args.steps) if dist.get_rank() == 0 else None

    def write(self, line: dict[str, Any]) -> None:
        if dist.get_rank() == 0:
            with self.path.open("a") as file:
                print(json.dumps(line), file=file)

    def record(
        self,
        step: int,
        loss: float,
        grad_norm: float,
        lr: float,
        tokens_per_s: float,
        eval_loss: float | None,
    ) -> None:
        """Log a step, or stop the run before weights that have diverged are saved."""
        # In fp16 an overflow is routine: the scaler skips the step and backs off.
        overflow = not math.isfinite(grad_norm) and self.args.precision == "fp16"
        checked = loss + (0 if overflow else grad_norm) + (eval_loss or 0)
        if not math.isfinite(checked):
            raise UserError(
                f"training diverged at step {step}: the loss or its gradient is not "
                "finite. Try a lower --lr."
            )
        line = {
            "step": step,
            "loss": loss,
            "grad_norm": None if overflow else grad_norm,
            "lr": lr,
            "tokens_per_s": tokens_per_s,
            "peak_memory_bytes": peak_memory(self.device),
        }
        self.write(line if eval_loss is None else line | {"eval_loss": eval_loss})
        if self.progress:
            self.progress.update(step, loss, tokens_per_s, eval_loss)

    def plot(self) -> None:
        if dist.get_rank() != 0:
            return
        lines = [json.loads(line) for line in self.path.read_text().splitlines()]
        alt = "Training loss at each step, with held-out loss at each evaluation."
        with figure(self.args.out / "loss.png", alt) as axes:
            for key, style, label in [
                ("loss", "-", "training batch"),
                ("eval_loss", "o-", "held out"),
            ]:
                points = {line["step"]: line[key] for line in lines if key in line}
                axes.plot(list(points), list(points.values()), style, label=label)
            axes.set(xlabel="step", ylabel="loss (nats a token)")
            axes.xaxis.get_major_locator().set_params(integer=True)
            axes.legend()
