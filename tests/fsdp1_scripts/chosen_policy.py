"""The policy comes from a function, and the ranks from a group."""

from functools import partial

import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy, size_based_auto_wrap_policy
from toy import Block, Net, device, fit


def policy_for(kind):
    if kind == "blocks":
        return ModuleWrapPolicy((Block,))
    if kind == "size":
        return partial(size_based_auto_wrap_policy, min_num_params=50)
    return None


group = dist.new_group()
for kind in ("blocks", "size", "none"):
    zero2 = kind == "size"
    strategy = ShardingStrategy.SHARD_GRAD_OP if zero2 else ShardingStrategy.FULL_SHARD
    model = FSDP(Net(), group, strategy, None, policy_for(kind), device_id=device)
    fit(model)
fit(FSDP(Net(), sharding_strategy=ShardingStrategy.NO_SHARD, device_id=device))
