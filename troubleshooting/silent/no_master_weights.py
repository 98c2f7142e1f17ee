"""Small updates vanish: the model is in bf16, with no master weights

Why: FSDP2 keeps the shards in the dtype that the model had, and the optimizer updates
those. bf16 has 8 bits of precision, so an update below about 0.3% of a weight rounds to
nothing.

Fix: Keep the model in fp32 and pass `MixedPrecisionPolicy(param_dtype=torch.bfloat16)`,
which casts only the gathered copy.

`from_pretrained` returns the file's dtype, often bf16, unless you pass
`dtype=torch.float32`. Frozen weights can stay in bf16.
"""

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from fsdp2_cookbook.kit.demo import demo_model
from fsdp2_cookbook.kit.toy_job import (
    flat_weights,
    my_batches,
    report,
    start_job,
    train,
)

ENTRY = {
    "torch": ">=2.11,<2.15",
    "finding": "no-master-weights",
    "see": ["mixed_precision"],
    "wrong": "> 0.5",
    "fixed": "< 0.1",
}
FIXED = False

device, mesh = start_job()
model = demo_model(device) if FIXED else demo_model(device).bfloat16()
policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh, mp_policy=policy)
train(model, torch.optim.AdamW(model.parameters(), lr=1e-5), my_batches(device))

# --- Measure
start = flat_weights(demo_model(device).to(model.head.weight.dtype))
unmoved = flat_weights(model) == start
report("share of the weights that never moved", unmoved.float().mean().item())
