"""Tells from outside whether ranks have stalled, for ``check`` and the catalogue."""

import contextlib
import sys
import time
from collections.abc import Iterable

import psutil

IDLE = 0.03  # of a core; a rank that waits in gloo takes about 0.005


class Stillness:
    """How long no rank has computed, read or written, its child processes included."""

    def __init__(self, pids: list[int]) -> None:
        self.pids, self.used = pids, list(map(resources_used, pids))
        self.looked = self.since = time.monotonic()

    def seconds(self, watched: Iterable[int]) -> float:
        now = time.monotonic()
        if now - self.looked >= 1:
            used = list(map(resources_used, self.pids))
            for rank in watched:
                (cpu, moved), (cpu_before, moved_before) = used[rank], self.used[rank]
                busy = abs(cpu - cpu_before) > IDLE * (now - self.looked)
                if (
                    busy
                    or abs(moved - moved_before) > 4096
                    or is_queued(self.pids[rank])
                ):
                    self.since = now
            self.used, self.looked = used, now
        return self.looked - self.since


def is_queued(pid: int) -> bool:
    """On a crowded machine, a rank that has work to do may get next to no CPU time."""
    with contextlib.suppress(psutil.Error):
        running = psutil.Process(pid).status() == psutil.STATUS_RUNNING
        return running and sys.platform == "linux"  # macOS says so of any live process
    return False


def resources_used(pid: int) -> tuple[float, int]:
    cpu, moved = 0.0, 0
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in root, *root.children(recursive=True):
            cpu += sum(process.cpu_times()[:4])
            if sys.platform == "linux":
                moved += sum(process.io_counters()[-2:])
    return cpu, moved
