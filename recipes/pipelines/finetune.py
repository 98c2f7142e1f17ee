"""
Fine-tune a Hugging Face model
==============================

Train a pretrained causal language model on your text or chats, in full or with LoRA.

``--model`` is any hub name or folder that ``AutoModelForCausalLM`` takes. Each rank
reads only its own rows, unless the checkpoint is a ``.bin`` or needs converting. The
result is a folder like the source, for plain ``from_pretrained``. Stop it at any
moment, and the same ``--out`` resumes, on any number of ranks.
"""

import time
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from fsdp2_cookbook.kit.hf.flags import finetune_parser
from fsdp2_cookbook.kit.launch import launch
from fsdp2_cookbook.kit.ranks import show
from fsdp2_cookbook.kit.run import schedule, start
from fsdp2_cookbook.kit.run.checkpoints import Checkpoints
from fsdp2_cookbook.kit.run.folder import Run
from fsdp2_cookbook.kit.run.metrics import Metrics
from fsdp2_cookbook.kit.run.mfu import utilisation
from fsdp2_cookbook.kit.run.replicas import mesh_of
from fsdp2_cookbook.kit.run.shards import gathered
from fsdp2_cookbook.kit.text.batches import MicroBatch, warn_of_padding
from fsdp2_cookbook.kit.text.documents import Reading
from fsdp2_cookbook.kit.text.evaluation import sample_text, validation_loss
from fsdp2_cookbook.kit.text.flops import flops_per_token
from fsdp2_cookbook.kit.text.token_cache import load_data

parser = finetune_parser(
    "Fine-tune a Hugging Face causal language model with FSDP2. "
    "--lr defaults to 5e-5, or to 2e-4 with LoRA.",
    eval_every=25,
)
args = parser.settings()
launch(
    ranks=2,
    every_gpu=True,
    packages=["transformers>=5.27"],
    recorded_args=[
        "--model=distilbert/distilgpt2",
        "--steps=8",
        "--global-batch=4",
        "--seq-len=64",
        "--eval-every=4",
    ],
    downloads=["distilbert/distilgpt2"],
)

from fsdp2_cookbook.kit.hf.export import export_pretrained
from fsdp2_cookbook.kit.hf.loading import blocks_of, load_pretrained
from fsdp2_cookbook.kit.hf.lora import add_lora, export_adapter, initialise_lora
from fsdp2_cookbook.kit.hf.loss import add_summed_loss
from fsdp2_cookbook.kit.hf.packing import choose_batching
from fsdp2_cookbook.kit.hf.source import (
    auxiliary_weight,
    build_on_meta,
    codec_of,
    open_source,
    source_identity,
)

# %%
# Read the data before the weights
# --------------------------------
# One rank on each node downloads the model, and rank 0 tokenises the data, while the
# others wait with no timeout. A broken file stops the run here, before any weight is
# loaded. :doc:`/pipelines` has the formats and the flags.

device = start.start_pipeline(args.cpu, args.deterministic)
mesh = mesh_of(args.replicas, device)
args.precision = start.choose_precision(args.precision, device)
fixed = {"--global-batch": args.global_batch, "--seq-len": args.seq_len}
fixed |= {"--seed": args.seed, "the pipeline": "finetune"}
run = Run(args.out, fixed, vars(args), device)
source = open_source(args.model, args.trust_remote_code)
model = build_on_meta(source)
codec = codec_of(source, model, args.seq_len)
run.require_unchanged(
    {"--model": source_identity(source), "--lora-rank": args.lora_rank}
)
reading = Reading(args.seq_len, args.text_field)
train, validation = load_data(run, args.data, args.eval_data, codec, reading)
args.steps = schedule.steps_of(args.epochs, len(train), args.global_batch) or args.steps
warn_of_padding(args.global_batch)

# %%
# Shard, then load
# ----------------
# The model is still on the meta device, in fp32 whatever the checkpoint's dtype, since
# the shards are the master weights. The embedding and the head stay together in the
# root's group, as tied weights must. Each rank then reads its rows, as in
# :doc:`/recipes/checkpoints/cpu_efficient_loading`. A tensor that the checkpoint does
# not fill is an error.


def shard(
    model: Any,
    mesh: DeviceMesh,
    dtype: torch.dtype,
    deferred: bool = False,
    recompute: bool = False,
    compiled: bool = False,
    offload: bool = False,
) -> None:
    blocks = blocks_of(model)
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    options: dict[str, Any] = {"mesh": mesh, "mp_policy": policy}
    if offload:
        options["offload_policy"] = CPUOffloadPolicy(mesh.device_type != "cpu")
    for block in blocks:
        if recompute:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if compiled:
            block.forward = torch.compile(block.forward)
        # Backward starts with the last block, so freeing it would gain nothing.
        reshard = not deferred and block is not blocks[-1]
        fully_shard(block, reshard_after_forward=reshard, **options)
        if hasattr(block, "set_reduce_scatter_unused_params"):  # not in torch 2.11
            block.set_reduce_scatter_unused_params(True)  # an expert may get no token
    fully_shard(model, reshard_after_forward=False, **options)


if args.lora_rank:
    add_lora(model, blocks_of(model), args.lora_rank, source, args.precision == "bf16")
deferred = args.accumulate == "deferred"
memory = args.activation_checkpointing == "full", args.compile, args.cpu_offload
shard(model, mesh, start.DTYPES[args.precision], deferred, *memory)
load_pretrained(model, source, device, args.cpu_offload)
initialise_lora(model, args.seed)

args.lr = args.lr or (2e-4 if args.lora_rank else 5e-5)
optimizer = start.make_adamw(model, args.weight_decay)
scaler = torch.amp.GradScaler(device.type, enabled=args.precision == "fp16")

