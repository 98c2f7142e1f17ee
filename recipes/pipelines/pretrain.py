"""
Pretrain a language model
=========================

Train a Llama-style model from scratch on your text, on a laptop or on many GPUs.

``--size`` turns it from thousands of parameters to billions, and it reads bytes unless
you name a ``--tokenizer``. Stop it at any moment, and the same ``--out`` resumes, on
any number of ranks. With no ``--data`` it learns from Python's language reference.
"""

import time
from argparse import Namespace
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.utils.checkpoint import checkpoint

from fsdp2_cookbook.kit.flags import parameter_count, settings_parser
from fsdp2_cookbook.kit.hf.tokenizer import open_tokenizer, tokenizer_codec
from fsdp2_cookbook.kit.launch import launch
from fsdp2_cookbook.kit.ranks import show
from fsdp2_cookbook.kit.run.checkpoints import Checkpoints
from fsdp2_cookbook.kit.run.export import export_model, gathered
from fsdp2_cookbook.kit.run.folder import Run
from fsdp2_cookbook.kit.run.metrics import Metrics
from fsdp2_cookbook.kit.run.schedule import is_due, learning_rate
from fsdp2_cookbook.kit.run.start import DTYPES, seed_step, start_pipeline
from fsdp2_cookbook.kit.text.batches import MicroBatch, rows_of_step, warn_of_padding
from fsdp2_cookbook.kit.text.documents import Reading
from fsdp2_cookbook.kit.text.evaluation import held_out_loss, sample_text
from fsdp2_cookbook.kit.text.llama import Llama, shape_of_size
from fsdp2_cookbook.kit.text.token_cache import load_data
from fsdp2_cookbook.kit.text.tokens import BYTE_CODEC

