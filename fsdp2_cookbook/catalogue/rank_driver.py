"""Runs as each rank: ``rank_driver.py SCRIPT``, in the script's folder.

It notes the error that ends the script in ``rank<N>.error``. Once a file called
``hung`` appears, it notes where the rank stands in ``rank<N>.waits``.
"""

import json
import os
import runpy
import sys
import threading
import traceback
from pathlib import Path

import torch.distributed as dist

TICK = 0.05
SCRIPT = sys.argv[1]
NOTES = Path(f"rank{os.environ['RANK']}").resolve()


def note(
    suffix: str, stack: traceback.StackSummary, error: str = "", trace: str = ""
) -> None:
    # The kit is inlined, so the script's frames include the kit's.
    lines = [frame.line for frame in stack if frame.filename == SCRIPT]
    inside = [frame.name for frame in stack if frame.filename != SCRIPT]
    fields = {"lines": lines, "inside": inside, "error": error, "traceback": trace}
    draft = NOTES.with_suffix(".part")
    draft.write_text(json.dumps(fields))
    draft.replace(NOTES.with_suffix(suffix))


def answer_when_hung(main_thread: int, ended: threading.Event) -> None:
    while not dist.is_initialized():
        if ended.wait(TICK):
            return
    NOTES.with_suffix(".joined").touch()
    while not NOTES.with_name("hung").exists():
        if ended.wait(TICK):
            return
    note(".waits", traceback.extract_stack(sys._current_frames()[main_thread]))


def main() -> None:
    ended = threading.Event()
    arguments = threading.get_ident(), ended
    listener = threading.Thread(target=answer_when_hung, args=arguments)
    listener.start()
    sys.argv = [SCRIPT]
    try:
        try:
            runpy.run_path(SCRIPT, run_name="__main__")
        finally:
            ended.set()
            listener.join()
            sys.stdout.flush()
    except BaseException as error:  # DCP's CheckpointException is no Exception
        message = "".join(traceback.format_exception_only(error))
        stack = traceback.extract_tb(error.__traceback__)
        note(".error", stack, message, traceback.format_exc())
        sys.exit(1)


main()
