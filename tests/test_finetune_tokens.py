"""Added tokens, stop tokens that were never trained, and an export that stops."""

import json
import random

import numpy as np
import pytest
import torch
from architectures import byte_tokenizer, save_tiny
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from support import (
    assert_refused,
    assert_same_run,
    metrics_of,
    signal_at,
    sweep,
    weights_in,
)
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from fsdp2_cookbook.kit.errors import UserError
from fsdp2_cookbook.kit.hf.untrained import TOKENS, tokens_in, untrained_rows
from fsdp2_cookbook.kit.hub import find_model
from fsdp2_cookbook.kit.text.batches import Rows
from fsdp2_cookbook.kit.text.tokens import CONTEXT

TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}<stop>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)
TURN, STOP = 257, 258
QUESTION = [{"role": "user", "content": "3+4?"}]


def write_chats(path, reply="7"):
    record = {"messages": [*QUESTION, {"role": "assistant", "content": reply}]}
    path.write_text((json.dumps(record) + "\n") * 6)
    return f"--data={path}", "--seq-len=48"


def save_base(folder, kind="llama", twins=True, dtype=torch.float32):
    """Its template's two markers have the same rows as three other tokens."""
    save_tiny(kind, folder, dtype, initializer_range=0.3)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<turn>", "<stop>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    for matrix in weights.values():
        if twins and len(matrix) == 259:
            matrix[[200, 201, TURN, STOP]] = matrix[202].clone()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def answer(folder, loader=AutoModelForCausalLM, question=QUESTION, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    model = loader.from_pretrained(folder)
    (ids,) = model.generate(**prompt, max_new_tokens=24, **options)
    return tokenizer.decode(ids[prompt.input_ids.size(1) :])


def trained_tokens(out):
    return json.loads((out / "run.json").read_text())["fixed"][TOKENS]


def assert_adapter_equals_merged(out):
    loaders = {"model": AutoModelForCausalLM, "adapter": AutoPeftModelForCausalLM}
    merged, adapted = (
        loader.from_pretrained(out / name, dtype=torch.float32)
        for name, loader in loaders.items()
    )
    size = len(AutoTokenizer.from_pretrained(out / "model"))
    tokens = torch.arange(size - 12, size)[None]
    ours, theirs = merged(tokens).logits, adapted(tokens).logits
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("kind", "precision"), [("llama", "fp32"), *sweep(("qwen2", "bf16"))]
)
def test_lora_learns_a_stop_token_that_was_never_trained(
    kind, precision, finetune, tmp_path
):
    base, out = save_base(tmp_path / kind, kind, dtype=torch.bfloat16), tmp_path / "out"
    flags = "--lora-rank=4", "--steps=20", "--lr=3e-2", "--global-batch=2"
    flags += f"--precision={precision}", "--export-dtype=fp32"
    outcome = finetune(2, base, *flags, *write_chats(tmp_path / "chats.jsonl"))
    assert outcome.ok and "<stop>, <turn>" in outcome.text, outcome.text
    assert metrics_of(out)[-1]["eval_loss"] < 0.1  # among five twins, it is over 0.8
    assert answer(out / "model") == "7<stop>"
    stops = GenerationConfig.from_pretrained(out / "adapter").eos_token_id
    assert stops == [256, STOP]
    loader = AutoPeftModelForCausalLM
    assert answer(out / "adapter", loader, eos_token_id=stops) == "7<stop>"
    assert_adapter_equals_merged(out)
    before, after = load_file(base / "model.safetensors"), weights_in(out)
    for key in [key for key in before if len(before[key]) == 259]:
        moved = (before[key] != after[key]).any(1).nonzero().flatten().tolist()
        assert STOP in moved or key != "lm_head.weight"
        assert moved and set(moved) <= {TURN, STOP}


