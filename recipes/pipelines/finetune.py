"""
Fine-tune a Hugging Face model
==============================

Train a pretrained causal language model on your text, and load the result anywhere.

``--model`` is any hub name or folder that ``AutoModelForCausalLM`` takes. Each rank
reads only its own rows, unless the checkpoint is a ``.bin`` or needs converting. The
result is a folder like the source, for plain ``from_pretrained``.
"""

import time
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from fsdp2_cookbook.kit.batches import (
    MicroBatch,
    rows_of_step,
    split_rows,
    warn_of_padding,
)
from fsdp2_cookbook.kit.checkpoints import save_checkpoint
from fsdp2_cookbook.kit.evaluation import held_out_loss, sample_text
from fsdp2_cookbook.kit.export import gathered
from fsdp2_cookbook.kit.launch import launch
from fsdp2_cookbook.kit.metrics import Metrics
from fsdp2_cookbook.kit.pipeline_setup import DTYPES, start_pipeline
from fsdp2_cookbook.kit.ranks import show
from fsdp2_cookbook.kit.run_folder import claim_folder, describe_run
from fsdp2_cookbook.kit.schedule import is_due, learning_rate
from fsdp2_cookbook.kit.settings import settings_parser
from fsdp2_cookbook.kit.tokens import load_tokens

parser = settings_parser(
    "Fine-tune a Hugging Face causal language model with FSDP2.",
    steps=100,
    global_batch=8,
    micro_batch=4,
    seq_len=128,
    lr=5e-5,
    eval_every=25,
)
parser.add_argument(
    "--model",
    default="HuggingFaceTB/SmolLM2-135M",
    help="hub name or folder (default: %(default)s)",
)
parser.add_argument(
    "--export-dtype", choices=DTYPES, help="of the export (default: the source's)"
)
parser.add_argument(
    "--trust-remote-code",
    action="store_true",
    help="run code that comes with the model",
)
args = parser.parse_args()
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

from fsdp2_cookbook.kit.hf_export import export_pretrained
from fsdp2_cookbook.kit.hf_loading import blocks_of, load_pretrained
from fsdp2_cookbook.kit.hf_source import (
    auxiliary_weight,
    build_on_meta,
    codec_of,
    open_source,
)

# %%
# Read the data before the weights
# --------------------------------
# One rank on each node downloads the model and tokenises the text, while the others
# wait with no timeout. A broken file stops the run here, before any weight is loaded.
# :doc:`/pipelines` has the formats and the flags.

device = start_pipeline(args)
args.out = claim_folder(args.out, "finetune")
source = open_source(args.model, args.trust_remote_code)
model = build_on_meta(source)
codec = codec_of(source, model, args.seq_len)

train, held_out = split_rows(load_tokens(args.data, codec, args.out), args.seq_len)
show(f"{len(train.tokens):,} tokens to train on, {len(held_out.tokens):,} held out")
warn_of_padding(args.global_batch)

# %%
# Shard, then load
# ----------------
# The model is still on the meta device, in fp32 whatever the checkpoint's dtype, since
# the shards are the master weights. The embedding and the head stay together in the
# root's group, as tied weights must. Each rank then reads its rows, as in
# :doc:`/recipes/checkpoints/cpu_efficient_loading`. A tensor that the checkpoint does
# not fill is an error.


def shard(model: Any, mesh: DeviceMesh, dtype: torch.dtype) -> None:
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    for block in blocks_of(model):
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy)
    for block in blocks_of(model):  # a rank's tokens may leave an expert unused
        if hasattr(block, "set_reduce_scatter_unused_params"):  # not in torch 2.11
            block.set_reduce_scatter_unused_params(True)


mesh = init_device_mesh(device.type, (dist.get_world_size(),))
shard(model, mesh, DTYPES[args.precision])
load_pretrained(model, source, device)

optimizer = torch.optim.AdamW(
    model.parameters(), betas=(0.9, 0.95), weight_decay=0.0, fused=True
)
scaler = torch.amp.GradScaler(device.type, enabled=args.precision == "fp16")

describe_run(args, device)
show(f"{model.num_parameters():,} parameters, {len(blocks_of(model))} blocks")
show(f"{mesh.size()} {device.type} rank(s), computing in {args.precision}")

# %%
# The loss
# --------
# It starts from the logits that the model returns, since Cohere, Granite and Gemma 2
# rescale them after the head. It is a *sum*, so a micro-batch of masked rows gives 0,
# where transformers' own mean gives NaN.
#
# A mixture of experts adds its auxiliary loss if its config sets
# ``output_router_logits``. That loss is a statistic of each micro-batch, padding
# included. Apart from dropout's masks, it is the one thing here that changes with the
# rank count or the micro-batch size.


def summed_loss(model: Any, batch: MicroBatch) -> torch.Tensor:
    output = model(input_ids=batch.inputs)
    logits = output.logits.flatten(0, 1).float()
    loss = F.cross_entropy(logits, batch.targets.flatten(), reduction="sum")
    if model.training and getattr(output, "aux_loss", None) is not None:
        loss = loss + auxiliary_weight(model) * output.aux_loss * batch.tokens
    return loss


# %% [key]
# One step
# --------
# The loss is the mean over all tokens of the global batch: each micro-batch's sum,
# divided by the global count. FSDP2 then *averages* gradients over the ranks, which the
# factor of the world size undoes. The scaler does nothing except in fp16.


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
# of rows gets masked ones.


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
# The training loss is noisy because each batch is small and dropout is on. The held-out
# loss is exact: every token counts once.
#
# Export and sample
# -----------------
# The export streams through rank 0, with the source's key names, dtypes and ties, and
# with its config and tokenizer. The sample carries on the held-out text in brackets.

export_pretrained(model, source, args.out / "model", DTYPES.get(args.export_dtype))
show(f"from_pretrained({str(args.out / 'model')!r}) loads the result\n")
show(sample_text(model, codec, held_out, count=24, device=device))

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
# The same command uses every GPU, in bf16. Each needs 16 bytes a parameter divided by
# the rank count. On top come the gathered root and two blocks with their gradients, and
# one micro-batch's activations and logits. Nothing is recomputed, so lower
# ``--micro-batch`` first when memory runs out. The default learning rate suits small
# models, so try about ``--lr 1e-5`` for billions of parameters.
#
# Exporting to a bf16 source's dtype rounds away the smallest updates. To train on from
# the export, pass ``--export-dtype fp32``.
