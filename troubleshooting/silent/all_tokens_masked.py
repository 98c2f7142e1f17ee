"""The loss is NaN now and then: one rank's batch is all masked

Why: The mean over no tokens is 0 ÷ 0. With more ranks each has fewer rows, so a batch
that is all prompt or padding becomes likely, and its NaN spoils the loss that you log
or test.

Fix: Sum the loss, and divide by the number of tokens on all ranks.

The loss that a transformers model returns for `labels` is such a mean, unless you pass
`num_items_in_batch`.
"""

import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard

from fsdp2_cookbook.kit.demo import demo_model
from fsdp2_cookbook.kit.ranks import from_every_rank
from fsdp2_cookbook.kit.toy_job import my_batches, report, sgd, start_job

ENTRY = {
    "torch": ">=2.11,<2.15",
    "see": ["token_weighted_loss"],
    "wrong": "> 100",
    "fixed": "< 5",
}
FIXED = False

device, mesh = start_job()
model = demo_model(device)
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh)
optimizer = sgd(model)
for batch in my_batches(device):
    logits, labels = model(batch[:, :-1]).mT, batch[:, 1:].clone()
    if dist.get_rank() == 1:
        labels[:] = -100
    if FIXED:
        tokens = (labels != -100).sum()
        dist.all_reduce(tokens)
        loss = F.cross_entropy(logits, labels, reduction="sum")
        loss = loss * dist.get_world_size() / tokens.clamp(min=1)
    else:
        loss = F.cross_entropy(logits, labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

# --- Measure
report("mean loss over the ranks", sum(from_every_rank(loss.item())) / 2)
