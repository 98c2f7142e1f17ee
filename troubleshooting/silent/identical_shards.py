"""Every shard starts with the same random weights

Why: On CPU ranks, a random initialiser fills each rank's shard from that rank's own
generator. With one seed everywhere, all ranks draw the same numbers, so each matrix is
one block of rows repeated.

Fix: Draw each whole tensor from the common seed and keep this rank's slice, with
`distribute_tensor(..., src_data_rank=None)`.

On CUDA, DTensor offsets each rank's generator, so this bites when you initialise on the
CPU, as with CPU offload. Filling `weight.to_local()` repeats the shards on any device.
A seed for each rank also avoids it, but then [HSDP replicas differ](replicas_differ).
"""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from fsdp2_cookbook.kit.checks import whole
from fsdp2_cookbook.kit.demo import TinyLM
from fsdp2_cookbook.kit.toy_job import my_batches, report, sgd, start_job, train

ENTRY = {
    "torch": ">=2.11,<2.15",
    "finding": "identical-shards",
    "see": ["meta_init"],
    "warning": "DTensor random operators may not have complete support",
    "wrong": "> 0.9",
    "fixed": "< 0.1",
}
FIXED = False

device, mesh = start_job()
with torch.device("meta"):
    model = TinyLM()
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
model.to_empty(device=device)
torch.manual_seed(0)
for layer in model.modules():
    if isinstance(layer, nn.LayerNorm):
        layer.reset_parameters()
        continue
    for weight in layer.parameters(recurse=False):
        if FIXED:
            full = torch.empty(weight.shape, device=device).normal_(std=0.1)
            mine = distribute_tensor(full, mesh, [Shard(0)], src_data_rank=None)
            weight.detach().copy_(mine)
        else:
            nn.init.normal_(weight, std=0.1)
train(model, sgd(model), my_batches(device))

# --- Measure
shards = whole(model.head.weight).view(2, -1)
report("correlation of the head's two shards", abs(shards.corrcoef()[0, 1].item()))
