"""Resumes a run, saves it in the background, and stops it when it is told to."""

import shutil
import signal
import sys
import threading
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from ..errors import UserError, in_brief
from ..guard import long_wait
from ..launch import catch_stop_signals
from ..ranks import from_every_rank, on_first_rank, show, wait_for_ranks
from .checkpoint_files import (
    checkpoint_folder,
    commit_checkpoint,
    my_checksums,
    newest_sound_step,
    partial_folder,
    restart_from,
)
from .folder import Run
from .schedule import is_due, schedule_change
from .state import TrainingState


class Checkpoints:
    """A ``with`` block around the training loop. It ends once the last save has."""

    def __init__(
        self,
        run: Run,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        scaler: torch.amp.GradScaler,
    ) -> None:
        self.run, self.state = run, TrainingState(model, optimizer, scaler)
        # On the default group, the writer's collectives would mix with training's.
        self.group = dist.new_group(backend="gloo", timeout=timedelta(days=7))
        self.writer: threading.Thread | None = None
        self.signals: list[int] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if error is None:
            self.finish_saving()
            self.state.host_copies.clear()
        elif isinstance(error, UserError):  # such as a loss that is not finite
            self.wait_for_writer()

    def resume(self) -> int:
        """Load the newest sound checkpoint, if any. Return the steps that are done."""
        run, args = self.run, self.run.args
        if step := newest_sound_step(run):
            if step > args.steps:
                raise UserError(
                    f"{args.out} is at step {step}, past --steps {args.steps}. "
                    "Raise --steps, or name a new --out."
                )
            with long_wait():
                self.state.load(checkpoint_folder(run, step), self.group)
            left = args.steps - step
            show(f"resumed from {checkpoint_folder(run, step)}: {left} step(s) left")
            before = run.earlier["settings"]
            if before["precision"] != args.precision:
                show(f"--precision changes from {before['precision']}")
            if left and (before["steps"], before["lr"]) != (args.steps, args.lr):
                show(schedule_change(step, before, vars(args)))
        on_first_rank(lambda: restart_from(run, step))
        self.signals = catch_stop_signals()
        return step

    def after_step(self, step: int) -> None:
        args, stop = self.run.args, self.agree()
        if stop:
            show(f"{signal.Signals(stop).name}: saving step {step}")
        if stop or is_due(step, args.save_every, args.steps):
            self.save(step)
        if stop:
            self.finish_saving()
            show(f"stopped at step {step}. To resume, run again with --out {args.out}")
            wait_for_ranks()
            dist.destroy_process_group()
            sys.exit(128 + stop)

    def agree(self) -> int:
        """Raise any rank's problem on all, and return any rank's signal."""
        mine = [max(self.signals, default=0), bool(self.run.problem)]
        news = torch.tensor(mine, device=self.run.device)
        dist.all_reduce(news, dist.ReduceOp.MAX)
        stop, failed = news.tolist()
        if failed:
            self.wait_for_writer()
            problem = next(filter(None, from_every_rank(self.run.problem)))
            raise UserError(
                f"{problem}. Earlier checkpoints are intact: mend that, then run again "
                f"with --out {self.run.args.out}"
            )
        return stop

    def save(self, step: int) -> None:
        """Training waits only for the copy to the host, and for the save before."""
        self.finish_saving()
        copy = self.state.on_host(self.state.live(step))
        self.writer = threading.Thread(
            target=self.write, args=(step, copy), daemon=True
        )
        self.writer.start()

    def finish_saving(self) -> None:
        self.wait_for_writer()
        self.agree()

    def wait_for_writer(self) -> None:
        if self.writer:
            with long_wait():
                self.writer.join()

    def write(self, step: int, state: dict[str, Any]) -> None:
        run, partial = self.run, partial_folder(self.run, step)
        checksums: dict[str, str] | None = None
        everyones: list[Any] = [None] * dist.get_world_size()
        try:
            # Copying ahead would make this thread start CUDA, on the wrong GPU.
            files = dcp.FileSystemWriter(partial, per_thread_copy_ahead=0)
            dcp.save(state, storage_writer=files, process_group=self.group)
            checksums = my_checksums(partial)
        except (Exception, dcp.CheckpointException) as error:
            self.note_failure(step, error)
        try:
            dist.all_gather_object(everyones, checksums, self.group)
            if dist.get_rank() == 0 and None not in everyones:
                merged = {name: one[name] for one in everyones for name in one}
                commit_checkpoint(run, step, merged)
        except Exception as error:
            self.note_failure(step, error)
        if dist.get_rank() == 0:
            shutil.rmtree(partial, ignore_errors=True)
        try:  # so that no rank waits for a slow disk in a collective with a timeout
            dist.all_reduce(torch.zeros(1, device="cpu"), group=self.group)
        except RuntimeError as error:
            self.note_failure(step, error)

    def note_failure(self, step: int, error: BaseException) -> None:
        if isinstance(error, dcp.CheckpointException):
            error, _ = next(iter(error.failures.values()))
        cause = in_brief(error)
        try:  # torch.save reports a full disk as an "unexpected pos"
            if shutil.disk_usage(self.run.args.out).free < 1 << 20:
                cause = "the disk is full"
        except OSError as other:
            cause = str(other)
        folder = checkpoint_folder(self.run, step)
        self.run.problem = self.run.problem or f"could not save {folder}: {cause}"
