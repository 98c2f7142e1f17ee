"""The flags of ``plan``. Those that finetune has keep its names and its defaults."""

import argparse
import math
from dataclasses import dataclass, fields

from ..kit.errors import UserError
from ..kit.flags import positive_number, whole_number

MOST_GPUS = 16_384
MOST_TOKENS = 1 << 22  # in one micro-batch


@dataclass(frozen=True)
class Settings:
    gpus: int
    global_batch: int
    micro_batch: int = 4
    seq_len: int = 128
    precision: str = "bf16"
    activation_checkpointing: str = "none"
    accumulate: str = "sharded"
    replicas: int = 1
    lora_rank: int = 0
    cpu_offload: bool = False
    unchunked_loss: bool = False
    gpus_per_node: int = 8

    @property
    def shards(self) -> int:
        return self.gpus // self.replicas

    @property
    def nodes(self) -> int:
        return math.ceil(self.gpus / self.gpus_per_node)

    @property
    def rows(self) -> int:
        """The sequences that each GPU runs in a step, padding included."""
        return math.ceil(self.global_batch / self.gpus)

    @property
    def micro_batches(self) -> int:
        return math.ceil(self.rows / self.micro_batch)


def add_plan_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a hub name, a folder with a config.json, or a built-in shape such as "
        "llama-3-8b or llama-3-70b",
    )
    add("--gpus", type=whole_number(1), required=True, metavar="N", help="in all")
    add(
        "--gpu-memory",
        type=positive_number,
        metavar="GIB",
        help="of each GPU; asks for the cheapest settings that fit",
    )
    add(
        "--gpus-per-node",
        type=whole_number(1),
        default=Settings.gpus_per_node,
        metavar="N",
        help="decides what is sent between nodes (default: %(default)s)",
    )
    add(
        "--unchunked-loss",
        action="store_true",
        help="hold all the logits at once, as most other scripts do",
    )
    add("--json", action="store_true", help="print one JSON object")

    add = parser.add_argument_group("as in finetune").add_argument
    for name, lowest, meaning in [
        ("seq_len", 1, "tokens in a sequence"),
        ("micro_batch", 1, "sequences that a GPU runs at once"),
        ("replicas", 1, "copies of the model, each sharded over its share of GPUs"),
        ("lora_rank", 0, "train adapters of this rank; 0 trains the whole model"),
    ]:
        add(
            f"--{name.replace('_', '-')}",
            type=whole_number(lowest),
            default=getattr(Settings, name),
            metavar="N",
            help=f"{meaning} (default: %(default)s)",
        )
    add(
        "--global-batch",
        type=whole_number(1),
        metavar="N",
        help="sequences in a step, over all GPUs (default: one micro-batch on each)",
    )
    add(
        "--precision",
        choices=["auto", "fp32", "bf16", "fp16"],
        default="auto",
        help="what to compute in (default: auto, which is planned as bf16)",
    )
    add(
        "--activation-checkpointing",
        nargs="?",
        choices=["none", "full"],
        const="full",
        default=Settings.activation_checkpointing,
        help="recompute each block in backward (default: none; alone it means full)",
    )
    add(
        "--accumulate",
        choices=["sharded", "deferred"],
        default=Settings.accumulate,
        help="between micro-batches, hold shards (the default), or whole weights and "
        "gradients",
    )
    add("--cpu-offload", action="store_true", help="keep the state in host memory")
    add("--trust-remote-code", action="store_true", help="run the model's own code")


def settings_from(args: argparse.Namespace) -> Settings:
    values = {field.name: getattr(args, field.name) for field in fields(Settings)}
    values["global_batch"] = args.global_batch or args.gpus * args.micro_batch
    if args.precision == "auto":
        values["precision"] = Settings.precision
    settings = Settings(**values)
    if args.gpus > MOST_GPUS:
        raise UserError(f"--gpus {args.gpus} is over the limit of {MOST_GPUS:,}")
    if args.gpus % args.replicas:
        raise UserError(f"--replicas {args.replicas} does not divide {args.gpus} GPUs")
    if args.gpus % settings.nodes:
        raise UserError(
            f"{args.gpus} GPUs do not spread evenly over {settings.nodes} nodes. "
            "Say how many each has with --gpus-per-node."
        )
    if args.micro_batch * args.seq_len > MOST_TOKENS:
        raise UserError(
            f"--micro-batch times --seq-len is over the limit of {MOST_TOKENS:,} tokens"
        )
    if args.lora_rank > 4096:
        raise UserError(f"--lora-rank {args.lora_rank} is over the limit of 4,096")
    return settings
