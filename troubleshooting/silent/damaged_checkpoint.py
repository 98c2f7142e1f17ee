"""A damaged checkpoint loads without an error

Why: DCP stores no checksums. A bit that a disk or a copy has flipped inside a tensor is
read as a weight.

Fix: Record a checksum of each file when you save, and compare before you load. Keep an
older checkpoint to fall back on.

The [pipelines](/resuming.md) do both.
"""

import zlib
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard

from fsdp2_cookbook.kit.demo import demo_model
from fsdp2_cookbook.kit.ranks import from_every_rank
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
    "see": ["save_and_resume"],
    "wrong": "> 0",
    "fixed": "< 1",
}
FIXED = False

device, mesh = start_job()
model = demo_model(device)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
train(model, sgd(model), my_batches(device))
for folder in ("checkpoint", "spare"):
    dcp.save(model.state_dict(), checkpoint_id=folder)
file = Path(f"checkpoint/__{dist.get_rank()}_0.distcp")
if FIXED:
    checksum = zlib.crc32(file.read_bytes())

content = bytearray(file.read_bytes())
shard = model.head.weight.to_local().numpy(force=True).tobytes()
content[content.index(shard) + 3] ^= 64  # one bit of one weight
file.write_bytes(content)

if FIXED:
    sound = all(from_every_rank(zlib.crc32(file.read_bytes()) == checksum))
    dcp.load(model.state_dict(), checkpoint_id="checkpoint" if sound else "spare")
else:
    dcp.load(model.state_dict(), checkpoint_id="checkpoint")

# --- Measure
loaded = flat_weights(model)
dcp.load(model.state_dict(), checkpoint_id="spare")
report("weights that are wrong", int((loaded != flat_weights(model)).sum()))
