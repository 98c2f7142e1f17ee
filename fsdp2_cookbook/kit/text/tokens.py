"""Tokenises documents into files: text packed end to end, dialogues each apart."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from .documents import Dialogue

CONTEXT = 1 << 31  # set on a token that the model reads but does not learn
TOKENISED_AT_ONCE = 400_000  # characters; a tokenizer spreads a batch over its threads


@dataclass(frozen=True)
class Codec:
    """Texts to tokens and back, and the tokens that go around a document."""

    name: str  # differs whenever the tokens would
    size: int
    encode: Callable[[list[str]], Sequence[Sequence[int]]]
    decode: Callable[[list[int]], str]
    start: tuple[int, ...]
    end: int
    encode_chat: Callable[[Dialogue], list[int]] | None = None
    stops: tuple[int, ...] = ()  # what ends a reply under the chat template
    markers: tuple[int, ...] = ()  # the added tokens that the chat template prints


BYTE_CODEC = Codec(
    name="bytes",
    size=257,
    encode=lambda texts: [memoryview(text.encode()) for text in texts],
    decode=lambda ids: bytes(i if i < 256 else 10 for i in ids).decode(
        errors="replace"
    ),
    start=(),
    end=256,
)


def dialogue_tokens(dialogue: Dialogue, codec: Codec) -> list[int]:
    if dialogue.is_chat:
        assert codec.encode_chat
        return codec.encode_chat(dialogue)
    prompt, reply = codec.encode([turn["content"] for turn in dialogue.turns])
    context = [*codec.start, *prompt] or [codec.end]  # a first token is never a target
    return [token | CONTEXT for token in context] + [*reply, codec.end]


class TokenWriter:
    def __init__(
        self, codec: Codec, seq_len: int, text: BinaryIO, rows: BinaryIO, ends: BinaryIO
    ) -> None:
        self.codec, self.seq_len = codec, seq_len
        self.text, self.rows, self.ends = text, rows, ends
        self.waiting: list[str | Sequence[int]] = []
        self.waiting_length = 0
        self.counts: Counter[str] = Counter()
        self.first_places: dict[str, str] = {}

    def count(self, kind: str, where: str) -> None:
        self.counts[kind] += 1
        self.first_places.setdefault(kind, where)

    def add_text(self, pieces: Iterable[str], where: str) -> None:
        empty = True
        for piece in pieces:
            self.waiting += [self.codec.start, piece] if empty else [piece]
            self.waiting_length += len(piece) + 100  # each piece has a cost of its own
            empty = False
            if self.waiting_length > TOKENISED_AT_ONCE:
                self.flush()
        self.waiting += [] if empty else [(self.codec.end,)]
        self.count("empty" if empty else "kept", where)

    def flush(self) -> None:
        texts = [item for item in self.waiting if isinstance(item, str)]
        encoded = iter(self.codec.encode(texts) if texts else ())
        for item in self.waiting:
            ids = next(encoded) if isinstance(item, str) else item
            self.text.write(np.asarray(ids, "<u4").tobytes())
        self.waiting, self.waiting_length = [], 0

    def add_dialogue(self, dialogue: Dialogue) -> None:
        turns = dialogue.turns[dialogue.context :]
        if not any(t["role"] == "assistant" and t["content"].strip() for t in turns):
            return self.count("no reply", dialogue.where)
        whole = dialogue_tokens(dialogue, self.codec)
        ids = np.array(whole[: self.seq_len + 1], "<u4")
        if not (ids[1:] < CONTEXT).any():
            return self.count("too long", dialogue.where)
        if any(token < CONTEXT for token in whole[len(ids) :]):
            self.count("cut", dialogue.where)
        self.rows.write(ids.tobytes())
        self.ends.write((self.rows.tell() // 4).to_bytes(8, "little"))
        self.count("kept", dialogue.where)

    def warnings(self) -> list[str]:
        limit = f"--seq-len {self.seq_len}"
        phrases = {
            "empty": "skipped {:,} record(s) with no text",
            "no reply": "dropped {:,} record(s) with no reply from the assistant",
            "too long": f"dropped {{:,}} record(s) whose reply starts after {limit}",
            "cut": f"cut {{:,}} record(s) to {limit}",
        }
        return [
            f"{phrase.format(self.counts[kind])} (first in {self.first_places[kind]})"
            for kind, phrase in phrases.items()
            if self.counts[kind]
        ]
