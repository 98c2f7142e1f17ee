"""
Pretrain a language model
=========================

Train a Llama-style model from scratch on your text, on a laptop or on many GPUs.

The model reads bytes, so it needs no tokenizer, and ``--size`` turns it from thousands
of parameters to billions. The rank count and the micro-batch size do not change the
result. With no ``--data`` it learns from Python's language reference.
"""

import time
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import distribute_tensor

from fsdp2_cookbook.kit.batches import (
    MicroBatch,
    rows_of_step,
    split_rows,
    warn_of_padding,
)
from fsdp2_cookbook.kit.checkpoints import save_checkpoint
from fsdp2_cookbook.kit.evaluation import held_out_loss, sample_text
from fsdp2_cookbook.kit.export import export_model, gathered
from fsdp2_cookbook.kit.launch import launch
from fsdp2_cookbook.kit.llama import Llama, shape_of_size
from fsdp2_cookbook.kit.metrics import Metrics
from fsdp2_cookbook.kit.pipeline_setup import DTYPES, start_pipeline
from fsdp2_cookbook.kit.ranks import show
from fsdp2_cookbook.kit.run_folder import claim_folder, describe_run
from fsdp2_cookbook.kit.schedule import is_due, learning_rate
from fsdp2_cookbook.kit.settings import parameter_count, settings_parser
from fsdp2_cookbook.kit.tokens import BYTE_CODEC, load_tokens

parser = settings_parser(
    "Pretrain a Llama-style model on bytes with FSDP2.",
    steps=300,
    global_batch=16,
    micro_batch=8,
    seq_len=128,
    eval_every=50,
)
parser.add_argument(
    "--size",
    type=parameter_count,
    default="700k",
    help="parameters, such as 125M or 7B (default: %(default)s)",
)
args = parser.parse_args()
launch(ranks=2, every_gpu=True)

# %%
# Read the data first
# -------------------
# A broken file should stop the run before a large model is built. One rank on each node
# packs the documents, with an end token after each, into a file that the node's ranks
# map. The last tokens are held out. :doc:`/pipelines` has the formats and the flags.

device = start_pipeline(args)
args.out = claim_folder(args.out, "pretrain")
train, held_out = split_rows(load_tokens(args.data, BYTE_CODEC, args.out), args.seq_len)
show(f"{len(train.tokens):,} tokens to train on, {len(held_out.tokens):,} held out")
warn_of_padding(args.global_batch)

# %%
# Build, shard, then initialise
# -----------------------------
# On the meta device the model has shapes and no memory, and after sharding,
# ``to_empty`` allocates only this rank's rows. To fill them, every rank draws the same
# whole tensor on its device, one at a time, and keeps its slice. So the first weights
# depend on the seed and not on the rank count.
#
# The shards stay in fp32 as master weights. ``cast_forward_inputs=False`` keeps the
# rotary tables in fp32 on their way into a block.


def shard(model: Llama, mesh: DeviceMesh, dtype: torch.dtype) -> None:
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    for block in model.blocks:
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy)


@torch.no_grad()
def initialise(model: Any, device: torch.device, seed: int) -> None:
    model.to_empty(device=device)
    generator = torch.Generator(device).manual_seed(seed)
    for name, weight in model.named_parameters():
        whole = model.initial_weight(name, generator)
        mesh, placements = weight.device_mesh, weight.placements
        weight.copy_(distribute_tensor(whole, mesh, placements, src_data_rank=None))


shape = shape_of_size(args.size, vocabulary=BYTE_CODEC.end + 1)
with torch.device("meta"):
    model = Llama(shape)
mesh = init_device_mesh(device.type, (dist.get_world_size(),))
shard(model, mesh, DTYPES[args.precision])
initialise(model, device, args.seed)

args.lr = args.lr or 0.4 / shape.width
matrices = [weight for weight in model.parameters() if weight.ndim > 1]
norms = [weight for weight in model.parameters() if weight.ndim == 1]
optimizer = torch.optim.AdamW(
    [{"params": matrices, "weight_decay": 0.1}, {"params": norms, "weight_decay": 0.0}],
    betas=(0.9, 0.95),
    fused=True,
)
scaler = torch.amp.GradScaler(device.type, enabled=args.precision == "fp16")

describe_run(args, device)
show(f"{shape.parameters:,} parameters: {shape.depth} blocks of width {shape.width}")
show(f"{mesh.size()} {device.type} rank(s), computing in {args.precision}")

# %% [key]
# One step
# --------
# The loss is the mean over all tokens of the global batch. A mean of each micro-batch's
# mean would be wrong as soon as they hold different numbers of tokens. So sum each, and
# divide by the global count. FSDP2 then *averages* gradients over the ranks, which the
# factor of the world size undoes. The scaler does nothing except in fp16.


def summed_loss(model: Llama, batch: MicroBatch) -> torch.Tensor:
    logits = model(batch.inputs).flatten(0, 1).float()
    return F.cross_entropy(logits, batch.targets.flatten(), reduction="sum")


def train_step(batches: list[MicroBatch], tokens: int) -> tuple[float, float]:
    loss = torch.zeros((), device=device)
    for batch in batches:
        share = summed_loss(model, batch) / tokens
        scaler.scale(share * dist.get_world_size()).backward()
        loss += share.detach()
    scaler.unscale_(optimizer)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    dist.all_reduce(loss)
    return loss.item(), gathered(norm).item()


# %%
# Train
# -----
# A step's rows follow from the seed and the step's number. Every rank runs the same
# number of micro-batches, as each one takes part in collectives: a rank that is short
# of rows gets masked ones. On a terminal, a progress bar runs under these lines.


def evaluate() -> float:
    return held_out_loss(model, summed_loss, held_out, args.micro_batch, device)


metrics = Metrics(args, device, eval_loss=evaluate())
for step in range(1, args.steps + 1):
    started = time.perf_counter()
    lr = learning_rate(step, args.steps, args.lr)
    for group in optimizer.param_groups:
        group["lr"] = lr
    rows = rows_of_step(step, len(train), args.global_batch, args.seed)
    tokens = train.count_targets(rows)
    loss, norm = train_step(train.micro_batches(rows, args.micro_batch, device), tokens)
    speed = tokens / (time.perf_counter() - started)  # .item() has waited for the GPU

    eval_loss = evaluate() if is_due(step, args.eval_every, args.steps) else None
    metrics.record(step, loss, norm, lr, speed, eval_loss)
    if is_due(step, args.save_every, args.steps):
        save_checkpoint(args.out, step, model, optimizer, scaler)
metrics.plot()

# %%
# Guessing bytes at random would cost ln 257, or 5.5 nats.
#
# Export and sample
# -----------------
# The export gathers one tensor at a time, and rank 0 writes it. The sample carries on
# the held-out text in brackets. A model this small learns spelling before sense.

export_model(model, args.out / "model", asdict(shape))
show(f"weights, metrics and checkpoints are in {args.out}\n")
show(sample_text(model, BYTE_CODEC, held_out, count=160, device=device))

dist.destroy_process_group()

# %%
# The proof
# ---------
# The tests run this file at 1, 2, 3 and 8 ranks with different micro-batches, and hold
# its losses and gradient norms to a loop in one unsharded process.
#
# On GPUs and at scale
# --------------------
# The same command uses every GPU, in bf16. Raise ``--size``, ``--seq-len`` and
# ``--global-batch`` together, give it far more ``--data``, and set ``--micro-batch`` to
# the most that fits. Each GPU needs 16 bytes a parameter divided by the rank count,
# plus the gathered blocks and the activations, none of which are recomputed here. To
# start from trained weights, use :doc:`finetune`.
