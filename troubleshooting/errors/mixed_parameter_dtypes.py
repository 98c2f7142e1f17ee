"""FSDP expects uniform original parameter dtype: a group has bf16 and fp32 parameters

Why: A group's gradients are reduced in one buffer, so its trainable parameters must
have one dtype. Here a bf16 model has norms that were put back in fp32.

Fix: Keep all trainable parameters in fp32, and let `MixedPrecisionPolicy` choose the
dtype of the computation.

Frozen parameters may have another dtype, so a bf16 base with fp32 LoRA adapters works
once the base has `requires_grad=False`.
"""

import torch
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
    "message": "FSDP expects uniform original parameter dtype",
    "see": ["high_precision_layers", "peft_lora"],
    "fixed": "< 0.05",
}
FIXED = False

device, mesh = start_job()
model = demo_model(device)
if not FIXED:
    model.bfloat16()
    model.norm.float()
policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh, mp_policy=policy)
train(model, sgd(model), my_batches(device))

# --- Measure
report("update error", update_error(model, demo_model(device)))