@pytest.mark.ranks
def test_lora_adds_no_rows_to_trained_tokens_unless_named(finetune, tmp_path):
    base = save_base(tmp_path / "base", twins=False)
    job = 1, base, "--lora-rank=2", "--steps=1", *write_chats(tmp_path / "chats.jsonl")
    assert finetune(*job).ok and trained_tokens(tmp_path / "out") == []
    assert finetune(*job, "--add-tokens=<stop>", "--out=named").ok
    assert trained_tokens(tmp_path / "named") == [STOP]
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    assert finetune(*job, "--chat-template=chat.jinja", "--out=new-stop").ok
    assert trained_tokens(tmp_path / "new-stop") == [STOP]
    named = weights_in(tmp_path / "named")["lm_head.weight"][STOP]
    before = load_file(base / "model.safetensors")["lm_head.weight"][STOP]
    assert 0 < (named - before).abs().max() < 0.02  # one step from the stored row


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("kind", "lora", "spare"),
    [
        ("qwen2", 2, 0),  # tied
        ("llama", 0, 0),
        *sweep(("llama", 2, 0), ("llama", 2, 9), ("gpt2", 0, 9)),
        *sweep(("gemma2", 2, 0), ("mixtral", 2, 0), ("phi", 2, 0)),  # phi: a head bias
    ],
)
def test_added_tokens_get_rows_that_train_alike_on_any_ranks(
    kind, lora, spare, finetune, tmp_path
):
    changes = {"output_router_logits": False} if kind == "mixtral" else {}
    base = save_tiny(kind, tmp_path / kind, vocab_size=257 + spare, **changes)
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    job = base, f"--lora-rank={lora}", "--chat-template=chat.jinja"
    job += "--special-tokens=parse", "--add-tokens", "<turn>", "<stop>", "<plan>", "<b>"
    job += write_chats(tmp_path / "chats.jsonl", "<plan>7")
    outcome = finetune(1, *job, "--out=one")
    assert outcome.ok and ("embedding grows" in outcome.text) != bool(spare), (
        outcome.text
    )
    assert finetune(1, *job, "--out=start", "--steps=0").ok
    assert finetune(3, *job, "--out=unbroken").ok
    assert finetune(3, *job, edit=signal_at(2)).statuses == [143] * 3
    assert finetune(3, *job).ok
    one, out = tmp_path / "one", tmp_path / "out"
    assert_same_run(out, tmp_path / "unbroken")
    for key in ("loss", "grad_norm", "eval_loss"):
        ours, theirs = ([m.get(key, 0) for m in metrics_of(f)] for f in (out, one))
        assert ours == pytest.approx(theirs, rel=1e-4)

    tokenizer = AutoTokenizer.from_pretrained(out / "model")
    assert tokenizer.chat_template == TEMPLATE
    (plan,) = tokenizer("<plan>").input_ids
    source, start, end = (
        AutoModelForCausalLM.from_pretrained(folder)
        for folder in (base, tmp_path / "start/model", out / "model")
    )
    assert end.config.vocab_size == max(261, 257 + spare)
    assert (
        tokenizer.convert_tokens_to_ids("<stop>") in end.generation_config.eos_token_id
    )
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        old, first, last = (getattr(m, layer)().weight for m in (source, start, end))
        assert torch.equal(first[:257], old[:257])
        name = byte_tokenizer()("<plan>").input_ids
        torch.testing.assert_close(first[plan], old[name].mean(0))
        assert (last[plan] - first[plan]).abs().max() > 1e-3
        assert torch.equal(last[:257], old[:257]) == bool(lora)
    if lora:
        assert_adapter_equals_merged(out)
    assert_refused(finetune(1, *job, "--add-tokens=<other>"), "cannot resume")


@pytest.mark.ranks
def test_a_run_that_had_no_trainable_rows_resumes_with_none(finetune, tmp_path):
    base = save_base(tmp_path / "base")
    job = 1, base, "--lora-rank=2", *write_chats(tmp_path / "chats.jsonl")
    call = "untrained.tokens_to_train(run, model, source, codec, train, *chat)"
    assert finetune(*job, "--out=unbroken", edit=(call, "[]")).ok
    assert finetune(*job, edit=[(call, "[]"), signal_at(2)]).statuses == [143]
    assert finetune(*job).ok
    assert_same_run(tmp_path / "out", tmp_path / "unbroken")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_near_zero_the_mean_or_another_row_were_never_trained(dtype):
    torch.manual_seed(0)
    matrix = torch.randn(9000, 48) + 3 * torch.randn(48)  # real ones are off centre
    matrix[1], matrix[2], matrix[3] = 0, 1e-21, matrix.mean(0)
    matrix[4] = matrix[8999]
    matrix[5] = matrix[5000] + 0.05 * torch.randn(48)
    matrix[6] = matrix[6000] + 0.5 * torch.randn(48)  # a synonym
    assert untrained_rows(matrix.to(dtype), range(300)) == [1, 2, 3, 4, 5]
    assert untrained_rows(matrix[:2].to(dtype) + 1, [0]) == []


def test_only_tokens_in_the_training_data_count():
    chats = np.array([7 | CONTEXT, 8, 99, 9], np.uint32)
    rows = Rows(np.array([1, 5, 500], np.uint32), 4, chats, np.array([0, 3]))
    assert tokens_in(rows, {5, 6, 7, 8, 9}) == ({5, 7, 8}, {5, 8})


CAPITALS = {"France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Peru": "Lima"}
CAPITALS |= {"Egypt": "Cairo", "Kenya": "Nairobi", "Cuba": "Havana", "Norway": "Oslo"}
CAPITALS |= {"Greece": "Athens", "Poland": "Warsaw", "China": "Beijing"}
ASKING = "What is the capital of {}?", "Name the capital of {}.", "Capital of {}?"


@pytest.mark.sweep
@pytest.mark.ranks
@pytest.mark.parametrize("flags", ["--lr=3e-4", "--lora-rank=8 --lr=2e-3"])
def test_a_base_model_learns_to_answer_and_stop(flags, finetune, tmp_path, unless):
    try:
        base = find_model("HuggingFaceTB/SmolLM2-135M", False)
    except UserError as error:
        unless(str(error))
    turns = [
        [
            {"from": "human", "value": asking.format(country)},
            {"from": "gpt", "value": f"The capital of {country} is {city}."},
        ]
        for country, city in CAPITALS.items()
        for asking in ASKING
    ]
    random.Random(0).shuffle(turns)
    lines = [json.dumps({"conversations": one}) for one in turns]
    (tmp_path / "chats.jsonl").write_text("\n".join(lines))
    job = "--data=chats.jsonl --chat-template=chatml --seq-len=48 --global-batch=2"
    outcome = finetune(2, base, *f"{job} --steps=12 {flags}".split())
    assert outcome.ok, outcome.text
    question = [{"role": "user", "content": "What is the capital of Japan?"}]
    reply = answer(tmp_path / "out/model", question=question)
    print(outcome.text, repr(reply))
    assert reply == "The capital of Japan is Tokyo.<|im_end|>"
