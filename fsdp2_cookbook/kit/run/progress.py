"""A progress bar on a terminal, and plain lines in a log."""

import shutil
import sys
import threading
import time

from tqdm import tqdm


class Progress:
    def __init__(self, steps: int, done: int = 0) -> None:
        self.steps, self.done = steps, done
        self.started = self.last_line = time.monotonic()
        tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a kill leaks
        self.bar = tqdm(
            total=steps,
            initial=done,
            disable=not sys.stderr.isatty() or steps == done,
            bar_format="{bar} {n}/{total}  {desc}  {remaining} left",
            # tqdm hides the bar on a terminal that reports no size, as containers do.
            ncols=shutil.get_terminal_size().columns - 1,
            nrows=24,
        )

    def update(
        self,
        step: int,
        loss: float,
        speed: float,
        held_out: float | None,
        mfu: float | None = None,
    ) -> None:
        status = f"loss {loss:.3f}  {speed:,.0f} tokens/s"
        status += f"  MFU {mfu:.1%}" if mfu else ""
        self.bar.set_description_str(status, refresh=False)
        self.bar.update()
        now = time.monotonic()
        if held_out is not None or (
            self.bar.disable and (step == self.done + 1 or now - self.last_line > 30)
        ):
            left = (now - self.started) / (step - self.done) * (self.steps - step)
            line = f"step {step:{len(str(self.steps))}}/{self.steps}  {status}"
            line += f"  {tqdm.format_interval(left)} left"
            tqdm.write(line if held_out is None else f"{line}  held out {held_out:.3f}")
            self.last_line = now
        if step == self.steps:
            self.bar.close()
