"""A state_dict() with no type set was whole."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from toy import Net, device, fit, rank, report


def save(model, path):
    weights = model.state_dict()
    if rank == 0:
        torch.save(weights, path)
    dist.barrier()


first = FSDP(Net(), device_id=device)
fit(first)
save(first, "weights.pt")
report(sum(tensor.sum() for tensor in torch.load("weights.pt").values()))

second = Net(seed=1)
second.load_state_dict(torch.load("weights.pt"))
second = FSDP(second, device_id=device)
fit(second)
report(len(second.load_state_dict({}, strict=False).unexpected_keys))
second.load_state_dict(torch.load("weights.pt"))
fit(second)
