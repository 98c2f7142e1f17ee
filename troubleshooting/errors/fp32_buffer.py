"""expected m1 and m2 to have the same dtype: buffers are not cast

Why: `MixedPrecisionPolicy` casts parameters and inputs, and never buffers. An fp32
buffer promotes the activations that it touches to fp32, and they then meet a bf16
weight.

Fix: Cast the result back with `.to(x.dtype)` where the buffer is used.

A tensor made inside `forward` without a `dtype` does the same. BatchNorm's running
statistics are buffers too, so it needs an fp32 group of its own.
"""

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from fsdp2_cookbook.kit.demo import demo_model
from fsdp2_cookbook.kit.toy_job import (
    my_batches,
    report,
    sgd,
    start_job,
    train,
    update_error,
)

ENTRY = {
    "torch": ">=2.11,<2.15",
    "message": (
        r"(must|to) have the same dtype|expected scalar type \w+ but found|mixed "
        r"dtype \(CPU\)"
    ),
    "see": ["high_precision_layers"],
    "fixed": "< 0.05",
}
FIXED = False


class ScaledNorm(nn.LayerNorm):
    def __init__(self) -> None:
        super().__init__(64)
        self.scale = nn.Buffer(torch.ones(64))

    def forward(self, x: Tensor) -> Tensor:
        scaled = super().forward(x) * self.scale
        return scaled.to(x.dtype) if FIXED else scaled


device, mesh = start_job()
model = demo_model(device)
model.norm = ScaledNorm().to(device)
policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh, mp_policy=policy)
train(model, sgd(model), my_batches(device))

# --- Measure
report("update error", update_error(model, demo_model(device)))
