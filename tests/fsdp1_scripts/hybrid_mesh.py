import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from toy import Block, Net, device, fit

replicas = 2
grid = init_device_mesh(device.type, (replicas, dist.get_world_size() // replicas))
blocks = ModuleWrapPolicy({Block})
model = FSDP(
    Net(),
    auto_wrap_policy=blocks,
    sharding_strategy=ShardingStrategy._HYBRID_SHARD_ZERO2,
    device_mesh=grid,
    device_id=device,
)
fit(model)
torch.cpu.device_count = lambda: 2  # as if on nodes of two
for strategy_name in ("NO_SHARD", "HYBRID_SHARD", "SHARD_GRAD_OP", "FULL_SHARD"):
    strategy = ShardingStrategy[strategy_name]
    model = FSDP(Net(), None, strategy, auto_wrap_policy=blocks, device_id=device)
    fit(model, steps=range(2 if strategy == ShardingStrategy.NO_SHARD else 3))
