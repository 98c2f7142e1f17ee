"""`make test-faults`: kill runs at seeded moments, damage their files, and resume.

Each trial must end at the unbroken run's weights. It may instead end in a clear
refusal only if the damage has left no valid checkpoint.
"""

import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from support import assert_refused, assert_same_run

from fsdp2_cookbook.kit.text.embedded import embedded_text
from fsdp2_cookbook.processes.forked import run_forked
from fsdp2_cookbook.runner.recipes import find_recipe

FLAGS = (
    "--size=300k --seq-len=32 --global-batch=4 --steps=12 --save-every=2 --data=text"
)
MOMENTS = ["a save"] * 5 + ["a step"] * 3 + ["the start", "the export"]


def train(folder, out, meanwhile=None):
    command = [find_recipe("pretrain").path, *FLAGS.split(), f"--out={out}"]
    return run_forked(command, 2, folder, meanwhile=meanwhile)


def killer(out, chance):
    """Waits for a seeded moment, then kills one rank or all."""
    moment, step = chance.choice(MOMENTS), chance.randrange(2, 13, 2)
    victims, delay = chance.choice([[0], [1], [0, 1]]), chance.uniform(0, 0.03)

    def has_come():
        if moment == "a step":
            log = out / "metrics.jsonl"
            return log.exists() and log.read_bytes().count(b"\n") >= step
        pattern = {
            "a save": f"checkpoints/step-{step:08}*",
            "the start": ".run-lock",
            "the export": "*model*",
        }
        return any(out.glob(pattern[moment]))

    def kill(processes):
        while processes[0].is_alive() and not has_come():
            time.sleep(0.001)
        time.sleep(delay)
        for victim in (processes[rank] for rank in victims):
            if victim.is_alive():
                with suppress(ProcessLookupError):
                    os.kill(victim.pid, signal.SIGKILL)

    return kill, f"killed rank(s) {victims} in {moment}"


def damage(folder, chance):
    path = chance.choice(sorted(folder.iterdir()))
    content, kind = (
        bytearray(path.read_bytes()),
        chance.choice(["flip", "cut", "delete"]),
    )
    place = chance.randrange(len(content) - 1)
    content[place] ^= 1 << chance.randrange(8)
    if kind == "delete":
        path.unlink()
    else:
        path.write_bytes(content if kind == "flip" else content[:place])
    return f"{kind} {folder.name}/{path.name}"


def trial(folder, seed):
    """Print what was done, and return what to count."""
    chance, out = random.Random(seed), folder / f"trial-{seed}"
    kill, story = killer(out, chance)
    counts = Counter(killed=-signal.SIGKILL in train(folder, out, kill).statuses)
    counts["killed with a save half done"] = any(out.glob("checkpoints/*.partial"))
    saved = sorted(out.glob("checkpoints/step-????????"), reverse=True)
    harmed = saved[: chance.choice([0, 0, 1, 1, 3])]
    counts["damaged"] = bool(harmed)
    print(
        f"{seed}:",
        story,
        *(damage(one, chance) for one in harmed),
        sep=" | ",
        flush=True,
    )
    outcome = train(folder, out)
    if not outcome.ok and harmed and harmed == saved:
        assert_refused(outcome, "none of its checkpoints is valid")
        counts["refused, as nothing was valid"] = 1
    else:
        assert outcome.ok, outcome.text
        assert_same_run(out, folder / "unbroken")
        assert not list(out.rglob("*.partial"))
        counts["ended at the unbroken run's weights"] = 1
    shutil.rmtree(out)
    return counts


def run_trials(folder, seeds):
    (folder / "text").write_text(embedded_text()[:5000], encoding="utf-8")
    assert (outcome := train(folder, "unbroken")).ok, outcome.text
    return sum((trial(folder, seed) for seed in seeds), Counter())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        totals = run_trials(Path(scratch), list(map(int, sys.argv[1:])) or range(50))
    for what, count in totals.items():
        print(f"{count:3} {what}")
