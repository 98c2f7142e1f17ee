"""Plants a typical mistake in each recipe, and sees its proof fail."""

import pytest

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
    "NO_SHARD taken for no resharding": (
        "from_fsdp1",
        2,
        '"NO_SHARD": (unsharded, False)',
        '"NO_SHARD": (flat, False)',
        "NO_SHARD: other traffic",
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
}


@pytest.mark.ranks
@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_proof_fails(mistake, run_copy):
    name, ranks, right, wrong, complaint = MISTAKES[mistake]
    outcome = run_copy(name, ranks, edit=(right, wrong))
    assert not outcome.ok
    assert complaint in outcome.text.partition("AssertionError")[2], outcome.text
