import contextlib

import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from toy import Block, Net, device, loss_at, report

model = FSDP(Net(), auto_wrap_policy=ModuleWrapPolicy({Block}), device_id=device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(0, 12, 4):
    with model.no_sync():
        loss_at(model, step).backward()
    with model.no_sync() if step else contextlib.nullcontext():
        loss_at(model, step + 1).backward()
    for micro in (2, 3):
        context = contextlib.nullcontext if micro == 3 else model.no_sync
        with context():
            loss = loss_at(model, step + micro)
            loss.backward()
    norm = model.clip_grad_norm_(max_norm=0.5)
    optimizer.step()
    optimizer.zero_grad()
    report(loss)
    report(norm.item())
