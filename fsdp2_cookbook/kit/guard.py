"""Ends a run in which a rank raises or hangs, and says why."""

import atexit
import io
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import UserError

# Set while a long wait is expected, as for a download.
LONG_WAIT = threading.Event()


@contextmanager
def long_wait() -> Iterator[None]:
    LONG_WAIT.set()
    try:
        yield
    finally:
        LONG_WAIT.clear()


def hang_timeout() -> float:
    """The seconds that a rank may stand on one line before the run is ended."""
    text = os.environ.get("FSDP2_COOKBOOK_TIMEOUT", "300")
    if not text.isdecimal() or int(text) == 0:
        raise UserError(f"FSDP2_COOKBOOK_TIMEOUT must be whole seconds, not {text!r}")
    return int(text)


def guard_rank() -> None:
    """Report only the node's first error, and every rank's stack after a hang."""
    if "TORCHELASTIC_ERROR_FILE" not in os.environ:
        return
    label = f"[rank {os.environ['RANK']}]"
    error_file = Path(os.environ["TORCHELASTIC_ERROR_FILE"])
    node_folder = error_file.parents[1]  # torchrun makes one for each attempt
    failed, hung = node_folder / "failed", node_folder / "hung"

    def on_error(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        if isinstance(error, KeyboardInterrupt):
            os._exit(130)
        mistake = isinstance(error, UserError)
        lines = traceback.format_exception(kind, error, trace)
        text = f"error: {error}\n" if mistake else f"{label} {''.join(lines)}"
        sys.stdout.flush()
        try:
            failed.touch(exist_ok=False)
            os.write(2, text.encode(errors="replace"))
        except FileExistsError:  # a later error is an echo, as "connection closed" is
            time.sleep(1)  # so that torchrun sees the first rank end first
        error_file.write_text(json.dumps({"message": text, "timestamp": time.time()}))
        os._exit(2 if mistake else 1)  # a clean exit could wait for the other ranks

    def watch(main_thread: int, launcher: int, timeout: float) -> None:
        last_place, since = None, time.monotonic()
        while not hung.exists():
            time.sleep(0.25)
            if os.getppid() != launcher:  # torchrun was killed
                os._exit(1)
            if not (frame := sys._current_frames().get(main_thread)):
                return  # the script has ended
            place = id(frame), frame.f_lasti
            del frame  # it would keep that function's tensors alive
            if place != last_place or LONG_WAIT.is_set():
                last_place, since = place, time.monotonic()
            elif time.monotonic() - since > timeout:
                hung.touch()
        stack = "".join(traceback.format_stack(sys._current_frames()[main_thread]))
        cause = f"a rank has not moved for {timeout} s (FSDP2_COOKBOOK_TIMEOUT)"
        os.write(2, f"{label} {cause}. This one is at:\n{stack}".encode())
        failed.touch()
        time.sleep(2)  # the other ranks print theirs
        os._exit(1)

    if isinstance(sys.stdout, io.TextIOWrapper):  # keep the ranks' lines whole
        sys.stdout.reconfigure(
            line_buffering=True, write_through=False, errors="replace"
        )
    sys.excepthook = on_error
    # gloo's threads abort the process if Python ends while they free a last tensor.
    atexit.register(time.sleep, 0.25)
    watched = threading.get_ident(), os.getppid(), hang_timeout()
    threading.Thread(target=watch, args=watched, daemon=True).start()
