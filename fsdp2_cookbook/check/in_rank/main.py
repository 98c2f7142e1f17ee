"""A rank's process: sets up the watchers, then runs the script as ``python`` would."""

import contextlib
import io
import multiprocessing
import os
import runpy
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch

from ...kit.errors import UserError
from ...processes.ranks import become_rank, kill_tree
from ..events import Ended, Failed, Moved
from .channel import Channel, main_frame
from .watch import Watch

# A thread whose innermost frame is in one of these files waits for other ranks.
WAITS_FOR_RANKS = "distributed_c10d.py", "schedules.py"


def report_moves(channel: Channel) -> None:
    last = None
    while not channel.connection.poll(0.25):  # the command sends nothing but its end
        if (frame := main_frame()) and (place := (id(frame), frame.f_lasti)) != last:
            last, file = place, frame.f_code.co_filename
            waits = file.endswith(WAITS_FOR_RANKS) or frame.f_code.co_name == "kernel"
            channel.send(Moved(channel.stack_of(frame), waits))
        del frame  # it would keep that function's tensors alive
    kill_tree(os.getpid())


def flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError, ValueError):
            stream.flush()


def wait_to_be_ended(channel: Channel, last_words: object) -> NoReturn:
    """If this rank left, the others would fail with errors that say nothing."""
    flush()
    channel.send(last_words)
    while True:
        time.sleep(60)


def refuse_to_spawn(*_: Any, **__: Any) -> NoReturn:
    raise UserError(
        "the script starts ranks of its own, which check cannot watch. Let it read "
        "RANK and WORLD_SIZE from the environment, as under torchrun."
    )


def failure_of(error: BaseException, channel: Channel) -> Failed:
    summary = "".join(traceback.format_exception_only(error)).strip()
    if isinstance(error, SystemExit):
        status = isinstance(error.code, int)
        summary = f"it exited with status {error.code}" if status else str(error.code)
    elif type(error).__name__ == UserError.__name__:  # a copied kit has its own class
        summary = str(error)
    trace = error.__traceback__
    while trace and not channel.shown_as(trace.tb_frame.f_code.co_filename):
        trace = trace.tb_next  # start in the script, as Python would
    text = "".join(traceback.format_exception(type(error), error, trace))
    explained = isinstance(error, SystemExit) or summary == str(error)
    stack = channel.own_lines(traceback.walk_tb(trace))
    return Failed(summary, "" if explained else text, stack)


def run_rank(
    command: list[str], env: dict[str, str], cwd: Path, steps: int, line: Connection
) -> None:
    become_rank(command, cwd, env)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    multiprocessing.set_start_method(None, force=True)  # as in a fresh interpreter
    torch.multiprocessing.spawn = torch.multiprocessing.start_processes = (
        refuse_to_spawn
    )
    torch.compiler.set_stance("force_eager")  # compiled code would hide from the hooks

    channel = Channel(line, cwd / command[0])
    threading.Thread(target=report_moves, args=[channel], daemon=True).start()
    watch = Watch(
        channel, steps, lambda: wait_to_be_ended(channel, Ended(True, channel.stack()))
    )
    try:
        runpy.run_path(command[0], run_name="__main__")
    except BaseException as error:
        if os.getpid() != channel.process:
            raise
        if not isinstance(error, SystemExit) or error.code not in (0, None):
            wait_to_be_ended(channel, failure_of(error, channel))
    watch.hooks.safely(watch.end_iteration)()
    flush()
    channel.send(Ended())
    time.sleep(0.25)  # gloo's threads abort a process that ends right after their work
