"""Reading files, packing tokens, and cutting batches."""

import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsdp2_cookbook.kit import documents
from fsdp2_cookbook.kit.batches import MASKED, Rows, rows_of_step, split_rows
from fsdp2_cookbook.kit.embedded import embedded_text
from fsdp2_cookbook.kit.errors import UserError
from fsdp2_cookbook.kit.tokens import BYTE_CODEC, write_tokens

TEXTS = ["Grüße,\nworld\u2028again", "second 文"]
RECORDS = "".join(json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in TEXTS)


def tokens_of(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    file = io.BytesIO()
    write_tokens([path], BYTE_CODEC, file)
    return np.frombuffer(file.getvalue(), np.uint32).tolist()


SAVED_AS = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16, big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no last line end": lambda text: text.rstrip(),
    "blank lines around": lambda text: f"\n \n{text}\n\n",
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_same_tokens(form, tmp_path):
    first, second = ([*text.encode(), 256] for text in TEXTS)
    assert tokens_of(tmp_path / "a.txt", SAVED_AS[form](TEXTS[0] + "\n")) == first
    for name in ("a.jsonl", "A.JSON", "records.txt"):
        assert tokens_of(tmp_path / name, SAVED_AS[form](RECORDS)) == first + second


def test_other_fields_case_and_empty_records_change_nothing(tmp_path):
    records = '{"id": 1, "Text": "a\\r\\nb"}\n\n{"text": " "}\n\ufeff{"text": "c"}'
    assert tokens_of(tmp_path / "a.jsonl", records) == [*b"a\nb", 256, *b"c", 256]
    assert write_tokens([tmp_path / "a.jsonl"], BYTE_CODEC, io.BytesIO()) == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": ', "line 3: not valid JSON"),
        ("a.jsonl", '{"body": "a"}', "line 1: needs one \"text\" field .* 'body'"),
        ("a.jsonl", '{"Text": "a", "TEXT": "b"}', "line 1: needs one"),
        ("a.jsonl", '{"text": null}', "line 1: .* must be a string, not null"),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1: .* surrogate"),
        ("a.jsonl", "[" * 100_000, "line 1: not valid JSON"),
        ("a.json", '[{"text": "a"}]', "line 1: needs an object"),
        ("a.txt", "fine\ncafé".encode("latin-1"), "line 2: not utf-8 text"),
        ("a.txt", "text".encode("utf-16-le"), "line 1: has a NUL"),
        ("a.txt", "text".encode("utf-16")[:-1], "not utf-16 text"),
        ("a.txt", " \n", "holds no text"),
        ("a.csv", "text\na", "cannot read .csv"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_bad_files_are_named_with_line_and_cause(name, content, message, tmp_path):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        tokens_of(tmp_path / name, content)


def test_the_limit_on_a_line(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "LONGEST_LINE", 10)
    assert len(tokens_of(tmp_path / "a.txt", "x" * 10 + "\n")) == 11
    with pytest.raises(UserError, match="line 2: over 10 characters"):
        tokens_of(tmp_path / "a.txt", "fine\n" + "x" * 11)


@given(st.text("ab \n", max_size=60))
def test_pieces_lose_nothing_inside_a_document(text):
    text = f"a{text}b"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "PIECE_LENGTH", 7)
        pieces = list(documents.in_pieces(f"\n{text}\n \n".splitlines(keepends=True)))
    assert "".join(pieces) == text and max(map(len, pieces)) <= 7


@given(st.integers(2, 200), st.integers(1, 20), st.integers(1, 9))
def test_over_the_ranks_each_token_is_a_target_once(count, length, ranks):
    rows = Rows(np.arange(count), length)
    shares = np.stack([rows.share(range(len(rows)), r, ranks) for r in range(ranks)])
    inputs, targets = shares[:, 0], shares[:, 1]
    real = targets != MASKED
    assert sorted(targets[real]) == list(range(1, count))
    assert (inputs[real] + 1 == targets[real]).all()
    assert rows.count_targets(range(len(rows))) == count - 1


@given(st.integers(1, 30), st.integers(1, 12), st.integers(0, 5))
def test_each_epoch_has_every_row_once(rows, batch, seed):
    order = [r for s in range(1, 61) for r in rows_of_step(s, rows, batch, seed)]
    assert sorted(order[:rows]) == sorted(order[rows : 2 * rows]) == list(range(rows))


@given(st.integers(1, 30), st.integers(0, 9000))
def test_held_out_tokens_are_not_trained_on(length, extra):
    tokens = np.arange(2 * (length + 1) + extra)
    train, held_out = split_rows(tokens, length)
    assert [*train.tokens, *held_out.tokens] == [*tokens]
    assert len(train) >= 1 and 1 <= len(held_out) <= 256


def test_the_embedded_text_does_not_leak_into_its_held_out_part():
    words = embedded_text().split()
    cut = len(words) * 19 // 20
    runs = [tuple(words[at : at + 12]) for at in range(len(words) - 12)]
    seen = set(runs[: cut - 12])
    assert sum(run in seen for run in runs[cut:]) < 0.05 * len(runs[cut:])
