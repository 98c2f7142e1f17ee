"""LoRA's settings, --attention, weights that get no gradient, and side files."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from architectures import save_tiny
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from support import assert_refused, assert_same_run, metrics_of, signal_at, sweep
from transformers import AutoConfig, AutoModelForCausalLM

from fsdp2_cookbook.kit.errors import UserError
from fsdp2_cookbook.kit.hf import side_files
from fsdp2_cookbook.kit.hf.flags import check_attention
from fsdp2_cookbook.kit.hf.lora import Lora, target_layers
from fsdp2_cookbook.kit.hf.source import Source, build_on_meta

HARD_MODE = "--accumulate=deferred", "--precision=bf16", "--micro-batch=1"


def on_meta(folder, attention=None):
    return build_on_meta(Source(folder, False, {}), attention)


@pytest.mark.parametrize(
    ("targets", "count"),
    [
        ([], 14),
        (["all-linear"], 14),
        (["q_proj", "v_proj"], 4),
        (["q_proj,v_proj", "self_attn.q_proj"], 4),
        (["layers.1.mlp.up_proj"], 1),
        ([r".*\.\d{1,2}\.mlp\.(up|down)_proj"], 4),
    ],
)
def test_targets_match_as_in_peft(targets, count, tiny_llama):
    names = Lora(2, targets=targets).names
    assert len(target_layers(on_meta(tiny_llama), names)) == count


def test_all_linear_also_takes_layers_outside_the_blocks(tmp_path):
    model = on_meta(save_tiny("opt", tmp_path, word_embed_proj_dim=16))
    more = target_layers(model, ["all-linear"]).keys() - target_layers(model, []).keys()
    assert more == {"model.decoder.project_in", "model.decoder.project_out"}


@pytest.mark.parametrize("target", ["proj", "qproj", "lm_head", "embed_tokens", "mlp"])
def test_a_target_that_matches_nothing_lists_the_choices(target, tiny_llama):
    with pytest.raises(UserError, match=f"{target} matches no.*down_proj, gate_proj"):
        target_layers(on_meta(tiny_llama), ["q_proj", target])


def test_bad_lora_settings_are_refused(tiny_llama):
    with pytest.raises(UserError, match="not a regular expression"):
        target_layers(on_meta(tiny_llama), ["*_proj"])
    with pytest.raises(UserError, match="need --lora-rank"):
        Lora(0, alpha=16)


@pytest.mark.ranks
def test_lora_settings_are_trained_exported_and_fixed(finetune, tiny_llama, tmp_path):
    job = 2, tiny_llama, "--lora-rank=2", "--lora-alpha=7", "--lora-targets=v_proj"
    assert finetune(*job, "--out=no-dropout").ok
    job += "--lora-dropout=0.5", "--activation-checkpointing", "--attention=eager"
    assert finetune(*job, "--out=unbroken").ok
    assert finetune(*job, edit=signal_at(2)).statuses == [143] * 2
    assert finetune(*job).ok
    out = tmp_path / "out"
    assert_same_run(out, tmp_path / "unbroken")
    norms = [metrics_of(f)[1]["grad_norm"] for f in (out, tmp_path / "no-dropout")]
    assert norms[0] != pytest.approx(norms[1], rel=1e-2)
    config = json.loads((out / "adapter/adapter_config.json").read_text())
    assert (config["lora_alpha"], config["lora_dropout"]) == (7, 0.5)
    keys = load_file(out / "adapter/adapter_model.safetensors")
    assert len(keys) == 4 and all("v_proj" in key for key in keys)
    merged = AutoModelForCausalLM.from_pretrained(out / "model")
    adapted = AutoPeftModelForCausalLM.from_pretrained(out / "adapter")
    tokens = torch.arange(20)[None]
    torch.testing.assert_close(merged(tokens).logits, adapted(tokens).logits)
    assert_refused(finetune(*job, "--lora-dropout=0.1"), "--lora-dropout was 0.5")

    description = json.loads((out / "run.json").read_text())
    del description["fixed"]["--lora-alpha"]  # as in a run from before that flag
    (out / "run.json").write_text(json.dumps(description))
    assert_refused(finetune(*job), "--lora-alpha was 4, and is now 7")


def test_attention_is_applied_or_refused(tiny_llama, tmp_path):
    assert on_meta(tiny_llama).config._attn_implementation == "sdpa"
    assert on_meta(tiny_llama, "eager").config._attn_implementation == "eager"
    AutoConfig.for_model("gpt_oss", num_hidden_layers=2).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="cannot run here with --attention sdpa"):
        on_meta(tmp_path, "sdpa")
    with pytest.raises(UserError, match="only on GPUs"):
        check_attention("flex_attention", "fp32", "cpu")
    with pytest.raises(UserError, match="needs --precision bf16"):
        check_attention("flash_attention_2", "fp32", "cuda")
    check_attention("flash_attention_2", "bf16", "cuda")


SEPARATE_EXPERTS = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class Experts(torch.nn.ModuleList):
    def forward(self, hidden):  # each micro-batch uses one, and never the last
        return self[int(hidden.detach().float().abs().sum() * 64) % 3](hidden)

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = Experts(torch.nn.Linear(32, 32, bias=False) for _ in range(4))
"""


