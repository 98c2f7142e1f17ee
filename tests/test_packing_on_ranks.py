"""Packing in finetune's own step, on sharded models."""

import json

import pytest
from architectures import ARCHITECTURES, save_tiny
from support import ON_RANKS, metrics_of

from fsdp2_cookbook.processes.forked import run_forked

pytestmark = pytest.mark.ranks
WIDE = pytest.mark.sweep


def assert_parity(folder, ranks, ways, cwd):
    outcome = run_forked([ON_RANKS / "packing_parity.py", folder, *ways], ranks, cwd)
    assert outcome.ok and outcome.text.count(" passed") == len(ways), outcome.text


def test_every_mode_gives_the_gradients_of_each_record_alone(tiny_llama, tmp_path):
    ways = "plain", "recompute+lora", "deferred+bf16", "crash"
    assert_parity(tiny_llama, 3, ways, tmp_path)


@pytest.mark.parametrize(
    "ways", ["compile+recompute", pytest.param("compile+lora", marks=WIDE)]
)
def test_new_packs_are_not_compiled_anew(ways, tiny_llama, tmp_path):
    assert_parity(tiny_llama, 2, [ways], tmp_path)


@WIDE
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_every_architecture_packs_when_sharded(kind, tmp_path):
    ways = "recompute", "deferred+bf16"
    assert_parity(save_tiny(kind, tmp_path / kind), 2, ways, tmp_path)


def test_packing_is_the_default_and_changes_no_metric(finetune, tiny_llama, tmp_path):
    records = [
        {"prompt": "ab" * (n % 5), "completion": "c" * (n % 4 + 1)} for n in range(30)
    ]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    flags = "--data=a.jsonl", "--global-batch=9"
    line = "def evaluate()"
    edit = line, f"show(f'packed: {{train.packed}}')\n{line}"
    for ranks, more in [(1, ["--no-packing", "--out=padded"]), (2, [])]:
        outcome = finetune(ranks, tiny_llama, *flags, *more, edit=edit)
        assert outcome.ok and f"packed: {not more}" in outcome.text, outcome.text
    padded, packed = metrics_of(tmp_path / "padded"), metrics_of(tmp_path / "out")
    for key in ("loss", "grad_norm", "eval_loss"):
        expected = [line[key] for line in padded if key in line]
        assert [m[key] for m in packed if key in m] == pytest.approx(expected, rel=1e-4)
