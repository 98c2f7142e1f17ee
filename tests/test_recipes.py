"""Each recipe's standalone copy passes its own proofs, and those proofs can fail."""

import re
import textwrap

import pytest
from support import ROOT, doctest_pages, metrics_of

from fsdp2_cookbook.processes.forked import run_forked
from fsdp2_cookbook.runner import doctests
from fsdp2_cookbook.runner.inline import inline_kit
from fsdp2_cookbook.runner.machine import why_not_runnable
from fsdp2_cookbook.runner.recipes import all_recipes, find_recipe
from fsdp2_cookbook.runner.recording import record

pytestmark = pytest.mark.ranks
# The pipelines have tests of their own; these start fresh processes or a compiler.
SLOW = ("cpu_efficient_loading", "export_weights", "compile_blocks")
QUICK = [r for r in all_recipes() if r.section != "pipelines" and r.name not in SLOW]


@pytest.mark.parametrize("recipe", all_recipes(), ids=lambda recipe: recipe.name)
def test_recipe_passes_and_draws_its_figure(recipe, unless):
    unless(why_not_runnable(recipe))
    recording = record(recipe)
    assert any(recording.figures)
    assert not re.search(r"(?i)warning|\bW\d{4} |failed to|traceback", recording.text)
    assert "not exercised" not in recording.text


def test_make_train_learns():
    lines = metrics_of(record(find_recipe("pretrain")).folder)
    assert lines[0]["eval_loss"] > 5 and lines[-1]["eval_loss"] < 2.3


def test_finetuning_a_real_model_lowers_held_out_loss(unless):
    unless(why_not_runnable(find_recipe("finetune")))
    lines = metrics_of(record(find_recipe("finetune")).folder)
    assert lines[-1]["eval_loss"] < lines[0]["eval_loss"] - 0.1 < 5


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("recipe", QUICK, ids=lambda recipe: recipe.name)
def test_one_rank_and_uneven_shards(recipe, ranks, run_copy):
    outcome = run_copy(recipe.name, ranks)
    assert outcome.ok, outcome.text


@pytest.mark.parametrize("way", ["each reads its rows", "rank 0 broadcasts"])
@pytest.mark.parametrize("kind", ["gpt2", "qwen2"])
def test_loading_tied_weights_onto_uneven_shards(way, kind, run_copy, tmp_path):
    from architectures import save_tiny

    folder = save_tiny(kind, tmp_path / "warm-up-llama", max_shard_size="20KB")
    outcome = run_copy(
        "cpu_efficient_loading", 3, f"--measure={way}", f"--model={folder}"
    )
    assert outcome.ok, outcome.text
    assert '"error"' in outcome.outputs[0]


def test_loading_proof_sees_buffers_left_unfilled(run_copy, tmp_path):
    from architectures import save_tiny

    folder = save_tiny("llama", tmp_path / "warm-up-llama")
    args = "--measure=each reads its rows", f"--model={folder}"
    edit = ".copy_(buffer)", ".zero_()"  # one value that leftover memory may hold
    outcome = run_copy("cpu_efficient_loading", 2, *args, edit=edit)
    assert "logits differs" in outcome.text


@pytest.mark.parametrize("way", ["whole state dict", "block by block", "offline"])
def test_exporting_uneven_shards_and_its_proof(way, run_copy, tmp_path):
    from architectures import save_tiny

    save_tiny("llama", tmp_path / "llama", tie_word_embeddings=True)
    outcome = run_copy("export_weights", 3, f"--measure={way}")
    assert outcome.ok and '"error": 0.0' in outcome.text, outcome.text
    edit = "    size = 4", "    model.model.norm.weight.mul_(2)\n    size = 4"
    stale = run_copy("export_weights", 2, f"--measure={way}", edit=edit)
    assert "logits differs" in stale.text


def test_the_example_in_contributing_runs(tmp_path):
    example = (ROOT / "CONTRIBUTING.md").read_text().split("```python\n")[1]
    script = tmp_path / "my_recipe.py"
    script.write_text(inline_kit(textwrap.dedent(example.partition("   ```\n")[0])))
    outcome = run_forked([script], 2, tmp_path)
    assert outcome.ok and (tmp_path / "my_recipe.png").exists(), outcome.text


def test_doctests(tmp_path):
    outcome = run_forked([doctests.__file__, *doctest_pages()], 2, tmp_path)
    assert outcome.ok, outcome.text


def test_a_wrong_doctest_fails(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Prose.\n\n```pycon\n>>> device.type\n'tpu'\n```\n")
    outcome = run_forked([doctests.__file__, page], 2, tmp_path)
    assert not outcome.ok and "line 4" in outcome.text


@pytest.mark.parametrize(
    ("comment", "runs"),
    [("needs torch 2.9", True), ("needs torch 99.0", False), ("needs a GPU", False)],
)
def test_a_doctest_runs_only_where_it_can(comment, runs):
    page = f"```pycon\n>>> # {comment}\n>>> first\n```\n```pycon\n>>> second\n```\n"
    kept = doctests.pycon_only(page, on_gpu=False)
    assert ("first" in kept) == runs and "second" in kept
