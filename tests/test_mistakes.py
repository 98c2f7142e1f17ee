"""Plants a typical mistake in each recipe, and sees its proof fail."""

import pytest
from support import sampled

from fsdp2_cookbook.runner.recipes import find_recipe
from fsdp2_cookbook.runner.standalone import standalone_files

# Recipe, ranks, the right code, the mistake, and what the proof must then say.
MISTAKES = {
    "a seed for each rank": (
        "first_steps",
        2,
        "manual_seed(0)\nmodel = TinyLM()",
        "manual_seed(rank)\nmodel = TinyLM()",
        "differs",
    ),
    "the same rows on every rank": (
        "first_steps",
        2,
        "batch.chunk(ranks)[rank]",
        "batch.chunk(ranks)[0]",
        "differs",
    ),
    "clipping lost on the way": (
        "from_fsdp1",
        2,
        "clip_grad_norm_(model.parameters(), 0.5)",
        "clip_grad_norm_(model.parameters(), 1e9)",
        "differs",
    ),
    "FSDP1's step tensors left shared": (
        "fsdp1_checkpoints",
        2,
        'copy.deepcopy(state["step"])',
        'state["step"]',
        "differs",
    ),
    "DDP's broadcast forgotten": (
        "from_ddp",
        2,
        "sync: bool = True",
        "sync: bool = False",
        "differs",
    ),
    "the engine's division of the loss forgotten": (
        "from_deepspeed",
        2,
        " / len(parts))",
        ")",
        "norm differs",
    ),
    "stage 1 that reduces each time": (
        "from_deepspeed",
        4,
        'last or stage != "stage 1"',
        "True",
        "stage 1 is off its formula",
    ),
    "NO_SHARD taken for no resharding": (
        "from_fsdp1",
        2,
        '"NO_SHARD": (unsharded, False)',
        '"NO_SHARD": (flat, False)',
        "NO_SHARD: other traffic",
    ),
    "no_sync taken to add up alike in bf16": (
        "from_fsdp1",
        2,
        "bf16=True, steps=1, parts=1",
        "bf16=True, steps=1, parts=2",
        "differs",
    ),
    "reduce_dtype left unset": (
        "mixed_precision",
        2,
        "gradients_from(shard(demo_model(device), mixed)",
        "gradients_from(shard(demo_model(device), MixedPrecisionPolicy(bf16))",
        "differs",
    ),
    "the policy on the root alone": (
        "mixed_precision",
        2,
        "mp_policy=replace(policy, output_dtype=None)",
        "mp_policy=MixedPrecisionPolicy(fp32, output_dtype=policy.param_dtype)",
        "all-gather is not halved",
    ),
    "the loss not divided": (
        "gradient_accumulation",
        2,
        " / len(micro_batches)).backward()",
        ").backward()",
        "differs",
    ),
    "resharding after forward left on": (
        "gradient_accumulation",
        2,
        "reshard_after_forward=reshard",
        "reshard_after_forward=None",
        "does not cut the all-gather",
    ),
    "ignored gradients summed, not averaged": (
        "what_to_shard",
        2,
        "weight.grad.div_(ranks)",
        "weight.grad",
        "differs",
    ),
    "layers initialised from a seed for each rank": (
        "meta_init",
        2,
        "torch.manual_seed(0)\n    for layer, lent",
        "torch.manual_seed(dist.get_rank())\n    for layer, lent",
        "differs",
    ),
    "the setting given to the root alone": (
        "resharding",
        2,
        "reshard_after_forward=reshard)",
        "reshard_after_forward=module is not model or reshard)",
        'wide["False"]',
    ),
    "FSDP2's average not undone": (
        "token_weighted_loss",
        2,
        "* ranks / tokens",
        "/ tokens",
        "differs",
    ),
    "the table cast to bf16": (
        "high_precision_layers",
        2,
        "cast_forward_inputs=False)",
        "cast_forward_inputs=True)",
        "differs",
    ),
    "the scaler passed by": (
        "fp16_loss_scaling",
        2,
        "scaler.step(optimizer)",
        "optimizer.step()",
        "did not skip",
    ),
    "Muon on local shards": (
        "clipping_and_optimizers",
        2,
        "= orthogonal(momentum.full_tensor())",
        "= torch.cat([orthogonal(x) for x in whole(momentum).chunk(2)])",
        "update differs",
    ),
    "filler batches counted": (
        "evaluate_and_generate",
        2,
        "tokens = 0 if batch is None",
        "tokens = 1 if batch is None",
        "loss differs",
    ),
    "unused parameters left out": (
        "conditional_branches",
        2,
        "model(*batches[rank], touch_all)",
        "model(*batches[rank])",
        "differs",
    ),
    "buffers not averaged": (
        "image_classifier",
        2,
        "average_buffers(model)\nshow",
        "show",
        "spread() == 0",
    ),
    "the random state saved once": (
        "save_and_resume",
        2,
        'f"{rank} of {ranks}"',
        '"all"',
        "the resumed run differs",
    ),
    "a save of the wrong moment": (
        "async_checkpoints",
        2,
        'save_in_background("async-saves/proof")',
        'train_step()\nsave_in_background("async-saves/proof")',
        "differs",
    ),
    "the random state not kept": (
        "activation_checkpointing",
        2,
        '"full": {}',
        '"full": {"preserve_rng_state": False}',
        "differs",
    ),
    "chunks not checkpointed": (
        "chunked_loss",
        2,
        "checkpoint(summed_loss, part, self.head.weight, wanted, use_reentrant=False)",
        "summed_loss(part, self.head.weight, wanted)",
        "still held",
    ),
    "a pack's first tokens left as targets": (
        "sequence_packing",
        2,
        "tokens.masked_fill(positions == 0, -100)",
        "tokens",
        "differs",
    ),
    "the optimizer not restored": (
        "cpu_offload",
        2,
        '{"model": weights, "optimizer": moments}',
        '{"model": weights}',
        "norms differs",
    ),
    "no forward prefetch": (
        "prefetch_and_profile",
        2,
        "blocks[index + 1 :][:ahead]",
        "[]",
        "nothing came early",
    ),
    "the head converted on one side only": (
        "float8",
        2,
        'name != "head"',
        'name != "head" or gather_in_float8',
        "differs",
    ),
    "the broadcast inside the wrong group": (
        "hybrid_sharding",
        4,
        "group=replicas, group_src=0",
        'group=hybrid.get_group("shard"), group_src=0',
        "the replicas differ",
    ),
    "the batch split over TP ranks too": (
        "tensor_parallel",
        4,
        'batch.chunk(mesh["data"].size())[mesh["data"].get_local_rank()]',
        "batch.chunk(ranks)[dist.get_rank()]",
        "differs",
    ),
    "each stage clipping by its own norm": (
        "pipeline_parallel",
        2,
        'dist.all_reduce(squared, group=mesh["stage"].get_group())',
        "",
        "differs",
    ),
    "attention within each stretch": (
        "long_context",
        2,
        "run(sharded(), inputs, positions, targets, split_attention)",
        "run(sharded(), inputs, positions, targets, attention)",
        "differs",
    ),
    "one sampling seed for all ranks": (
        "opacus_private_training",
        2,
        "manual_seed(1 + rank)",
        "manual_seed(1)",
        "lockstep",
    ),
    "half the noise": (
        "opacus_private_training",
        2,
        "noise_multiplier=noise,",
        "noise_multiplier=noise / 2,",
        "another scale",
    ),
    "the fallback to DDP unnoticed": (
        "accelerate_fsdp2",
        2,
        "accelerator.state.distributed_type = DistributedType.FSDP",
        "pass",
        "did not shard",
    ),
    "a model that is not sharded": (
        "transformers_trainer",
        2,
        "folder, distributed_config=DistributedConfig(fsdp_size=ranks)",
        "folder",
        "it is not sharded",
    ),
    "sync left on": (
        "lightning_fabric",
        2,
        "enabled=part is not parts[-1]",
        "enabled=False",
        "more than once",
    ),
    "an average of another model": (
        "ema_and_reference_models",
        2,
        "average = shard(demo_model(device), frozen=True)",
        "average = shard(TinyLM(), frozen=True)",
        "differs",
    ),
    "a loss that is not scaled by the rank count": (
        "test_your_training",
        2,
        "loss * ranks / tokens",
        "loss / tokens",
        "embedding.weight differs",
    ),
    "a dry run without the optimizer's state": (
        "measure_memory",
        2,
        "        with FSDPMemTracker(",
        "        optimizer.state.clear()\n"
        "        optimizer.step = lambda: None\n"
        "        with FSDPMemTracker(",
        "the dry run differs",
    ),
    "adapters reduced in bf16": (
        "peft_lora",
        2,
        "reduce_dtype=torch.float32",
        "reduce_dtype=None",
        "differs",
    ),
}


