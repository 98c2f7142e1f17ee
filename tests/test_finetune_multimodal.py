"""Checkpoints with a vision tower, trained on text."""

import json
import re

import pytest
import torch
import transformers
from architectures import MULTIMODAL, save_multimodal
from peft import PeftModel
from safetensors.torch import load_file
from support import assert_same_run, metrics_of, sampled, signal_at, sweep, weights_in

from fsdp2_cookbook.kit.hf.source import Source, auto_class_of, build_on_meta

pytestmark = pytest.mark.ranks
HARD_MODE = "--accumulate=deferred --precision=bf16 --micro-batch=1 --weight-decay=0.1"
HARD_MODE += " --activation-checkpointing --cpu-offload"
TOWER = re.compile("vision|visual|projector|cross_attn")
TOKENS = torch.arange(1, 20)[None]


def as_named(folder):
    """Loaded as the class that its config names, with no weight missing or spare."""
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    assert name.endswith("ForConditionalGeneration")
    model, report = getattr(transformers, name).from_pretrained(
        folder, output_loading_info=True, dtype=torch.float32
    )
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize("kind", sampled(MULTIMODAL, ["gemma3", "llama4"]))
def test_the_export_is_whole_and_only_text_weights_move(kind, finetune, tmp_path):
    base = save_multimodal(kind, tmp_path / kind)
    outcome = finetune(2, base, *HARD_MODE.split(), "--steps=2", "--lr=1e-3")
    assert outcome.ok, outcome.text
    assert "warning: not in" not in outcome.text and "cach" not in outcome.text
    as_named(tmp_path / "out/model")
    before, after = load_file(base / "model.safetensors"), weights_in(tmp_path / "out")
    assert before.keys() == after.keys()
    kept = {key for key in before if torch.equal(before[key], after[key])}
    assert kept >= set(filter(TOWER.search, before)) != set()
    idle = "layers.1." if kind == "mllama" else "(?!)"
    matrices = {key for key in kept if before[key].ndim > 1}
    assert not [k for k in matrices if not TOWER.search(k) and not re.search(idle, k)]
    assert (tmp_path / "out/model/preprocessor_config.json").read_text()


@pytest.mark.parametrize("kind", sampled(MULTIMODAL, ["mistral3"]))
def test_lora_leaves_towers_alone_and_merges_exactly(kind, finetune, tmp_path):
    base, out = save_multimodal(kind, tmp_path / kind), tmp_path / "out"
    added = "--add-tokens", "<a>", "<b>", "<c>", "<d>"
    outcome = finetune(3, base, "--lora-rank=2", "--lora-targets=all-linear", *added)
    assert outcome.ok, outcome.text
    keys = load_file(out / "adapter/adapter_model.safetensors")
    assert not any(map(TOWER.search, keys))
    loader = auto_class_of(transformers.AutoConfig.from_pretrained(base))
    model = loader.from_pretrained(base)
    before = model(TOKENS).logits
    model.resize_token_embeddings(261)
    adapted = PeftModel.from_pretrained(model, out / "adapter")
    tokens = torch.cat([TOKENS, torch.arange(257, 261)[None]], 1)
    merged = as_named(out / "model")(tokens).logits
    torch.testing.assert_close(merged, adapted(tokens).logits, rtol=0, atol=2e-5)
    assert (merged[:, :19, :256] - before[..., :256]).abs().max() > 0.01


@pytest.mark.parametrize("flags", ["--lora-rank=0", *sweep("--lora-rank=2")])
def test_replicas_resume_exactly(flags, finetune, tmp_path):
    base = save_multimodal("gemma3", tmp_path / "gemma3", torch.bfloat16)
    job = 4, base, *HARD_MODE.split(), "--replicas=2", flags
    assert finetune(*job, "--out=unbroken").ok
    assert finetune(*job, edit=signal_at(2)).statuses == [143] * 4
    assert finetune(*job).ok
    assert_same_run(tmp_path / "out", tmp_path / "unbroken")
    assert metrics_of(tmp_path / "out")[-1]["grad_norm"] > 0


def test_the_cache_is_off_in_every_config(tmp_path):
    model = build_on_meta(Source(save_multimodal("gemma3", tmp_path), False, {}))
    configs = [one.config for one in model.modules() if hasattr(one, "config")]
    assert len({type(config) for config in configs}) == 3
    assert not any(config.use_cache for config in configs)
