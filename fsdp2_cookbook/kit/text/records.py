"""Streams the records of JSON, CSV, Parquet and Arrow files, each with its place."""

import csv
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..errors import UserError, in_brief
from ..packages import check_packages
from .text_files import (
    LONGEST_RECORD,
    first_line,
    numbered_lines,
    numbered_parts,
    refuse_if_too_long,
    unzipped,
)

Records = Iterator[tuple[str, Any]]
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
RECORD_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet", ".arrow")
BLANK_SPACE = re.compile(r"\s*")


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def plain_name(field: str) -> str:
    return field.strip().lower()


def read_records(path: Path, fields: Collection[str]) -> Records | None:
    """None for plain text. ``fields`` are the names that matter, in lower case."""
    suffix = format_of(path)
    if suffix in (".parquet", ".arrow"):
        return table_records(path, fields)
    if suffix in (".csv", ".tsv"):
        return csv_records(path, fields)
    first = first_line(path)
    if suffix in JSON_SUFFIXES:
        spans_lines = first[:1] == "[" or first == "{"
        return json_values(path) if spans_lines else json_lines(path)
    try:  # whatever the file's name, records must never be learned as prose
        is_record = any(plain_name(name) in fields for name in {**json.loads(first)})
    except (ValueError, TypeError, RecursionError):
        is_record = False
    return json_lines(path) if is_record else None


def not_json(where: str, error: Exception) -> UserError:
    cause = getattr(error, "msg", "it is too large or too deep").removesuffix(" at")
    return UserError(f"{where}: not valid JSON ({cause})")


def json_lines(path: Path) -> Records:
    for number, line in numbered_lines(path):
        if line.strip():
            where = f"{path}, line {number}"
            try:
                yield where, json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                raise not_json(where, error) from error


class JsonStream:
    """A window on a file of JSON, which may be one line of any length."""

    def __init__(self, path: Path) -> None:
        self.path, self.parts = path, numbered_parts(path, 65_536)
        self.text, self.at, self.line = "", 0, 1

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def read_more(self) -> bool:
        """At least double what is unread, so that a long record takes linear time."""
        pieces, added = [self.text[self.at :]], 0
        for _, part in self.parts:
            pieces.append(part)
            if (added := added + len(part)) > max(len(pieces[0]), 65_536):
                break
        self.text, self.at = "".join(pieces), 0
        return added > 0

    def move_to(self, place: int) -> None:
        self.line += self.text.count("\n", self.at, place)
        self.at = place

    def peek(self) -> str:
        """The next character that is not blank, or none at the end."""
        while True:
            blank: Any = BLANK_SPACE.match(self.text, self.at)
            self.move_to(blank.end())
            if self.at < len(self.text) or not self.read_more():
                return self.text[self.at : self.at + 1]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self.at += 1
        return found

    def record(self, number: int) -> tuple[str, Any]:
        self.peek()
        where = f"{self.where} (record {number})"
        while True:
            try:
                value, end = json.JSONDecoder(strict=False).raw_decode(
                    self.text, self.at
                )
                break
            except json.JSONDecodeError as error:
                near_end = len(self.text) - error.pos < 16
                if not near_end and "Unterminated" not in error.msg:
                    raise not_json(where, error) from error
                refuse_if_too_long(len(self.text) - self.at, where)
                if not self.read_more():
                    raise not_json(where, error) from error
            except (ValueError, RecursionError) as error:
                raise not_json(where, error) from error
        refuse_if_too_long(end - self.at, where)
        self.move_to(end)
        return where, value


def json_values(path: Path) -> Records:
    """The items of an array, or objects that span lines, as ``jq`` prints them."""
    stream, numbers = JsonStream(path), itertools.count(1)
    while stream.peek():
        if not stream.take("["):
            yield stream.record(next(numbers))
            continue
        while not stream.take("]"):
            yield stream.record(next(numbers))
            if not stream.take(",") and stream.peek() != "]":
                raise UserError(f"{stream.where}: not valid JSON (needs , or ] here)")


def separator_of(header: str, fields: Collection[str]) -> str:
    """The one that reveals a known column. A single column has none."""

    def merit(separator: str) -> tuple[int, int]:
        names = [plain_name(name).strip('"') for name in header.split(separator)]
        return sum(name in fields for name in names), len(names)

    best = max(",;\t|", key=merit)
    return best if best in header else "\x1f"


def csv_records(path: Path, fields: Collection[str]) -> Records:
    lines = itertools.dropwhile(lambda line: not line[1].strip(), numbered_lines(path))
    number, header = next(lines, (0, ""))
    if hint := re.fullmatch(r"sep=(.)\n", header):  # Excel's way to name a separator
        number, header = next(lines, (0, ""))
    csv.field_size_limit(LONGEST_RECORD)
    rows = csv.reader(
        itertools.chain([header], (line for _, line in lines)),
        delimiter=hint[1] if hint else separator_of(header, fields),
        strict=True,
    )
    where = f"{path}, line {number}"
    try:
        names = next(rows)
        if twice := [
            n for n in names if plain_name(n) in fields and names.count(n) > 1
        ]:
            raise UserError(f"{where}: two columns are called {twice[0]!r}")
        where = f"{path}, line {number + rows.line_num}"
        for row in rows:
            if any(cell.strip() for cell in row):
                if len(row) < len(names) or any(row[len(names) :]):
                    counts = f"{len(row)} fields, and the header has {len(names)}"
                    raise UserError(f"{where}: {counts}. Is a quote missing?")
                yield where, dict(zip(names, row, strict=False))
            where = f"{path}, line {number + rows.line_num}"
    except csv.Error as error:
        if "field limit" in str(error):
            refuse_if_too_long(LONGEST_RECORD + 1, where)
        raise UserError(
            f"{where}: not valid CSV ({error}). Check its quotes."
        ) from error


def table_records(path: Path, fields: Collection[str]) -> Records:
    check_packages(["pyarrow"], f"reading {path}")
    import pyarrow.ipc
    import pyarrow.parquet

    number = 0
    with ExitStack() as stack:
        file = stack.enter_context(unzipped(path))
        if path.suffix.lower() == ".gz":  # Parquet is read from its end
            zipped, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(zipped, file)
            file.seek(0)
        try:
            if format_of(path) == ".arrow":
                batches = pyarrow.ipc.open_stream(file)
            else:
                table = pyarrow.parquet.ParquetFile(
                    file, buffer_size=1 << 20, pre_buffer=False
                )
                names = [n for n in table.schema_arrow.names if plain_name(n) in fields]
                batches = table.iter_batches(
                    64, columns=names or None, use_threads=False
                )
            for batch in batches:
                names = [n for n in batch.schema.names if plain_name(n) in fields]
                for record in batch.select(names or batch.schema.names).to_pylist():
                    number += 1
                    yield f"{path}, row {number}", record
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            cause = in_brief(error)
            raise UserError(
                f"{path}, row {number + 1}: unreadable ({cause})"
            ) from error
