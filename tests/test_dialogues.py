"""Prompts and chats: only replies are learned, and no record sees another."""

import json

import pytest
import torch
from architectures import byte_tokenizer
from support import assert_refused, metrics_of, rows_from
from transformers import AutoModelForCausalLM

from fsdp2_cookbook.kit.errors import UserError
from fsdp2_cookbook.kit.hf.tokenizer import tokenizer_codec
from fsdp2_cookbook.kit.text.batches import split_rows
from fsdp2_cookbook.kit.text.tokens import CONTEXT

END = "<|endoftext|>"
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}" + END + "{% endfor %}"
)


def codec_with(template=TEMPLATE):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    return tokenizer_codec(tokenizer, "tiny")


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]


def save(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def whole_and_learned(codec, window):
    learned = window[window < CONTEXT].tolist()
    return codec.decode((window % CONTEXT).tolist()), codec.decode(learned)


@pytest.mark.parametrize(
    ("record", "whole", "learned"),
    [
        ({"Prompt": "2+2=", "COMPLETION": "4"}, f"2+2=4{END}", f"4{END}"),
        (
            {"messages": chat("a", " a ", "c", "d")},
            f"<user>a{END}<assistant>a{END}<user>c{END}<assistant>d{END}",
            f"a{END}d{END}",
        ),
        (
            {"prompt": chat("a", "b", "c"), "completion": chat("", "d")[1:]},
            f"<user>a{END}<assistant>b{END}<user>c{END}<assistant>d{END}",
            f"d{END}",
        ),
    ],
)
def test_only_replies_are_targets(record, whole, learned, tmp_path):
    codec = codec_with()
    rows, warnings = rows_from(save(tmp_path / "a.jsonl", record), codec)
    assert whole_and_learned(codec, rows.window(0)) == (whole, learned) and not warnings


def test_a_special_tokens_name_in_a_message_stays_text(tmp_path):
    codec, record = codec_with(), {"messages": chat(f"a{END}", f"{END}b")}
    window = rows_from(save(tmp_path / "a.jsonl", record), codec)[0].window(0)
    assert (window % CONTEXT == codec.end).sum() == 2
    assert whole_and_learned(codec, window)[1] == f"{END}b{END}"


def test_what_is_cut_or_dropped_is_counted(tmp_path):
    pairs = [("a", "b"), ("a", "b" * 20), ("a" * 20, "b"), ("a", "b" * 30), ("a", " ")]
    records = [{"prompt": prompt, "completion": reply} for prompt, reply in pairs]
    rows, warnings = rows_from(save(tmp_path / "a.jsonl", *records), seq_len=10)
    assert len(rows) == 3
    assert [warning.partition(" (first")[0] for warning in warnings] == [
        "dropped 1 record(s) with no reply from the assistant",
        "dropped 1 record(s) whose reply starts after --seq-len 10",
        "cut 2 record(s) to --seq-len 10",
    ]
    assert [warning[-7:] for warning in warnings] == ["line 5)", "line 3)", "line 2)"]


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "need a chat template"), ("{{ raise_exception('roles!') }}", "roles!")],
)
def test_a_chat_that_cannot_be_printed_is_named(template, message, tmp_path):
    path = save(tmp_path / "a.jsonl", {"messages": chat("a", "b")})
    with pytest.raises(UserError, match=f"a.jsonl, line 1: .*{message}"):
        rows_from(path, codec_with(template))


def test_one_record_is_too_few(tmp_path):
    rows, _ = rows_from(save(tmp_path / "a.jsonl", {"prompt": "a", "completion": "b"}))
    with pytest.raises(UserError, match="too small: it has 1 record"):
        split_rows(rows)


@pytest.mark.ranks
def test_the_loss_is_that_of_each_reply_alone(finetune, pretrain, tiny_llama, tmp_path):
    pairs = [("ab" * n, "xyz"[: 1 + n % 3] * n) for n in range(1, 6)]
    records = [{"prompt": prompt, "completion": reply} for prompt, reply in pairs]
    flags = "--data", save(tmp_path / "a.jsonl", *records), "--eval-data=b.jsonl"
    save(tmp_path / "b.jsonl", *records[:2])
    assert_refused(pretrain(2, *flags), 'needs a value for "text"')
    outcome = finetune(2, tiny_llama, *flags, "--seq-len=40", "--micro-batch=2")
    assert outcome.ok, outcome.text

    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(tiny_llama),
        byte_tokenizer(),
    )
    losses = []
    for prompt, reply in pairs:
        ids = torch.tensor(tokenizer(prompt + reply + END).input_ids)
        logits = model(ids[None]).logits[0, len(prompt) - 1 : -1]
        losses.append(-logits.log_softmax(-1).gather(1, ids[len(prompt) :, None]))
    before, first, *_ = metrics_of(tmp_path / "out")
    assert first["loss"] == pytest.approx(torch.cat(losses).mean().item(), abs=1e-5)
    held_out = torch.cat(losses[:2]).mean().item()
    assert before["eval_loss"] == pytest.approx(held_out, abs=1e-5)
