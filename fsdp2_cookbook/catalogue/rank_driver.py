"""Runs as each rank: ``rank_driver.py SCRIPT SECONDS``, in the script's folder.

It notes in ``rank<N>.json`` the error that ends the script or, for as long as that
lasts, the place where the rank has stood idle for SECONDS.
"""

import json
import os
import runpy
import sys
import threading
import time
import traceback
from pathlib import Path
from types import FrameType

import torch.distributed as dist

TICK = 0.05
SCRIPT, PATIENCE = sys.argv[1], float(sys.argv[2])
NOTE = Path(f"rank{os.environ['RANK']}.json").resolve()


def note(stack: traceback.StackSummary, error: str = "", trace: str = "") -> None:
    # The kit is inlined, so the script's frames include the kit's.
    lines = [frame.line for frame in stack if frame.filename == SCRIPT]
    inside = [frame.name for frame in stack if frame.filename != SCRIPT]
    fields = {"lines": lines, "inside": inside, "error": error, "traceback": trace}
    scratch = NOTE.with_suffix(".part")
    scratch.write_text(json.dumps(fields))
    scratch.replace(NOTE)


def watch(main_thread: int, ended: threading.Event) -> None:
    """Count ticks, not seconds: a busy machine that starves the rank starves us too."""
    last_place, last_work, still = None, 0.0, 0
    while not ended.wait(TICK):
        frame: FrameType = sys._current_frames()[main_thread]
        place, work = (id(frame), frame.f_lasti), time.process_time()
        idle = place == last_place and work - last_work < TICK / 5
        still = still + 1 if idle and dist.is_initialized() else 0
        last_place, last_work = place, work
        if still == 0:
            NOTE.unlink(missing_ok=True)
        elif still == round(PATIENCE / TICK):
            note(traceback.extract_stack(frame))
        del frame  # it would keep that function's tensors alive


def main() -> None:
    ended = threading.Event()
    watcher = threading.Thread(target=watch, args=(threading.get_ident(), ended))
    watcher.start()
    sys.argv = [SCRIPT]
    try:
        try:
            runpy.run_path(SCRIPT, run_name="__main__")
        finally:
            ended.set()
            watcher.join()
            NOTE.unlink(missing_ok=True)
            sys.stdout.flush()
    except BaseException as error:  # DCP's CheckpointException is no Exception
        message = "".join(traceback.format_exception_only(error))
        note(traceback.extract_tb(error.__traceback__), message, traceback.format_exc())
        sys.exit(1)


main()
