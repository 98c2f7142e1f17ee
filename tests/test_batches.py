"""Cutting tokens into batches, and what is held out."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fsdp2_cookbook.kit.run.schedule import samples_of_step
from fsdp2_cookbook.kit.text.batches import MASKED, Rows, split_rows
from fsdp2_cookbook.kit.text.embedded import embedded_text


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
    order = [r for s in range(1, 61) for r in samples_of_step(s, rows, batch, seed)]
    assert sorted(order[:rows]) == sorted(order[rows : 2 * rows]) == list(range(rows))


@given(st.integers(1, 30), st.integers(0, 9000))
def test_held_out_tokens_are_not_trained_on(length, extra):
    tokens = np.arange(2 * (length + 1) + extra)
    train, held_out = split_rows(Rows(tokens, length))
    assert [*train.tokens, *held_out.tokens] == [*tokens]
    assert len(train) >= 1 and 1 <= len(held_out) <= 256


def test_the_embedded_text_does_not_leak_into_its_held_out_part():
    words = embedded_text().split()
    cut = len(words) * 19 // 20
    runs = [tuple(words[at : at + 12]) for at in range(len(words) - 12)]
    seen = set(runs[: cut - 12])
    assert sum(run in seen for run in runs[cut:]) < 0.05 * len(runs[cut:])
