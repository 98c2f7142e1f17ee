"""Reads each record as what it is: text, a prompt with its completion, or a chat."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import UserError
from .records import plain_name, read_records
from .text_files import is_unicode, numbered_lines, refuse_if_too_long

PIECE_LENGTH = 100_000  # tokenizers need far more memory than the text that they read
LONGEST_DIALOGUE = 2_000_000  # characters; it cannot be tokenised in pieces
DIALOGUE_FIELDS = ("messages", "prompt", "completion")


@dataclass(frozen=True)
class Reading:
    """The settings that decide which tokens a file gives."""

    seq_len: int
    text_field: str | None = None
    dialogues: bool = True  # whether prompts and chats are read, or only text
    record_form: str | None = None  # None: the first form that a record fits
    special_tokens: str = "text"  # or "parse": a special token's name is that token


@dataclass(frozen=True)
class PlainText:
    where: str
    pieces: Iterator[str]


@dataclass(frozen=True)
class Dialogue:
    where: str
    turns: list[dict[str, str]]  # each with a role and a content
    is_chat: bool  # else a bare prompt and its completion
    context: int = 0  # how many turns at the start are never learned


def read_documents(path: Path, reading: Reading) -> Iterator[PlainText | Dialogue]:
    """A text file is one document, and so is each record. Text comes in pieces."""
    text_field, dialogues = reading.text_field, reading.dialogues
    fields = [plain_name(text_field)] if text_field else ["text", *DIALOGUE_FIELDS]
    records = read_records(path, fields)
    if records is None:
        yield PlainText(str(path), in_pieces(line for _, line in numbered_lines(path)))
        return
    for where, record in records:
        if not isinstance(record, dict):
            raise UserError(f'{where}: needs an object such as {{"text": "..."}}')
        wanted = dialogues and not text_field
        if wanted and (dialogue := dialogue_of(record, where)):
            yield dialogue
            continue
        name = text_field or "text"
        if (text := field_of(record, name, where)) is None:
            others = ', "prompt" with "completion", or "messages"' * wanted
            found = [key for key in record if record[key] is not None][:10]
            raise UserError(
                f'{where}: needs a value for "{name}"{others}. It has '
                f"{', '.join(map(repr, found)) or 'none'}; --text-field names another."
            )
        yield PlainText(where, in_pieces([as_text(text, name, where)]))


def field_of(record: dict[str, Any], name: str, where: str) -> Any:
    if name in record:
        return record[name]
    names = [key for key in record if plain_name(key) == plain_name(name)]
    if len(names) > 1:
        raise UserError(
            f'{where}: both {names[0]!r} and {names[1]!r} could be "{name}"'
        )
    return record[names[0]] if names else None


def as_text(value: Any, name: str, where: str) -> str:
    if not isinstance(value, str):
        raise UserError(f'{where}: "{name}" must be a string, not {value!r:.40}')
    refuse_if_too_long(len(value), where)
    if not is_unicode(value):
        raise UserError(f'{where}: "{name}" holds half of a surrogate pair')
    return value.replace("\r\n", "\n").replace("\r", "\n")


def dialogue_of(record: dict[str, Any], where: str) -> Dialogue | None:
    messages, prompt, completion = (field_of(record, n, where) for n in DIALOGUE_FIELDS)
    if messages or (messages == [] and not field_of(record, "text", where)):
        dialogue = Dialogue(where, turns_of(messages, "messages", where), True)
    elif prompt is None or completion is None:
        return None
    elif not (prompt or completion) and field_of(record, "text", where):
        return None  # a table's empty cells
    elif isinstance(prompt, list):
        context = turns_of(prompt, "prompt", where)
        turns = context + turns_of(completion, "completion", where)
        dialogue = Dialogue(where, turns, True, len(context))
    else:
        asked = {"role": "user", "content": as_text(prompt, "prompt", where)}
        reply = as_text(completion, "completion", where)
        turns = [asked, {"role": "assistant", "content": reply}]
        dialogue = Dialogue(where, turns, False)
    if sum(len(turn["content"]) for turn in dialogue.turns) > LONGEST_DIALOGUE:
        limit = (
            f"{LONGEST_DIALOGUE:,} characters, the limit for a prompt or chat record"
        )
        raise UserError(f"{where}: over {limit}")
    return dialogue


def turns_of(messages: Any, name: str, where: str) -> list[dict[str, str]]:
    wrong = UserError(f'{where}: "{name}" must list objects with "role" and "content"')
    if isinstance(messages, str):  # as a CSV cell holds them
        try:
            messages = json.loads(messages, strict=False)
        except (ValueError, RecursionError):
            raise wrong from None
    if not isinstance(messages, list):
        raise wrong
    turns = []
    for message in messages:
        if not isinstance(message, dict):
            raise wrong
        if message.get("tool_calls"):
            raise UserError(f'{where}: write "tool_calls" into the content, as text')
        role, content = (field_of(message, key, where) for key in ("role", "content"))
        if role is None or content is None:
            raise wrong
        if isinstance(content, list):
            texts = [p.get("text") if isinstance(p, dict) else p for p in content]
            content = "".join(as_text(text, "content", where) for text in texts)
        role = plain_name(as_text(role, "role", where))
        turns.append({"role": role, "content": as_text(content, "content", where)})
    return turns


def in_pieces(lines: Iterable[str]) -> Iterator[str]:
    """The text without blank space at its ends, cut where words already part."""
    text = ""
    for line in lines:
        text += line if text else line.lstrip()
        if len(text) > PIECE_LENGTH and line.strip():
            first, end = 0, len(text.rstrip())
            while end - first > PIECE_LENGTH:
                cut = text.rfind(" ", first + 1, first + PIECE_LENGTH)
                cut = cut if cut > 0 else first + PIECE_LENGTH
                yield text[first:cut]
                first = cut
            text = text[first:]
    if text.strip():
        yield text.rstrip()