show(f"{model.num_parameters():,} parameters, {model.num_parameters(True):,} trained")
show(f"{mesh.size()} {device.type} rank(s), computing in {args.precision}")

# %%
# The loss
# --------
# It is a *sum*, so a micro-batch of masked rows gives 0, where transformers' own mean
# gives NaN. It is taken :doc:`in chunks </recipes/performance/chunked_loss>` if that
# equals the model's own loss on a first batch. Cohere, Granite and Gemma 2 rescale
# logits after the head, so for them it starts from the logits that the model returns.
#
# A mixture of experts adds its auxiliary loss if its config sets
# ``output_router_logits``. That loss is a statistic of each micro-batch, padding
# included. Apart from dropout's masks, it is the one thing here that changes with the
# rank count or the micro-batch size.

add_summed_loss(model, device)
train, validation = choose_batching(
    model, (train, validation), args.packing, args.compile, device
)


def summed_loss(model: Any, batch: MicroBatch) -> torch.Tensor:
    output = model(input_ids=batch.inputs, targets=batch.targets, **batch.boundaries)
    loss = output.loss
    if model.training and getattr(output, "aux_loss", None) is not None:
        loss = loss + auxiliary_weight(model) * output.aux_loss * batch.tokens
    return loss


# %% [key]
# One step
# --------
# The loss is the mean over all tokens of the global batch: each micro-batch's sum,
# divided by the global count. FSDP2 then *averages* gradients over the ranks, which the
# factor of the world size undoes. The scaler does nothing except in fp16.


def train_step(
    model: Any,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    batches: list[MicroBatch],
    tokens: int,
    clip: float = 1.0,
    deferred: bool = False,
) -> tuple[float, float]:
    loss = torch.zeros((), device=batches[0].inputs.device)
    for batch in batches:
        last = batch is batches[-1]
        model.set_requires_all_reduce(last)  # replicas add up once a step
        if deferred:
            model.set_requires_gradient_sync(last)
            model.set_reshard_after_backward(last)
        share = summed_loss(model, batch) / tokens
        scaler.scale(share * dist.get_world_size()).backward()
        loss += share.detach()
    scaler.unscale_(optimizer)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip or torch.inf)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    dist.all_reduce(loss)
    return loss.item(), gathered(norm).item()


# %%
# Train
# -----
# A step's samples, learning rate and dropout follow from its number, so a resume is
# exact. Each micro-batch takes part in collectives, so every rank runs as many.


def evaluate() -> float:
    return validation_loss(model, summed_loss, validation, args.micro_batch, device)


def run_steps(done: int, steps: int, seed: int) -> None:
    metrics = Metrics(run, done, steps)
    if not done:
        metrics.log(0, eval_loss=evaluate())
    for step in range(done + 1, steps + 1):
        started = time.perf_counter()
        start.seed_step(seed, step, device)
        lr = schedule.learning_rate(step, steps, args.lr, args.warmup, args.schedule)
        for group in optimizer.param_groups:
            group["lr"] = lr
        samples = schedule.samples_of_step(step, len(train), args.global_batch, seed)
        batches = train.micro_batches(samples, args.micro_batch, device)
        work = batches, train.count_targets(samples), args.clip, deferred
        loss, norm = train_step(model, optimizer, scaler, *work)  # waits for the GPU
        speed = train.count_inputs(samples) / (time.perf_counter() - started)
        values = {"loss": loss, "grad_norm": norm, "lr": lr, "tokens_per_s": speed}
        mfu = utilisation(speed * flops, device, args.precision)
        due = schedule.is_due(step, args.eval_every, steps)
        eval_loss = evaluate() if due else None
        metrics.log(step, **values, mfu=mfu, eval_loss=eval_loss)
        checkpoints.after_step(step, eval_loss)  # after SIGTERM, it saves and exits
    metrics.close()


flops = flops_per_token(model, train.size / len(train))
state = {"model": model, "optimizer": optimizer, "scaler": scaler}
keeping = args.save_every, args.keep, args.keep_best
with Checkpoints(run, state, *keeping, frozen_in_source=True) as checkpoints:
    if args.export_step:
        checkpoints.load(args.export_step)
    else:
        run_steps(checkpoints.resume(args.steps), args.steps, args.seed)

# %%
# Export and sample
# -----------------
# The export streams through rank 0, with the source's key names, dtypes and ties, and
# with its config and tokenizer. The sample carries on the validation text in brackets.

if args.lora_rank:  # the adapter alone; the model below has it merged in
    export_adapter(model, args.model, run.out / "adapter")
export_pretrained(model, source, run.out / "model", start.DTYPES.get(args.export_dtype))
show(f"from_pretrained({str(run.out / 'model')!r}) loads the result\n")
show(sample_text(model, codec, validation, count=24, device=device))

dist.destroy_process_group()

# %%
# The proof
# ---------
# The tests put tiny checkpoints of each architecture in :ref:`tested-architectures`
# through this file's ``shard`` and ``summed_loss``, on uneven and empty shards. Loss
# and gradients must equal the model's own in one process, and the export must reproduce
# the logits.
#
# On GPUs and at scale
# --------------------
# The same command uses every GPU, in bf16. :doc:`/plan` finds settings that fit yours,
# :doc:`/finetune_8b` goes through a whole job, and :doc:`/clusters` has scripts for
# several nodes. The default learning rate suits small models, so try about
# ``--lr 1e-5`` for billions.
#
# Exporting to a bf16 source's dtype rounds away the smallest updates. To train on from
# the export, pass ``--export-dtype fp32``.
