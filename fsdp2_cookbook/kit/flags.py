"""The flags that the pipelines share."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn


class SettingsParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")


def whole_number(lowest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not lowest <= int(text) < 2**31:
            wanted = f"a whole number from {lowest} to {2**31 - 1}"
            raise argparse.ArgumentTypeError(f"needs {wanted}, not {text!r}")
        return int(text)

    return parse


def positive_number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"needs a number above 0, not {text!r}")
    return value


def parameter_count(text: str) -> int:
    unit = {"k": 1e3, "m": 1e6, "b": 1e9}.get(text[-1:].lower())
    try:
        count = positive_number(text[:-1] if unit else text) * (unit or 1)
    except argparse.ArgumentTypeError:
        count = 0
    if not 1e5 <= count <= 1e12:
        wanted = "a parameter count from 100k to 1000B, such as 125M or 7B"
        raise argparse.ArgumentTypeError(f"needs {wanted}, not {text!r}")
    return round(count)


def settings_parser(
    description: str, lr_default: str, **defaults: object
) -> argparse.ArgumentParser:
    parser = SettingsParser(description=description, allow_abbrev=False)
    add = parser.add_argument
    add(
        "--data",
        nargs="+",
        metavar="PATH",
        help="files, folders, globs or datasets to train on (default: embedded text)",
    )
    add(
        "--eval-data",
        nargs="+",
        metavar="PATH",
        help="the same, to evaluate on (default: the end of --data is held out)",
    )
    add("--text-field", metavar="NAME", help="a record's field to read (default: text)")
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="a new folder, or a run to resume (default: a new one under runs/)",
    )
    for flag, lowest, meaning in [
        ("--steps", 0, "optimizer steps; 0 only evaluates and exports"),
        ("--global-batch", 1, "sequences in a step, over all ranks"),
        ("--micro-batch", 1, "sequences that a rank runs at once"),
        ("--seq-len", 1, "tokens in a sequence"),
        ("--seed", 0, "decides the data order and all else that is random"),
        ("--eval-every", 0, "steps between evaluations; 0 for first and last only"),
        ("--save-every", 0, "steps between checkpoints; 0 for the last only"),
        ("--keep", 1, "checkpoints to keep"),
        ("--replicas", 1, "copies of the model, each sharded over its share of ranks"),
    ]:
        text = f"{meaning} (default: %(default)s)"
        add(flag, type=whole_number(lowest), metavar="N", help=text)
    add(
        "--lr", type=positive_number, help=f"peak learning rate (default: {lr_default})"
    )
    add(
        "--precision",
        choices=["auto", "fp32", "bf16", "fp16"],
        help="what to compute in (default: auto, bf16 on GPUs that have it, else fp32)",
    )
    add(
        "--accumulate",
        choices=["sharded", "deferred"],
        help="between micro-batches, hold shards (the default), or hold whole weights "
        "and gradients and send them once a step",
    )
    add(
        "--activation-checkpointing",
        nargs="?",
        choices=["none", "full"],
        const="full",
        help="recompute each block in backward (default: none; alone it means full)",
    )
    for flag, meaning in [
        ("--compile", "compile each block"),
        ("--cpu-offload", "keep shards, gradients and optimizer in host memory"),
        ("--tensorboard", "also log to OUT/tensorboard"),
        ("--deterministic", "bit-identical reruns and resumes on GPUs"),
        ("--cpu", "use CPU ranks even if there are GPUs"),
    ]:
        add(flag, action="store_true", help=meaning)
    parser.set_defaults(seed=0, save_every=1000, keep=2, replicas=1, precision="auto")
    parser.set_defaults(
        accumulate="sharded", activation_checkpointing="none", **defaults
    )
    return parser
