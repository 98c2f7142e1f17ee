import functools

import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy
from toy import Net, device, loss_at, report


class Trainer:
    def __init__(self, net):
        self.model = FSDP(
            net,
            auto_wrap_policy=functools.partial(
                lambda_auto_wrap_policy, lambda_fn=lambda m: m in set(net.blocks)
            ),
            mixed_precision=MixedPrecision(torch.float16, cast_forward_inputs=True),
            device_id=device,
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.02)
        self.scaler = ShardedGradScaler(device.type, 2.0**20, 2.0**-12, 4.0, 2)

    def step(self, number):
        loss = loss_at(self.model, number)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        report(loss)
        report(self.scaler.get_scale())


trainer = Trainer(Net())
for number in range(4):
    trainer.step(number)
