from functools import partial

import torch
from torch.distributed.fsdp import CPUOffload, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy
from toy import Net, device, fit


def main(half):
    precision = None
    if half:
        precision = MixedPrecision(torch.bfloat16, torch.float32)
    options = {
        "auto_wrap_policy": partial(size_based_auto_wrap_policy, min_num_params=205),
        "sharding_strategy": ShardingStrategy.FULL_SHARD,
        "cpu_offload": CPUOffload(offload_params=False),
    }
    options["mixed_precision"] = precision
    options.update(use_orig_params=True)
    sharded = FSDP(Net().to(device), device_id=device, **options)
    fit(sharded)


main(half=False)
main(half=True)
