"""Dropout is off after from_pretrained

Why: `from_pretrained` returns the model in eval mode, and `fully_shard` leaves the mode
alone. Dropout then does nothing, and neither does transformers' gradient checkpointing.

Fix: Call `model.train()` before the first step, and again after each evaluation.
"""

import torch
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

from fsdp2_cookbook.kit.hf_demo import random_llama
from fsdp2_cookbook.kit.toy_job import my_batches, report, sgd, start_job, train

ENTRY = {
    "torch": ">=2.11,<2.15",
    "packages": ["transformers>=5.27"],
    "see": ["evaluate_and_generate"],
    "wrong": "< 1e-6",
    "fixed": "> 0.01",
}
FIXED = False

device, mesh = start_job()
model = AutoModelForCausalLM.from_pretrained(
    random_llama("llama"), dtype=torch.float32, attention_dropout=0.1
)
for module in (*model.model.layers, model):
    fully_shard(module, mesh=mesh)
if FIXED:
    model.train()
train(model, sgd(model), my_batches(device))

# --- Measure
batch = my_batches(device)[0]
with torch.no_grad():
    first, second = model(batch).logits, model(batch).logits
change = (first - second).norm() / first.norm()
report("what dropout changes between two passes", change.item())
