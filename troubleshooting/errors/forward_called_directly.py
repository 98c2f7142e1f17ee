"""got mixed torch.Tensor and DTensor: forward() was called directly

Why: FSDP2 gathers the weights in a hook that runs when a module is *called*.
`model.forward(x)` skips hooks, so a plain input meets a weight that is still a shard.

Fix: Call `model(x)`. For another method, such as `generate`, call
`register_fsdp_forward_method(model, "generate")` once.

The operator in the message is whichever first meets a weight: `aten.embedding`,
`aten.mm`, `aten.addmm` or `aten.convolution`.
"""

import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard

from fsdp2_cookbook.kit.demo import demo_model
from fsdp2_cookbook.kit.toy_job import my_batches, report, sgd, start_job, update_error

ENTRY = {
    "torch": ">=2.11,<2.15",
    "message": "got mixed torch.Tensor and DTensor",
    "clue": r"\.(forward|generate)\(",
    "see": ["evaluate_and_generate"],
    "fixed": "< 1e-4",
}
FIXED = False

device, mesh = start_job()
model = demo_model(device)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
optimizer = sgd(model)
for batch in my_batches(device):
    logits = model(batch[:, :-1]) if FIXED else model.forward(batch[:, :-1])
    F.cross_entropy(logits.mT, batch[:, 1:]).backward()
    optimizer.step()
    optimizer.zero_grad()

# --- Measure
report("update error", update_error(model, demo_model(device)))
