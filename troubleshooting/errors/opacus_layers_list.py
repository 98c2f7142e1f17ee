"""isinstance() arg 2 must be a type: Opacus was given a list of layers

Why: `FSDP2Wrapper` hands `opacus_high_precision_layers` straight to `isinstance`, which
takes no list.

Fix: Pass a tuple of classes.
"""

import torch
from opacus.utils.fsdp_utils import FSDP2Wrapper
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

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
    "packages": ["opacus>=1.6"],
    "message": r"in FSDP2Wrapper .* isinstance\(\) arg 2 must be a type",
    "see": ["opacus_private_training"],
    "fixed": "< 0.05",
}
FIXED = False


def build() -> nn.Module:
    torch.manual_seed(0)
    head = nn.Linear(32, 96, bias=False)
    return nn.Sequential(nn.Embedding(96, 32), nn.LayerNorm(32), head)


device, _ = start_job()
model = FSDP2Wrapper(
    build().to(device),
    mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32),
    opacus_high_precision_layers=(nn.LayerNorm,) if FIXED else [nn.LayerNorm],
)
train(model, sgd(model), my_batches(device))

# --- Measure
report("update error", update_error(model, build().to(device)))
