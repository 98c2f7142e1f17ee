"""Exports a tensor under each kind of placement, on 4 ranks, and reads it back."""

from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from fsdp2_cookbook.kit.errors import UserError
from fsdp2_cookbook.kit.ranks import show, start_ranks
from fsdp2_cookbook.kit.run.export import export_state

start_ranks()
torch.manual_seed(0)
line = init_device_mesh("cpu", (4,))
grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
whole, layer = torch.randn(5, 7), torch.nn.Linear(7, 8, bias=False)
expected = {"both": layer.weight.detach().clone(), "scalar": whole[0, 0]}
fully_shard(
    parallelize_module(layer, grid["tensor"], ColwiseParallel()), mesh=grid["data"]
)
state = {"both": layer.weight, "scalar": distribute_tensor(whole[0, 0], line)}
for mesh, *placements in [
    (line, Shard(0)),
    (line, Shard(1)),
    (line, Replicate()),
    (grid, Replicate(), Shard(0)),
    (grid, Shard(0), Replicate()),
    (grid, Shard(0), Shard(0)),
    (grid, Shard(1), Shard(0)),
    (grid["data"], Shard(0)),
    (grid["tensor"], Shard(1)),
]:
    name = f"{len(state)} {placements}"
    state[name], expected[name] = distribute_tensor(whole, mesh, placements), whole
state["sum"] = DTensor.from_local(whole / 4, line, [Partial()])
expected["sum"] = whole

export_state(state, Path("model"), lambda folder: None)
torch.testing.assert_close(load_file("model/model.safetensors"), expected)
try:
    export_state({"phases": whole.cfloat()}, Path("model"), lambda folder: None)
except UserError as error:
    show(error)
dist.destroy_process_group()
