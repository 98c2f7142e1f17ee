"""Finds TRL's fastest setting, and times finetune's steps in turn with TRL's."""

import gc
import time
from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist
from chats import CHATS_A_RANK, random_chats
from sft_contenders import Logged, our_steps, save_model, train_with_trl
from timing import report, when_all_are_done

from fsdp2_cookbook.kit.measures import TensorMemory
from fsdp2_cookbook.kit.ranks import from_every_rank, on_first_rank, show, start_ranks

MEDIAN, SEQ_LEN = 122, 512  # short enough for two CPU cores; 4% of the chats are cut
TRIAL_STEPS, DEFAULT_STEPS, STEPS = 3, 5, 10
Setting = dict[str, Any]
SHAPES: list[Setting] = [
    {"micro_batch": 1},
    *({"micro_batch": size, "sampler": "batch_rebalance"} for size in (1, 2, 4)),
    {"micro_batch": 8, "padding_free": True},
    {"micro_batch": 1, "packing": True, "accumulate": 2},
]
VARIANTS: list[Setting] = [
    {"padding_free": True},
    {"reshard": True},
    {"optim": "adamw_torch"},
]
DEFERRED: Setting = {"micro_batch": 1, "deferred": True}  # ours against that

device = start_ranks()
on_first_rank(save_model)
rows = random_chats(STEPS * CHATS_A_RANK * dist.get_world_size(), MEDIAN, SEQ_LEN)
gc.freeze()  # or a collection of the imports' objects would hit one at random


def name_of(setting: Setting) -> str:
    return ", ".join(f"{key}={value}" for key, value in setting.items())


def agree(ours: list[Logged], theirs: list[Logged]) -> bool:
    pairs = zip(sum(ours, ()), sum(theirs, ()), strict=False)
    return all(abs(one / other - 1) < 1e-4 for one, other in pairs)


def timed(setting: Setting, steps: int, our_step: Any = None) -> Any:
    """TRL's steps, each followed by the same step of ours if that is given."""
    ours: dict[str, Any] = defaultdict(list)
    theirs: dict[str, Any] = defaultdict(list)
    times, cpu_times = [], []

    def tick() -> None:
        times.append(when_all_are_done())
        cpu_times.append(time.process_time())  # which a busy machine changes less

    def note(result: dict[str, Any], logged: Logged) -> None:
        tick()
        result["seconds"].append(times[-1] - times[-2])
        result["cpu_seconds"].append(cpu_times[-1] - cpu_times[-2])
        result["logged"].append(logged)

    def start() -> None:
        gc.collect()
        tick()

    def after_step(logged: Logged) -> None:
        note(theirs, logged)
        if our_step:
            note(ours, our_step(len(ours["logged"])))

    train_with_trl(rows, steps, device, start, after_step, **setting)
    assert len(theirs["logged"]) == steps
    return ours, theirs


def race(setting: Setting, steps: int, our_setting: Setting) -> Any:
    ours, theirs = timed(setting, steps, our_steps(rows, device, **our_setting))
    assert agree(ours["logged"], theirs["logged"]), (ours, theirs)
    for result in (ours, theirs):
        del result["seconds"][0], result["cpu_seconds"][0]  # a warm-up
    return ours, theirs


def fastest(expected: list[Logged]) -> tuple[Setting, dict[str, Any]]:
    """The best batch shape, and then the other settings on top of that."""
    tried: list[tuple[Setting, float, bool]] = []

    def best_with(settings: list[Setting]) -> Setting:
        for setting in settings:
            result = timed(setting, TRIAL_STEPS)[1]
            seconds = sum(result["seconds"]) / TRIAL_STEPS
            tried.append((setting, seconds, agree(expected, result["logged"])))
            show(*tried[-1])
        best = min((one for one in tried if one[2]), key=lambda one: one[1])
        return from_every_rank(best[0])[0]  # the ranks' clocks differ a little

    shape = best_with([{"reshard": False} | shape for shape in SHAPES])
    best = best_with([shape | variant for variant in VARIANTS])
    return best, {
        name_of(setting): {
            "seconds": seconds,
            "same_loss": same,
            "best": setting == best,
        }
        for setting, seconds, same in tried
    }


class PeakMemory(TensorMemory):
    """Adds the storages up only when there is a new one, which is far quicker."""

    peak = known = 0

    def saw(self, name: str, args: Any, result: Any) -> None:
        self.known = len(self.storages)
        super().saw(name, args, result)

    def now(self) -> int:
        if len(self.storages) > self.known:
            self.peak = max(self.peak, super().now())
        return self.peak


def peak_of(train: Any) -> int:
    """The most on any rank. ``train`` calls its argument when its steps begin."""
    gc.collect()
    with ExitStack() as stack:
        memory = PeakMemory(device)
        train(lambda: stack.enter_context(memory))
    return max(from_every_rank(memory.peak))


def train_ours(begin: Any) -> None:
    step = our_steps(rows, device, **DEFERRED)
    begin()
    for number in range(STEPS):
        step(number)


results: dict[str, Any] = {}
results["ours"], results["TRL's defaults"] = race({}, DEFAULT_STEPS, {})
best, tried = fastest(results["ours"]["logged"])
results["ours, deferred"], results["TRL's best"] = race(best, STEPS, DEFERRED)
results["ours, deferred"]["peak_bytes"] = peak_of(train_ours)
results["TRL's best"]["peak_bytes"] = peak_of(
    lambda begin: train_with_trl(rows, STEPS, device, begin, lambda _: None, **best)
)
report({"steps": results, "tried": tried})
