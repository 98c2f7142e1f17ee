"""It resumes from a file that it finds, which may be one that FSDP1 wrote."""

import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullOptimStateDictConfig, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from toy import Block, Net, device, fit, rank


def build(seed):
    model = FSDP(
        Net(seed), None, None, None, ModuleWrapPolicy({Block}), device_id=device
    )
    return model, torch.optim.AdamW(model.parameters(), lr=0.02)


def resume(path):
    model, optimizer = build(seed=1)
    saved = torch.load(path)
    with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT):
        model.load_state_dict(saved["model"])
        # Each rank takes its part.
        state = FSDP.optim_state_dict_to_load(model, optimizer, saved["optimizer"])
        optimizer.load_state_dict(state)
    fit(model, optimizer, range(4, 8))


model, optimizer = build(seed=0)
fit(model, optimizer)
config = FullOptimStateDictConfig(rank0_only=True)
with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, None, config):
    checkpoint = {
        "model": model.state_dict(),
        "optimizer": FSDP.optim_state_dict(model, optimizer),
    }
if rank == 0:
    torch.save(checkpoint, "newest.pt")
    if not os.path.exists("oldest.pt"):
        torch.save(checkpoint, "oldest.pt")
dist.barrier()
resume("newest.pt")
resume("oldest.pt")

whole = FSDP.full_optim_state_dict(model, optimizer)
other, its_optimizer = build(seed=0)
its_optimizer.load_state_dict(FSDP.scatter_full_optim_state_dict(whole, other))
fit(other, its_optimizer)