SAMPLE = [
    "a seed for each rank",
    "FSDP2's average not undone",
    "Muon on local shards",
    "filler batches counted",
    "the table cast to bf16",
    "the batch split over TP ranks too",
    "the fallback to DDP unnoticed",
]


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_line_to_break_is_still_there(mistake):
    name, _, right, *_ = MISTAKES[mistake]
    assert right in standalone_files(find_recipe(name))[f"{name}.py"]


@pytest.mark.ranks
@pytest.mark.parametrize("mistake", sampled(MISTAKES, SAMPLE))
def test_the_proof_fails(mistake, run_copy):
    name, ranks, right, wrong, complaint = MISTAKES[mistake]
    outcome = run_copy(name, ranks, edit=(right, wrong))
    assert not outcome.ok
    assert "AssertionError" in outcome.text and complaint in outcome.text, outcome.text


@pytest.mark.ranks
@pytest.mark.sweep
def test_compiling_the_model_is_seen_to_rename_keys(run_copy, monkeypatch):
    monkeypatch.setenv("PATH", "")  # no C++ compiler, so the recipe only traces
    assert run_copy("compile_blocks", 3).ok
    right = "fully_shard(model, mesh=mesh)"
    edit = right, f"torch.compile({right}, backend='eager')"
    assert "only one side has" in run_copy("compile_blocks", 2, edit=edit).text
