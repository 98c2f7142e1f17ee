"""Turns a pipeline's settings into a device, a process group and a dtype."""

import os
from argparse import Namespace

import numpy as np
import torch
import torch.distributed as dist

from ..errors import UserError
from ..launch import check_packages
from ..ranks import choose_device, join_ranks

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def start_pipeline(args: Namespace) -> torch.device:
    """Join the ranks, and settle ``args.precision``."""
    if args.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    device = torch.device("cpu") if args.cpu else choose_device(cpu_fallback=False)
    if device.type == "cpu" and not args.cpu and torch.cuda.device_count():
        raise UserError(
            "this node has GPUs, but CUDA does not start: check the driver against "
            "this build of torch, or pass --cpu."
        )
    join_ranks(device)
    if args.precision == "auto":
        args.precision = "bf16" if has_fast_bf16(device) else "fp32"
    if (ranks := dist.get_world_size()) % args.replicas:
        raise UserError(f"--replicas {args.replicas} does not divide {ranks} rank(s)")
    if args.tensorboard:
        check_packages(["tensorboard"], "--tensorboard")
    if getattr(args, "lora_rank", None):
        check_packages(["peft>=0.22"], "--lora-rank")
    seed_step(args.seed, 0, device)
    return device


def seed_step(seed: int, step: int, device: torch.device) -> None:
    """Dropout differs by rank and by step, and a resume has no RNG state to restore."""
    entropy = np.random.SeedSequence([seed, step, dist.get_rank()])
    number = int(entropy.generate_state(1, np.uint64)[0])
    torch.default_generator.manual_seed(number)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(number)


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type != "cpu"