parser = settings_parser(
    "Pretrain a Llama-style model with FSDP2.",
    lr_default="from the model's width",
    dialogues=False,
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
parser.add_argument("--tokenizer", help="hub name or folder (default: bytes)")
args = parser.parse_args()
launch(ranks=2, every_gpu=True)

# %%
# Read the data first
# -------------------
# A broken file should stop the run before a large model is built. Rank 0 packs the
# documents, with an end token after each, into a file that all ranks map. ``run.fix``
# notes what a resume may not change. :doc:`/pipelines` has the formats and the flags.

device = start_pipeline(args)
run = Run("pretrain", args, device)
tokenizer = open_tokenizer(args.tokenizer) if args.tokenizer else None
codec = tokenizer_codec(tokenizer, args.tokenizer) if tokenizer else BYTE_CODEC
shape = shape_of_size(args.size, vocabulary=codec.size)
run.fix({"the model (--size)": asdict(shape)})
reading = Reading(args.seq_len, args.text_field, dialogues=False)
train, held_out = load_data(run, args.data or [], args.eval_data or [], codec, reading)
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
# rotary tables in fp32 on their way into a block. The order matters: recompute, then
# compile, then shard, so that no collective is recomputed or compiled.


def shard(model: Any, mesh: DeviceMesh, args: Namespace) -> None:
    dtype, blocks = DTYPES[args.precision], list(model.blocks)
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    options: dict[str, Any] = {"mesh": mesh, "mp_policy": policy}
    if args.cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy(mesh.device_type != "cpu")
    for block in blocks:
        if args.activation_checkpointing == "full":
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if args.compile:
            block.forward = torch.compile(block.forward)
        # Backward starts with the last block, so freeing it would gain nothing.
        reshard = args.accumulate == "sharded" and block is not blocks[-1]
        fully_shard(block, reshard_after_forward=reshard, **options)
    fully_shard(model, reshard_after_forward=False, **options)


@torch.no_grad()
def initialise(model: Any, device: torch.device, args: Namespace) -> None:
    model.to_empty(device="cpu" if args.cpu_offload else device)
    generator = torch.Generator(device).manual_seed(args.seed)
    for name, weight in model.named_parameters():
        whole = model.initial_weight(name, generator)
        mesh, placements = weight.device_mesh, weight.placements
        weight.copy_(distribute_tensor(whole, mesh, placements, src_data_rank=None))


with torch.device("meta"):
    model: Any = Llama(shape)
sizes = args.replicas, dist.get_world_size() // args.replicas
mesh = init_device_mesh(device.type, sizes, mesh_dim_names=("replicate", "shard"))
shard(model, mesh if args.replicas > 1 else mesh["shard"], args)
initialise(model, device, args)

args.lr = args.lr or 0.4 / shape.width
matrices = [weight for weight in model.parameters() if weight.ndim > 1]
norms = [weight for weight in model.parameters() if weight.ndim == 1]
optimizer = torch.optim.AdamW(
    [{"params": matrices, "weight_decay": 0.1}, {"params": norms, "weight_decay": 0.0}],
    betas=(0.9, 0.95),
    fused=True,
)
scaler = torch.amp.GradScaler(device.type, enabled=args.precision == "fp16")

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
    return model(batch.inputs, batch.targets)  # it takes large logits in chunks


def train_step(batches: list[MicroBatch], tokens: int) -> tuple[float, float]:
    loss = torch.zeros((), device=device)
    for batch in batches:
        last = batch is batches[-1]
        model.set_requires_all_reduce(last)  # replicas add up once a step
        if args.accumulate == "deferred":
            model.set_requires_gradient_sync(last)
            model.set_reshard_after_backward(last)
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
# A step's rows, learning rate and random numbers follow from its number, which is why a
# resume is exact. Every rank runs the same number of micro-batches, as each one takes
# part in collectives: a rank that is short of rows gets masked ones.


def evaluate() -> float:
    return held_out_loss(model, summed_loss, held_out, args.micro_batch, device)


with Checkpoints(run, model, optimizer, scaler) as checkpoints:
    done = checkpoints.resume()
    metrics = Metrics(run, model, done, evaluate)
    for step in range(done + 1, args.steps + 1):
        started = time.perf_counter()
        seed_step(args.seed, step, device)
        lr = learning_rate(step, args.steps, args.lr)
        for group in optimizer.param_groups:
            group["lr"] = lr
        rows = rows_of_step(step, len(train), args.global_batch, args.seed)
        batches = train.micro_batches(rows, args.micro_batch, device)
        loss, norm = train_step(batches, train.count_targets(rows))  # waits for the GPU
        speed = train.count_inputs(rows) / (time.perf_counter() - started)

        eval_loss = evaluate() if is_due(step, args.eval_every, args.steps) else None
        metrics.record(step, loss, norm, lr, speed, eval_loss)
        checkpoints.after_step(step)  # saves when due; after SIGTERM, saves and exits
metrics.plot()

# %%
# Guessing bytes at random would cost ln 257, or 5.5 nats.
#
# Export and sample
# -----------------
# The export streams through rank 0, a few megabytes at a time. The sample carries on
# the held-out text in brackets. A model this small learns spelling before sense.

export_model(model, args.out / "model", asdict(shape), tokenizer)
show(f"weights, metrics and checkpoints are in {args.out}\n")
show(sample_text(model, codec, held_out, count=160, device=device))

dist.destroy_process_group()

# %%
# The proof
# ---------
# The tests run this file at 1, 2, 3 and 8 ranks with different micro-batches, and hold
# its losses and gradient norms to a loop in one unsharded process. They also kill it at
# random moments, and the resumed run must end at the same weights, bit for bit.
#
# On GPUs and at scale
# --------------------
# The same command uses every GPU, in bf16. Raise ``--size``, ``--seq-len`` and
# ``--global-batch`` together, give it far more ``--data``, and set ``--micro-batch`` to
# the most that fits. Each GPU needs 16 bytes a parameter divided by the rank count,
# plus the gathered blocks and the activations. :ref:`memory-and-speed` says which flag
# to try when that is too much, and :doc:`/clusters` has scripts for several nodes.