@pytest.mark.ranks
@pytest.mark.parametrize("lora", [0, *sweep(2)])
def test_idle_experts_in_deferred_bf16(lora, finetune, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "own.py").write_text(SEPARATE_EXPERTS)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    weights = load_file(folder / "model.safetensors")
    weights = {key: one for key, one in weights.items() if ".mlp." not in key}
    for at in range(8):
        weights[f"model.layers.{at // 4}.mlp.{at % 4}.weight"] = torch.randn(32, 32) / 9
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    job = 2, folder, "--trust-remote-code", "--steps=1", f"--lora-rank={lora}"
    outcome = finetune(*job, *HARD_MODE)
    assert outcome.ok, outcome.text
    assert finetune(*job, *HARD_MODE, "--accumulate=sharded", "--out=sharded").ok
    ours, theirs = (metrics_of(tmp_path / f)[1] for f in ("out", "sharded"))
    assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("kind", "lora"), [("qwen3_moe", 0), *sweep(("mixtral", 0), ("mixtral", 2))]
)
def test_fused_experts_in_every_mode(kind, lora, finetune, tmp_path):
    job = save_tiny(kind, tmp_path / kind), *HARD_MODE, f"--lora-rank={lora}"
    modes = "--activation-checkpointing", "--cpu-offload", "--replicas=2"
    outcome = finetune(4, *job, *modes, "--steps=2")
    assert outcome.ok, outcome.text


SIDE_FILES = ["LICENSE", "README.md", "processor_config.json", "voices/a [1].txt"]
OTHER_FILES = [".git/config", "model.gguf", "onnx/config.json", "onnx/model.onnx"]
OTHER_FILES += ["pytorch_model.bin.index.json", "runs/old/run.json", "runs/old/x.txt"]
OTHER_FILES += ["train.jsonl"]


@pytest.mark.ranks
def test_the_export_has_the_sources_side_files(finetune, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "generation_config.json").unlink()
    for name in [*SIDE_FILES, *OTHER_FILES, "chat_template.json"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"chat_template": "old"}')
    (tmp_path / "new.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    outcome = finetune(1, folder, "--steps=0", "--chat-template=new.jinja")
    assert outcome.ok, outcome.text
    export = tmp_path / "out/model"
    assert all((export / name).is_file() for name in SIDE_FILES)
    assert not any((export / n).exists() for n in [*OTHER_FILES, "chat_template.json"])
    settings = json.loads((export / "generation_config.json").read_text())
    assert settings["eos_token_id"] == 256


def test_side_files_come_from_the_hub_too(monkeypatch, tmp_path, capsys):
    sizes = dict.fromkeys([*SIDE_FILES, *OTHER_FILES], 1) | {"video.mp4": 10**9}
    tree, asked = [SimpleNamespace(path=p, size=s) for p, s in sizes.items()], {}
    monkeypatch.setattr(huggingface_hub, "is_offline_mode", lambda: False)
    monkeypatch.setattr(huggingface_hub, "list_repo_tree", lambda *_, **__: tree)
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda _, **options: asked.update(options)
    )
    side_files.download_side_files("owner/name", tmp_path / "a1b2")
    chosen = huggingface_hub.utils.filter_repo_objects(
        sizes, allow_patterns=asked["allow_patterns"]
    )
    assert list(chosen) == SIDE_FILES and asked["revision"] == "a1b2"
    assert "over 100 MB, so not exported: video.mp4" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"eos_token_id": [9, 5]}, [9, 5, 7]),
        ({"eos_token_id": 5, "_from_model_config": True}, [5, 7]),
        ({"temperature": 0.6}, [2, 5, 7]),  # GenerationConfig would not save this one
    ],
)
def test_stop_tokens_join_the_sources_own(stored, expected, tmp_path):
    (path := tmp_path / "generation_config.json").write_text(json.dumps(stored))
    config = AutoConfig.for_model("llama")
    side_files.save_generation_config(tmp_path, config, [5, 7, 7], tmp_path)
    stored.pop("_from_model_config", None)
    assert json.loads(path.read_text()) == stored | {"eos_token_id": expected}
    path.write_text("[1")
    with pytest.raises(UserError, match="is damaged"):
        side_files.generation_settings(tmp_path, config)
