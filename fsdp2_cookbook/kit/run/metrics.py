"""Writes ``metrics.jsonl`` as a run goes, and draws ``loss.png`` from it."""

import json
import math
import resource
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..errors import UserError
from ..plots import figure
from ..ranks import on_first_rank, show
from .durable import write_whole
from .folder import Run
from .mfu import flops_per_token, peak_flops
from .progress import Progress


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


def read_metrics(path: Path) -> dict[int, dict[str, Any]]:
    """By step. A line that a kill cut short is left out."""
    lines = {}
    for text in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError, KeyError, TypeError):
            lines[int(json.loads(text)["step"])] = json.loads(text)
    return lines


class Metrics:
    def __init__(
        self, run: Run, model: Any, done: int, evaluate: Callable[[], float]
    ) -> None:
        args = run.args
        self.run, self.args, self.device = run, args, run.device
        self.path = args.out / "metrics.jsonl"
        self.board: Any = None
        self.mfu_per_token = None
        if peak := peak_flops(run.device, args.precision):
            work = flops_per_token(model, args.seq_len)
            self.mfu_per_token = work / (peak * dist.get_world_size())
        on_first_rank(lambda: self.rewind(done))
        if not done:
            if not math.isfinite(eval_loss := evaluate()):
                cause = f"held-out loss is {eval_loss} in {args.precision}"
                raise UserError(f"before any training, {cause}. Are the weights sound?")
            self.write({"step": 0, "eval_loss": eval_loss})
            show(f"before training: held out {eval_loss:.3f}")
        self.progress = Progress(args.steps, done) if dist.get_rank() == 0 else None

    def rewind(self, done: int) -> None:
        """Forget the steps that will be taken again."""
        first_new = done + 1 if done else 0
        kept = [one for at, one in read_metrics(self.path).items() if at < first_new]
        write_whole(self.path, "".join(f"{json.dumps(line)}\n" for line in kept))
        if self.args.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            folder = str(self.args.out / "tensorboard")
            self.board = SummaryWriter(folder, purge_step=first_new)

    def write(self, line: dict[str, Any]) -> None:
        if dist.get_rank() != 0:
            return
        try:
            with self.path.open("a") as file:
                print(json.dumps(line), file=file)
            if self.board:
                for key in line.keys() - {"step"}:
                    if line[key] is not None:
                        self.board.add_scalar(key, line[key], line["step"])
                self.board.flush()
        except OSError as error:
            self.run.problem = f"could not write {self.path}: {error.strerror}"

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
                "finite. No checkpoint holds this step. Run again with a lower --lr."
            )
        line = {
            "step": step,
            "loss": loss,
            "grad_norm": None if overflow else grad_norm,
            "lr": lr,
            "tokens_per_s": tokens_per_s,
            "peak_memory_bytes": peak_memory(self.device),
        }
        if mfu := self.mfu_per_token and self.mfu_per_token * tokens_per_s:
            line["mfu"] = mfu
        self.write(line if eval_loss is None else line | {"eval_loss": eval_loss})
        if self.progress:
            self.progress.update(step, loss, tokens_per_s, eval_loss, mfu)

    def plot(self) -> None:
        on_first_rank(self.draw)

    def draw(self) -> None:
        if self.board:
            self.board.close()
        lines = read_metrics(self.path).values()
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
