"""A CPU rank's resident size stays high after its tensors are freed

Why: glibc keeps freed blocks of up to 32 MB for later use, and they still count as the
process's memory. A measurement by resident size then shows the past and not the
tensors.

Fix: When you measure, start the job with `MALLOC_MMAP_THRESHOLD_=65536`, or call
`mallopt` as here. Leave it off when you time a step, as it slows allocation down.
"""

import ctypes

import psutil
from torch.distributed.fsdp import fully_shard

from fsdp2_cookbook.kit.demo import demo_model
from fsdp2_cookbook.kit.toy_job import my_batches, report, sgd, start_job, train

ENTRY = {
    "torch": ">=2.11,<2.15",
    "packages": ["psutil"],
    "needs_glibc": True,
    "see": ["measure_memory"],
    "wrong": "> 40",
    "fixed": "< 10",
}
FIXED = False

if FIXED:
    M_MMAP_THRESHOLD = -3
    ctypes.CDLL("libc.so.6").mallopt(M_MMAP_THRESHOLD, 65536)

device, mesh = start_job()
model = demo_model(device, depth=4)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
optimizer = sgd(model)
train(model, optimizer, my_batches(device))
before = psutil.Process().memory_info().rss
train(model, optimizer, [batch.repeat(256, 1) for batch in my_batches(device)])

# --- Measure
after = psutil.Process().memory_info().rss
report("MB still held after steps with a large batch", (after - before) / 1e6)
