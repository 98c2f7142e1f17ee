"""Tokenises a run's data once, into files that every rank maps."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError
from ..ranks import on_first_rank, show
from ..run.durable import checksum_of, write_json
from ..run.folder import Run
from .batches import Rows, split_rows
from .data_files import find_data
from .documents import Dialogue, Reading, in_pieces, read_documents
from .embedded import embedded_text
from .tokens import Codec, TokenWriter

CACHE_FORMAT = 1
CACHE_FILES = {"text.bin": "<u4", "dialogues.bin": "<u4", "ends.bin": "<i8"}


def write_tokens(
    files: Sequence[Path], codec: Codec, reading: Reading, folder: Path
) -> list[str]:
    """Return warnings about what was left out. With no files, use the embedded text."""
    with ExitStack() as stack:
        outputs = [stack.enter_context((folder / n).open("wb")) for n in CACHE_FILES]
        writer = TokenWriter(codec, reading.seq_len, *outputs)
        if not files:
            writer.add_text(in_pieces([embedded_text()]), "")
        for path in files:
            seen = writer.counts.total()
            for document in read_documents(path, reading):
                if isinstance(document, Dialogue):
                    writer.add_dialogue(document)
                else:
                    writer.add_text(document.pieces, document.where)
            if writer.counts.total() == seen:
                writer.count("empty", str(path))
        writer.flush()
    if not writer.counts["kept"]:
        others = f" and {len(files) - 1} more" * (len(files) > 1)
        causes = "; ".join(writer.warnings())
        raise UserError(f"{files[0]}{others}: nothing to learn from: {causes}")
    return writer.warnings()


def cached_tokens(
    files: Sequence[Path], codec: Codec, reading: Reading, cache: Path
) -> tuple[Path, dict[str, Any]]:
    """The folder that holds these files' tokens, and its index."""
    stamps = [(f, f.stat().st_size, f.stat().st_ctime_ns) for f in files]
    inputs = CACHE_FORMAT, stamps or embedded_text(), codec.name, reading
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()
    folder = cache / key[:16]

    def checksums() -> list[str]:
        return [checksum_of(folder / name) for name in CACHE_FILES]

    with suppress(OSError, ValueError, KeyError):
        index = json.loads((folder / "index.json").read_bytes())
        if index["checksums"] == checksums():
            return folder, index
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    if (size := sum(stamp[1] for stamp in stamps)) > 1e7:
        print(f"tokenising {size / 1e6:,.0f} MB into {folder}")
    warnings = write_tokens(files, codec, reading, folder)
    index = {"format_version": CACHE_FORMAT, "warnings": warnings}
    write_json(folder / "index.json", index := index | {"checksums": checksums()})
    return folder, index


def mapped_rows(folder: Path, seq_len: int) -> Rows:
    text, dialogues, ends = (
        np.memmap(folder / name, dtype, mode="r")
        if (folder / name).stat().st_size
        else np.zeros(0, dtype)
        for name, dtype in CACHE_FILES.items()
    )
    bounds = np.concatenate([[0], ends])
    return Rows(text, seq_len, dialogues, bounds)


def load_data(
    run: Run,
    data: Sequence[str],
    eval_data: Sequence[str],
    codec: Codec,
    reading: Reading,
) -> tuple[Rows, Rows]:
    """The rows to train on, and those held out. The other ranks wait for rank 0."""
    cache = run.out / "tokens"
    held_out = "--eval-data" if eval_data else "part of --data"
    run.require_unchanged({"held-out data": held_out, "the tokenizer": codec.name})

    def rows_of(folders: list[Path]) -> tuple[Rows, Rows]:
        train, *held_out = (mapped_rows(folder, reading.seq_len) for folder in folders)
        name = " ".join(data or ["the embedded text"])
        return split_rows(train, held_out[0] if held_out else None, name)

    def prepare() -> tuple[list[Path], str]:
        kept = set(cache.glob("*"))
        try:
            files = [find_data(data, ["train"])]
            if eval_data:
                files.append(find_data(eval_data, ["validation", "test"]))
            folders, indexes = zip(
                *(cached_tokens(some, codec, reading, cache) for some in files),
                strict=True,
            )
            for warning in (line for index in indexes for line in index["warnings"]):
                print(f"warning: {warning}")
            train, _ = rows_of(list(folders))
            digest = hashlib.sha256("".join(indexes[0]["checksums"]).encode())
            summary = f"{train.size:,} tokens with checksum {digest.hexdigest()[:12]}"
            run.require_unchanged({"the training data (--data)": summary})
            kept = set(folders)
        finally:  # a refusal leaves the cache as it was
            for folder in set(cache.glob("*")) - kept:
                shutil.rmtree(folder)
        return list(folders), summary

    folders, summary = on_first_rank(prepare)
    run.require_unchanged({"the training data (--data)": summary})
    train, held_out = rows_of(folders)
    show(f"{train.size:,} tokens to train on, {held_out.size:,} held out")
    return train, held_out
