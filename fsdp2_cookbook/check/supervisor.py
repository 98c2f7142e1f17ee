"""Starts the ranks, listens to them until there is a verdict, and ends them."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from ..kit.guard import hang_timeout
from ..processes.forked import rank_environments
from ..processes.torchrun import kill_tree
from .divergence import lines_of
from .events import Failed, Moved
from .job import Job, Rank

IDLE = 0.03  # of a core; a rank that waits in gloo takes about 0.005
LONG_WAIT = 15  # seconds, after which the user is told who waits for whom


def process_context() -> Any:
    """Forks would start sooner, but share their random state, and break CUDA."""
    return multiprocessing.get_context("spawn")


def start_rank(command: list[str], env: dict[str, str], *args: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command ends the ranks
    os.dup2(2, 1)  # standard output is for the report
    os.environ.update(env)  # before torch reads it
    from .in_rank.main import run_rank

    run_rank(command, env, *args)


class Stillness:
    """How long no rank has computed, read or written, its child processes included."""

    def __init__(self, pids: list[int]) -> None:
        self.pids, self.used = pids, [(0.0, 0)] * len(pids)
        self.looked = self.since = time.monotonic()

    def seconds(self, watched: list[int]) -> float:
        now = time.monotonic()
        if now - self.looked >= 1:
            used = list(map(resources_used, self.pids))
            for rank in watched:
                (cpu, moved), (cpu_before, moved_before) = used[rank], self.used[rank]
                busy = abs(cpu - cpu_before) > IDLE * (now - self.looked)
                if busy or abs(moved - moved_before) > 4096:
                    self.since = now
            self.used, self.looked = used, now
        return self.looked - self.since


def resources_used(pid: int) -> tuple[float, int]:
    cpu, moved = 0.0, 0
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in root, *root.children(recursive=True):
            cpu += sum(process.cpu_times()[:4])
            if sys.platform == "linux":
                moved += sum(process.io_counters()[-2:])
    return cpu, moved


def listen(job: Job, processes: list[Any], lines: list[Any], on_gpus: bool) -> None:
    stillness, patience = Stillness([p.pid for p in processes]), hang_timeout()
    broke_at, progress_at, told = None, time.monotonic(), False
    while True:
        live = [n for n, rank in enumerate(job.ranks) if not rank.gone]
        handles = [h for n in live for h in (lines[n], processes[n].sentinel)]
        multiprocessing.connection.wait(handles, 0.25)
        # Noted first, so that all that a rank said before it went is read below.
        statuses = {n: processes[n].exitcode for n in live}
        now = time.monotonic()
        for number in live:
            with contextlib.suppress(EOFError, OSError):
                while lines[number].poll():
                    job.take(number, event := lines[number].recv())
                    if not isinstance(event, Moved):
                        progress_at = stillness.since = now
                    elif on_gpus:
                        stillness.since = now
            if statuses[number] is not None:
                note_exit(job.ranks[number], statuses[number])
        if job.has_broken():
            broke_at = broke_at or now
        waiting = job.pending.waiting()
        # A rank that waits for NCCL spins, so there its use of the CPU says nothing.
        still = stillness.seconds([n for n in live if not (on_gpus and n in waiting)])
        if job.is_over(still, now - (broke_at or now), patience):
            return
        if waiting and now - progress_at > LONG_WAIT and not told:
            told = True
            notice = f"check: a rank has waited for {LONG_WAIT} s. Ctrl-C gives up."
            print(notice + lines_of(job.doing()), file=sys.stderr, flush=True)


def note_exit(rank: Rank, status: int) -> None:
    rank.gone = True
    if status and not rank.ended and not rank.failure:
        cause = f"it exited with status {status}"
        if status < 0:
            cause = f"it was killed by {signal.Signals(-status).name}"
            cause += ", as when memory runs out" * (status == -signal.SIGKILL)
        rank.failure = Failed(cause, "", rank.stack)


def watch_script(command: Sequence[str], ranks: int, steps: int, on_gpus: bool) -> Job:
    context = process_context()
    job, processes, lines = Job([Rank() for _ in range(ranks)], steps), [], []
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for env in rank_environments(ranks, Path(scratch), on_gpus=on_gpus):
                ours, theirs = context.Pipe()
                arguments = list(command), env, Path.cwd(), steps, theirs
                processes.append(context.Process(target=start_rank, args=arguments))
                processes[-1].start()
                theirs.close()
                lines.append(ours)
            listen(job, processes, lines, on_gpus)
        except KeyboardInterrupt:
            job.trouble = "it was interrupted" + lines_of(job.doing())
        finally:
            started = [process for process in processes if process.pid]
            for process in started:  # all at once, or the rest would print echoes
                with contextlib.suppress(ProcessLookupError):
                    if process.is_alive():
                        os.kill(process.pid, signal.SIGSTOP)
            for process in started:
                if process.is_alive():
                    kill_tree(process.pid)
                process.join()
    return job
