"""Packs documents into one memory-mapped run of tokens."""

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from .documents import check_data_file, in_pieces, read_documents
from .embedded import embedded_text
from .errors import UserError
from .ranks import from_every_rank, leads_node, once_per_node, show


@dataclass(frozen=True)
class Codec:
    """Text to tokens and back, and the tokens that go around a document."""

    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]
    start: tuple[int, ...]
    end: int


BYTE_CODEC = Codec(
    encode=lambda text: list(text.encode()),
    decode=lambda ids: bytes(i if i < 256 else 10 for i in ids).decode(
        errors="replace"
    ),
    start=(),
    end=256,
)


def packed(documents: Iterable[Iterable[str]], codec: Codec) -> Iterator[list[int]]:
    """Each document's tokens, a piece at a time; an empty list for an empty one."""
    for document in documents:
        empty = True
        for piece in document:
            yield [*(codec.start if empty else ()), *codec.encode(piece)]
            empty = False
        yield [] if empty else [codec.end]


def write_tokens(paths: Sequence[Path] | None, codec: Codec, file: BinaryIO) -> int:
    """Return how many documents were empty. Without paths, use the embedded text."""
    for given in paths or ():
        check_data_file(given)  # all of them, before the long work on the first
    embedded = [in_pieces(embedded_text().splitlines(keepends=True))]
    empty = 0
    sources: Sequence[Path | None] = paths or [None]
    for path in sources:
        before = file.tell()
        for ids in packed(read_documents(path) if path else embedded, codec):
            file.write(np.array(ids, np.uint32).tobytes())
            empty += not ids
        if file.tell() == before:
            raise UserError(f"{path} holds no text")
    return empty


def load_tokens(paths: Sequence[Path] | None, codec: Codec, out: Path) -> np.ndarray:
    """Tokenise on one rank a node, into a file that all of the node's ranks map."""

    def tokenise() -> tuple[str, int]:
        out.mkdir(parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(dir=out, prefix=".tokens-")
        try:
            with open(descriptor, "wb") as file:
                return name, write_tokens(paths, codec, file)
        except BaseException:
            Path(name).unlink()
            with contextlib.suppress(OSError):
                out.rmdir()
            raise

    name, empty = once_per_node(tokenise)
    tokens = np.memmap(name, np.uint32, mode="r")
    lengths = set(from_every_rank(len(tokens)))
    if leads_node():
        Path(name).unlink()  # the mapping keeps it until the run ends, however it ends
    if len(lengths) > 1:
        raise UserError(f"the nodes read different data: {sorted(lengths)} tokens")
    if empty:
        show(f"warning: skipped {empty:,} record(s) with no text")
    return tokens
