"""setStorage: sizes are out of bounds for storage of size 0: an output was changed in
place

Why: FSDP2 gathers weights for the backward in a hook on the module's output. If that
output is a view, as a `Linear` with a bias returns, changing it in place drops the
hook. The backward then meets a weight whose memory is freed.

Fix: Write `x = x + y` for `x += y` on a sharded module's output, and turn off
`inplace=True` in the activation after it.

Newer versions of torch warn of every view that a sharded module returns, whether or not
you change it.
"""

import copy

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from fsdp2_cookbook.kit.demo import DEMO_VOCABULARY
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
    "message": "setStorage: .{0,200}? storage of size 0",
    "warning": "returned a view tensor",
    "see": ["what_to_shard"],
    "fixed": "< 1e-4",
}
FIXED = False

device, mesh = start_job()
torch.manual_seed(0)
model = nn.Sequential(
    nn.Embedding(DEMO_VOCABULARY, 64),
    nn.Linear(64, 64),
    nn.ReLU() if FIXED else nn.ReLU(inplace=True),
    nn.Linear(64, DEMO_VOCABULARY, bias=False),
).to(device)
start = copy.deepcopy(model)
for module in (model[1], model):
    fully_shard(module, mesh=mesh)
train(model, sgd(model), my_batches(device))

# --- Measure
report("update error", update_error(model, start))
