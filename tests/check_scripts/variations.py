"""A training script with switches: `variations.py [WORD...]`.

With no word it is sound. Each word adds a pattern that is legitimate, or a mistake.
"""

import copy
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

on = set(sys.argv[1:]).__contains__
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank if on("seed_by_rank") else 0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(41, 16)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))
            for _ in range(2)
        )
        self.head = nn.Linear(16, 41, bias=False)
        self.register_buffer("cache", torch.zeros(16))
        self.register_buffer("positions", torch.arange(6))
        if on("patterns"):
            self.ramps = nn.Parameter(torch.arange(1.0, 129).log().repeat(4, 1))
            self.tiled = nn.Parameter(torch.randn(1, 80).repeat(4, 1))
        if on("tie"):
            self.head.weight = self.embedding.weight
        if on("tie_by_data"):
            self.head.weight.data = self.embedding.weight.data

    def forward(self, tokens):
        self.cache.fill_(1)
        x = self.embedding(tokens)
        if on("splits_sequence"):
            x = x.chunk(ranks, 1)[rank]
            dist.all_reduce(x.detach().clone())
        if on("branches"):
            return self.head(self.blocks[rank](x))
        for block in self.blocks:
            if on("checkpointing"):
                kept = [torch.ops.aten.addmm.default, torch.ops.aten.sum.default]
                x = x + checkpoint(
                    block,
                    x,
                    use_reentrant=False,
                    context_fn=lambda k=kept: create_selective_checkpoint_contexts(k),
                )
            else:
                x = x + block(x)
        return self.head(x)


