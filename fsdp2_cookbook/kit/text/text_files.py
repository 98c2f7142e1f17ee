"""Decodes a text file as people save it: gzipped or not, in any marked encoding."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import UserError

LONGEST_RECORD = 16_000_000  # characters; also the limit for a line of plain text


@contextmanager
def unzipped(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        zipped = file.peek(2)[:2] == b"\x1f\x8b"
        try:
            yield gzip.GzipFile(fileobj=file) if zipped else file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(f"{path}: a damaged gzip file ({error})") from error


def encoding_of(mark: bytes) -> str:
    if mark[:4] in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    return "utf-16" if mark[:2] in (codecs.BOM_LE, codecs.BOM_BE) else "utf-8"


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def numbered_parts(path: Path, longest: int) -> Iterator[tuple[int, str]]:
    """Lines with ``\\n`` ends. One over ``longest`` comes in parts of one number."""
    with unzipped(path) as raw:
        encoding = encoding_of(raw.peek(4))
        # A bad byte becomes a lone surrogate here, so that its line can be named below.
        file = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
        number, at_start = 1, True
        try:
            while part := file.readline(longest):
                if "\0" in part:
                    cause = "has a NUL, as binary files and UTF-16 without its mark do"
                    raise UserError(
                        f"{path}, line {number}: {cause}. Save it as UTF-8."
                    )
                if not is_unicode(part):
                    cause = f"not {encoding} text. Save it as UTF-8."
                    raise UserError(f"{path}, line {number}: {cause}")
                # `cat` leaves byte-order marks inside a file.
                yield number, part.removeprefix("\ufeff") if at_start else part
                at_start = part.endswith("\n")
                number += at_start
        except UnicodeDecodeError as error:
            cause = f"not {encoding} text ({error.reason})"
            raise UserError(f"{path}, line {number} or later: {cause}") from error


def refuse_if_too_long(length: int, where: str) -> None:
    if length > LONGEST_RECORD:
        limit = f"{LONGEST_RECORD:,} characters, the limit for one line or record"
        raise UserError(f"{where}: over {limit}")


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    for number, line in numbered_parts(path, LONGEST_RECORD + 2):
        if len(line) > LONGEST_RECORD:
            refuse_if_too_long(len(line.removesuffix("\n")), f"{path}, line {number}")
        yield number, line


def first_line(path: Path) -> str:
    """The start of the first line that is not blank."""
    parts = numbered_parts(path, 1_000_000)
    return next((part.strip() for _, part in parts if part.strip()), "")
