"""The flags that all pipelines share, and the YAML file that may hold them."""

import argparse
import math
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from ruamel.yaml import YAML, YAMLError

from .errors import in_brief


def number_type(kind: type, lowest: float, limit: float, wanted: str) -> Any:
    def parse(text: str) -> Any:
        try:
            if lowest <= kind(text) < limit:
                return kind(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"needs {wanted}, not {text!r}")

    return parse


def whole_number(low: int) -> Callable[[str], int]:
    return number_type(int, low, 2**31, f"a whole number from {low} to {2**31 - 1}")


positive_number = number_type(float, math.ulp(0), math.inf, "a number above 0")
zero_or_more = number_type(float, 0, math.inf, "a number from 0 up")
fraction = number_type(float, 0, 1, "a number from 0 up to, but not, 1")
# Each flag's type, choices or bool; its default; and its help.
Flags = dict[str, tuple[Any, Any, str]]
RUN_FLAGS: Flags = {
    "config": (Path, None, "a YAML file with these flags' names as keys; flags win"),
    "out": (Path, None, "a new folder, or a run to resume (default: one under runs/)"),
    "steps": (whole_number(0), 100, "optimizer steps; 0 only evaluates and exports"),
    "epochs": (positive_number, None, "passes over the data, in place of --steps"),
    "global-batch": (whole_number(1), 8, "samples in a step, over all ranks"),
    "micro-batch": (whole_number(1), 4, "samples that a rank runs at once"),
    "seed": (whole_number(0), 0, "decides the data order and all else that is random"),
    "precision": (["auto", "fp32", "bf16", "fp16"], "auto", "auto is bf16 on GPUs"),
    "deterministic": (bool, False, "bit-identical reruns and resumes on GPUs"),
    "cpu": (bool, False, "use CPU ranks even if there are GPUs"),
}
OPTIMIZER_FLAGS: Flags = {
    "lr": (positive_number, None, "peak learning rate"),
    "schedule": (["cosine", "linear", "constant", "wsd"], "cosine", "after the warmup"),
    "warmup": (zero_or_more, None, "steps, or a share of them (default: 0.05)"),
    "weight-decay": (zero_or_more, 0.0, "AdamW's, on all but biases and norms"),
    "clip": (zero_or_more, 1.0, "largest gradient norm; 0 for no clipping"),
}
OUTPUT_FLAGS: Flags = {
    "eval-every": (whole_number(0), 50, "steps between evaluations; 0 for the ends"),
    "save-every": (whole_number(0), 1000, "steps between checkpoints; 0 for the last"),
    "keep": (whole_number(1), None, "checkpoints to keep (default: as before, or 2)"),
    "keep-best": (bool, None, "also keep the one with the lowest validation loss"),
    "export-step": (str, None, "a saved step or 'best': export it, and do not train"),
    "tensorboard": (bool, False, "also log to OUT/tensorboard"),
    "wandb": (bool, False, "also log to Weights & Biases"),
    "mlflow": (bool, False, "also log to MLflow"),
}


class SettingsParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")

    def add_flags(self, topic: str, flags: Flags) -> Any:
        group = self.add_argument_group(topic)
        for name, (kind, default, meaning) in flags.items():
            options: Any = {"choices" if isinstance(kind, list) else "type": kind}
            if kind is bool:
                options = {"action": argparse.BooleanOptionalAction}
            elif default is not None:
                meaning += " (default: %(default)s)"
            group.add_argument(f"--{name}", default=default, help=meaning, **options)
        return group

    def settings(self) -> argparse.Namespace:
        """The command line, over the values of ``--config``, over the defaults."""
        given, config = sys.argv[1:], self.parse_args().config
        layers = [self.flags_in(config.expanduser()), given] if config else [given]
        settings = self.parse_args([])
        for words in layers:
            names = {word.partition("=")[0] for word in words}
            if {"--steps", "--epochs"} <= names:
                self.error("give either --steps or --epochs, not both")
            settings.epochs = None if "--steps" in names else settings.epochs
            self.parse_args(words, settings)
        for name in ("tensorboard", "wandb", "mlflow"):  # before a large model loads
            if getattr(settings, name) and not find_spec(name):
                self.error(f"--{name} needs its package. Run: pip install {name}")
        if settings.export_step and not settings.out:
            self.error("--export-step needs the run's --out")
        return settings

    def flags_in(self, path: Path) -> list[str]:
        try:
            values = {**(YAML(typ="safe").load(path.read_bytes()) or {})}
        except (OSError, YAMLError, ValueError, TypeError) as error:
            self.error(f"{path} is not a YAML file of `flag: value`: {in_brief(error)}")
        words, names = [], [str(key).strip("-").replace("_", "-") for key in values]
        for name, value in zip(names, values.values(), strict=True):
            if name == "config" or names.count(name) > 1 or isinstance(value, dict):
                rule = "needs one plain value for each flag, and no --config"
                self.error(f"{path} {rule}: see {name}")
            if isinstance(value, bool):
                words.append(f"--{name}" if value else f"--no-{name}")
            elif isinstance(value, list):
                words += [f"--{name}", *map(str, value)]
            elif value is not None:
                words.append(f"--{name}={value}")
        if unknown := self.parse_known_args(words)[1]:
            self.error(f"{path} sets {unknown[0]}, which is not a flag of this script")
        return words


def pipeline_parser(description: str, **defaults: object) -> SettingsParser:
    usage = "%(prog)s [--config FILE] [flags]"
    parser = SettingsParser(usage=usage, description=description, allow_abbrev=False)
    parser.add_flags("the run", RUN_FLAGS)
    parser.add_flags("optimizer", OPTIMIZER_FLAGS)
    parser.add_flags("evaluation, checkpoints and logging", OUTPUT_FLAGS)
    parser.set_defaults(**defaults)
    return parser