if on("tensor_parallel"):
    grid = init_device_mesh("cpu", (ranks // 2, 2), mesh_dim_names=("data", "tensor"))
    mesh = grid["data"]
elif on("replicas"):
    mesh = init_device_mesh("cpu", (ranks, 1), mesh_dim_names=("replicate", "shard"))
else:
    mesh = init_device_mesh("cpu", (ranks,))
data_rank = rank // 2 if on("tensor_parallel") else rank


def shard(model):
    options = {"mesh": mesh}
    if on("mixed_precision"):
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for block in model.blocks:
        if on("tensor_parallel"):
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(block, grid["tensor"], plan)
        fully_shard(block, **options)
    if on("head_apart"):
        fully_shard(model.head, **options)
    ignored = {model.head.weight} if on("ignored") else None
    return fully_shard(model, ignored_params=ignored, **options)


model = Model()
if on("deep_copy"):
    model = copy.deepcopy(model)
if on("untie_on_purpose"):
    model.head.weight = nn.Parameter(model.embedding.weight.detach().clone())
if on("assign"):
    state = {name: value.clone() for name, value in model.state_dict().items()}
    model.load_state_dict(state, assign=True)  # assigned
if on("frozen"):
    model.blocks[0].requires_grad_(False)
    model.embedding.requires_grad_(False).to(torch.bfloat16 if on("half") else None)
if on("bf16"):
    model.bfloat16()
shard(model)
if on("empty"):
    model.to_empty(device="cpu")  # emptied
    if not on("forget_positions"):
        model.positions.copy_(torch.arange(6))
    torch.manual_seed(0 if on("one_seed") else rank)
    for weight in model.parameters():
        rows = weight.detach().to_local()
        rows = rows[:-1] if on("forget_rows") and weight.shape[0] == 41 else rows
        rows.fill_(0.01) if on("constant") else rows.normal_(std=0.1)
teacher = shard(Model()) if on("teacher") else None
if on("compile"):
    for block in model.blocks:
        block.compile(fullgraph=False)
    model = torch.compile(model)

weights = [weight for weight in model.parameters() if weight.requires_grad]
if on("master_copies"):
    originals, weights = weights, [w.detach().float().requires_grad_() for w in weights]
parts = [weights[:3], weights[3:]] if on("two_optimizers") else [weights]
if on("forget_head"):
    parts = [weights[:-1]]
if on("step_in_backward"):
    parts = [[weight] for weight in weights]
optimizers = [torch.optim.AdamW(part, foreach=False) for part in parts]  # built
if on("step_in_backward"):
    optimizer_of, optimizers = dict(zip(weights, optimizers, strict=True)), []

    def step_now(weight):
        optimizer_of[weight].step()
        weight.grad = None

    for weight in weights:
        weight.register_post_accumulate_grad_hook(step_now)


def batch(step):
    seed = step + (0 if on("same_data") else 100 * data_rank)
    return torch.randint(41, (2, 6), generator=torch.Generator().manual_seed(seed))


def loss_of(tokens):
    logits = model(tokens=tokens)  # forward
    loss = logits.float().square().mean()
    if teacher:
        with torch.no_grad():
            target = teacher(tokens)
        loss = loss + (logits - target).square().mean()
    return loss


if on("warm_up"):
    loss_of(torch.arange(12).view(2, 6)).backward()
    model.zero_grad()
if on("workers"):
    loader = torch.utils.data.DataLoader(
        range(4), num_workers=1, collate_fn=lambda b: b
    )
    assert len(list(loader)) == 4

steps = 0 if on("no_steps") else 8 - (6 * rank if on("uneven") else 0)
for step in range(1, steps + 1):
    if on("accumulate"):
        model.set_requires_gradient_sync(False)
        model.set_reshard_after_backward(False)
        loss_of(batch(step + 50)).backward()
        model.set_requires_gradient_sync(True)
        model.set_reshard_after_backward(True)
    if on("all_reduce_off"):
        model.set_requires_all_reduce(False)
    if on("closure"):
        optimizers[0].zero_grad()
        optimizers[0].step(lambda step=step: loss_of(batch(step)).backward())
        continue
    loss_of(batch(step)).backward()  # backward
    if on("peek_before_step"):
        with torch.no_grad():
            model(batch(step))
    if on("average_gradient"):
        dist.all_reduce(model.head.weight.grad)
    if on("master_copies"):
        for master, original in zip(weights, originals, strict=True):
            master.grad = original.grad.float()
    for optimizer in optimizers[: 1 if on("second_is_rare") and step % 7 else None]:
        optimizer.step()  # step
        optimizer.zero_grad()
    if on("master_copies"):
        for master, original in zip(weights, originals, strict=True):
            original.detach().copy_(master.detach())
        model.zero_grad()
    if on("average_weight"):
        dist.all_reduce(model.head.weight.detach().div_(ranks))
    if rank == 0:
        print("took step", step)
        Path("last_step").write_text(str(step))
    if step != 2:
        continue
    if on("evaluate"):
        with torch.no_grad():
            model(torch.arange(12).view(2, 6))
        model.reshard()
    if on("slow_rank") and rank == 0:
        time.sleep(4.5)
    if on("save_each"):
        torch.save(model.state_dict(), f"rank{rank}.pt")
    if on("save_over"):
        torch.save({"model": model.state_dict()}, "model.pt")  # saved by all
    if on("save_local") and rank == 0:
        local = {name: p.to_local().clone() for name, p in model.named_parameters()}
        torch.save(local, "model.pt")  # saved as plain tensors
    if on("save_whole"):
        whole = {name: p.full_tensor() for name, p in model.named_parameters()}
        if rank == 0:
            torch.save(whole, "model.pt")
    if on("save_async"):
        group = dist.new_group(backend="gloo")
        saving = dcp.async_save(
            model.state_dict(), checkpoint_id="saved", process_group=group
        )
    if on("crossed_groups"):
        groups = dist.new_group(), dist.new_group()
        dist.all_reduce(torch.ones(1), group=groups[rank])  # crossed
    if on("lone_group") and rank == 0:
        dist.new_group()  # alone
    if on("raises") and rank == 1:
        raise ValueError("a bad \x1b[2Jbatch")  # raised
    if on("killed") and rank == 1:
        os.kill(os.getpid(), 9)
    if on("sleeps") and rank == 1:
        time.sleep(600)  # asleep

if on("save_at_end") and rank == 0:
    torch.save(model.state_dict(), "model.pt")  # saved at the end
dist.destroy_process_group()
