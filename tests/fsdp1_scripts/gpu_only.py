"""FSDP1 runs these settings only on a GPU. Migrated, it runs on CPU ranks too."""

import torch
from torch.distributed.fsdp import CPUOffload, FullStateDictConfig, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from toy import Net, device, fit, rank, report

offload = CPUOffload(offload_params=device.type == "cuda")
model = FSDP(Net(rank), cpu_offload=offload, sync_module_states=True, device_id=device)
fit(model)
on_rank0 = FullStateDictConfig(offload_to_cpu=True, rank0_only=True)
with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, on_rank0):
    weights = model.state_dict()
assert bool(weights) == (rank == 0)
assert all(type(t) is torch.Tensor for t in weights.values())
report(sum(tensor.sum() for tensor in weights.values()))
