"""The learning rate, and the steps at which periodic work is due."""

import math
from typing import Any


def learning_rate(step: int, steps: int, peak: float) -> float:
    """Up over the first twentieth (2,000 steps at most), then a cosine to a tenth."""
    warm_up = min(math.ceil(steps / 20), 2000)
    if step <= warm_up:
        return peak * step / warm_up
    done = (step - warm_up) / (steps - warm_up)
    return peak * (0.55 + 0.45 * math.cos(math.pi * done))


def schedule_change(done: int, before: dict[str, Any], now: dict[str, Any]) -> str:
    old = learning_rate(done, before["steps"], before["lr"])
    new = learning_rate(done + 1, now["steps"], now["lr"])
    return (
        f"the schedule changes from {before['steps']} steps with a peak of "
        f"{before['lr']:.3g} to {now['steps']} with {now['lr']:.3g}: the learning rate "
        f"goes from {old:.3g} at step {done} to {new:.3g} at step {done + 1}"
    )


def is_due(step: int, every: int, steps: int) -> bool:
    return step == steps or (every > 0 and step % every == 0)
