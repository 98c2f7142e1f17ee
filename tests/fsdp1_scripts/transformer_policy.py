"""Settings in variables, bf16 with buffers, and activation checkpointing."""

import functools

import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.fsdp import BackwardPrefetch, MixedPrecision
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy
from toy import Block, Net, device, fit

# One unit for each block.
policy = functools.partial(transformer_auto_wrap_policy, transformer_layer_cls={Block})
bf16 = MixedPrecision(
    param_dtype=torch.bfloat16,  # compute
    reduce_dtype=torch.float32,
    buffer_dtype=torch.bfloat16,
)
model = Net()
model = FSDP(
    model,
    auto_wrap_policy=policy,
    mixed_precision=bf16,
    backward_prefetch=BackwardPrefetch.BACKWARD_PRE,  # the default
    device_id=device,
)
apply_activation_checkpointing(model, check_fn=lambda m: isinstance(m, Block))
fit(model)
