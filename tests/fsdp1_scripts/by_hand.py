"""A partial of the class, applied block by block."""

from functools import partial

import torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision
from toy import Net, device, fit

half = MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
wrap = partial(FSDP, mixed_precision=half, device_id=device)
model = Net()
for index, block in enumerate(model.blocks):
    model.blocks[index] = wrap(block)
model = wrap(model)
fit(model)
