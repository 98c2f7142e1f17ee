"""Reads the user's files as documents of text, a piece at a time."""

import codecs
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from .errors import UserError

LONGEST_LINE = 16_000_000  # characters; also the limit for one JSON Lines record
PIECE_LENGTH = 100_000  # tokenizers need far more memory than the text that they read
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".arrow", ".gz", ".zip", ".zst", ".pdf")
ACCEPTED = "--data takes text files, and JSON Lines with a text field"


def check_data_file(path: Path) -> None:
    if not path.exists():
        raise UserError(f"{path}: no such file")
    if not path.is_file():
        raise UserError(f"{path} is not a file. {ACCEPTED}.")
    if path.suffix.lower() in OTHER_FORMATS:
        raise UserError(f"{path}: cannot read {path.suffix} files. {ACCEPTED}.")


def read_documents(path: Path) -> Iterator[Iterator[str]]:
    """A text file is one document, and so is each record of a JSON Lines file."""
    check_data_file(path)
    if not holds_records(path):
        yield in_pieces(line for _, line in numbered_lines(path))
        return
    for number, line in numbered_lines(path):
        if line.strip():
            text = text_of_record(line, f"{path}, line {number}")
            yield in_pieces(text.replace("\r\n", "\n").splitlines(keepends=True))


def holds_records(path: Path) -> bool:
    """By its suffix, or by its first line: records must never be learned as prose."""
    if path.suffix.lower() in JSON_SUFFIXES:
        return True
    first = next((line for _, line in numbered_lines(path) if line.strip()), "")
    try:
        return bool(text_of_record(first, ""))
    except UserError:
        return False


def encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        mark = file.read(4)
    if mark in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    return "utf-16" if mark[:2] in (codecs.BOM_LE, codecs.BOM_BE) else "utf-8"


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Lines with ``\\n`` ends and no byte-order marks."""
    encoding = encoding_of(path)
    # A bad byte becomes a lone surrogate here, so that its line can be named below.
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        number = 0
        try:
            while line := file.readline(LONGEST_LINE + 1):
                number += 1
                where = f"{path}, line {number}"
                if len(line.removesuffix("\n")) > LONGEST_LINE:
                    raise UserError(f"{where}: over {LONGEST_LINE:,} characters long")
                if "\0" in line:
                    cause = "has a NUL, as binary files and UTF-16 without its mark do"
                    raise UserError(f"{where}: {cause}. Save it as UTF-8 text.")
                if not is_unicode(line):
                    raise UserError(f"{where}: not {encoding} text. Save it as UTF-8.")
                yield number, line.removeprefix("\ufeff")  # `cat` leaves them inside
        except UnicodeDecodeError as error:
            cause = f"not {encoding} text ({error.reason})"
            raise UserError(f"{path}, after line {number}: {cause}") from error


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def text_of_record(line: str, where: str) -> str:
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is too large or too deep")
        raise UserError(
            f"{where}: not valid JSON ({cause}). Each line must be one whole object."
        ) from error
    if not isinstance(record, dict):
        raise UserError(f'{where}: needs an object such as {{"text": "..."}}')
    names = [name for name in record if name.strip().lower() == "text"]
    if "text" not in record and len(names) != 1:
        found = ", ".join(map(repr, list(record)[:10])) or "none"
        raise UserError(f'{where}: needs one "text" field (its fields: {found})')
    text = record["text" if "text" in record else names[0]]
    if not isinstance(text, str):
        raise UserError(f'{where}: "text" must be a string, not {json.dumps(text):.40}')
    if not is_unicode(text):
        raise UserError(f'{where}: "text" holds half of a surrogate pair')
    return text


def in_pieces(lines: Iterable[str]) -> Iterator[str]:
    """The text without blank space at its ends, cut where words already part."""
    text, started = "", False
    for line in lines:
        started = started or bool(line.strip())
        text += line if started else ""
        while len(text) > PIECE_LENGTH and text[PIECE_LENGTH:].strip():
            cut = text.rfind(" ", 1, PIECE_LENGTH)
            cut = cut if cut > 0 else PIECE_LENGTH
            yield text[:cut]
            text = text[cut:]
    if text.strip():
        yield text.rstrip()
