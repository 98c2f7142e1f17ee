"""HSDP saves no memory: the mesh's shard dimension has size 1

Why: On a 2-D mesh, weights are replicated over the first dimension and sharded over the
second. With the sizes swapped, or one rank a node, there is nothing to shard over.

Fix: Put the replicas first and the ranks to shard over second, and check the size of
`weight.to_local()`.

FSDP1's `HYBRID_SHARD` on such a mesh falls back to `NO_SHARD` with a warning. FSDP2
gives none.
"""

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fsdp2_cookbook.kit.demo import demo_model
from fsdp2_cookbook.kit.toy_job import (
    flat_weights,
    my_batches,
    report,
    sgd,
    start_job,
    train,
)

ENTRY = {
    "torch": ">=2.11,<2.15",
    "see": ["hybrid_sharding"],
    "wrong": "> 0.99",
    "fixed": "< 0.51",
}
FIXED = False

device, _ = start_job()
shape = (1, 2) if FIXED else (2, 1)
mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))
model = demo_model(device)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
train(model, sgd(model), my_batches(device))

# --- Measure
held = sum(weight.to_local().numel() for weight in model.parameters())
report("share of the weights on one rank", held / len(flat_weights(model)))
