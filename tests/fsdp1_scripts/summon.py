import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from toy import Block, Net, device, fit, loss_at, report

model = FSDP(
    Net(),
    auto_wrap_policy=ModuleWrapPolicy({Block}),
    mixed_precision=MixedPrecision(torch.bfloat16, torch.float32),
    use_orig_params=True,
    device_id=device,
)
with FSDP.summon_full_params(model):
    total = 0
    for weight in model.parameters():
        total += weight.abs().sum().item()
report(total)
fit(model)
loss_at(model, 9).backward()
with torch.no_grad(), FSDP.summon_full_params(model, writeback=False, with_grads=True):
    report(model.blocks[1].up.weight[-1, -1])
    report(model.last.weight.grad.norm())
    report(model.state_dict()["first.bias"].numel())
fit(model)
