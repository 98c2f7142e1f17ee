"""Finds where a template printed each part of a chat, and which parts it left out.

A numbered mark goes at the end of each part, and the chat is printed once more. Marks
are digits, which survive trimming, JSON escapes and changes of case.
"""

import re
from bisect import bisect_right
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import accumulate
from os.path import commonprefix

from ..text.messages import REASONING_FIELDS, Message, reasoning_of

STAMP = "8041739506241"
MARK = re.compile(STAMP + "([0-9]{8})")
TAG = re.compile(r"<<[^<>\s]+>>|<[^<>\s=]{1,40}>|\[/?[a-z]?[A-Z][A-Z_]{2,30}\]")
# Templates look for these in a message, so a mark must not come after or between them.
CONTROLS = re.compile(r"</?think>|/(no_?)?think")
LAST_CONTROL = re.compile(r"(</\w+>|/(no_?)?think)$")
WHOLE = {
    "system": "the system prompt",
    "tool": "a tool's reply",
    "assistant": "a reply's text",
}


@dataclass(frozen=True)
class Part:
    turn: int
    kind: str  # as a warning names it
    text: str  # up to its mark


def marked_messages(messages: list[Message]) -> tuple[list[Message], list[Part]]:
    """A mark's number is the index of its part."""
    marked, parts = [], []

    def mark(text: str, kind: str) -> str:
        body = text.rstrip()
        if control := LAST_CONTROL.search(body, max(len(body) - 64, 0)):
            kind = "reasoning" if control[0] == "</think>" else kind
            body = body[: control.start()].rstrip()
        parts.append(Part(len(marked), kind, body))
        return f"{body}{STAMP}{len(parts) - 1:08}{text[len(body) :]}"

    for message in map(dict, messages):
        role, content = message["role"], message.get("content", "")
        if (reasoning := reasoning_of(message)).strip():
            fields = message.keys() & REASONING_FIELDS
            message |= dict.fromkeys(fields, mark(reasoning, "reasoning"))
        if role in ("user", "tool") or CONTROLS.sub("", content).strip():
            message["content"] = mark(content, WHOLE.get(role, f"a {role:.20} message"))
        if "tool_calls" in message:
            message["tool_calls"] = [dict(call) for call in message["tool_calls"]]
            for call in message["tool_calls"]:
                name = mark(call["function"]["name"], "a tool call")
                call["function"] = call["function"] | {"name": name}
        marked.append(message)
    return marked, parts


def places_of_marks(marked: str, text: str) -> dict[int, list[int]]:
    """Where in ``text`` each mark of ``marked`` would be."""
    pieces = MARK.split(marked)
    between, numbers = pieces[::2], pieces[1::2]
    offsets = list(accumulate(map(len, between[:-1])))
    if (unmarked := "".join(between)) != text:  # the template reacted to a mark
        offsets = moved(offsets, unmarked, text)
    places: dict[int, list[int]] = {}
    for number, offset in zip(numbers, offsets, strict=True):
        places.setdefault(int(number), []).append(offset)
    return places


def moved(offsets: list[int], old: str, new: str) -> list[int]:
    """The offsets in ``new`` that match these in ``old``, by a diff of their words."""
    words = [re.findall(r"\w+|\W", text) for text in (old, new)]
    old_at, new_at = ([0, *accumulate(map(len, some))] for some in words)
    blocks = [(0, 0, 0), *SequenceMatcher(None, *words).get_matching_blocks()]
    starts = [old_at[first] for first, _, _ in blocks]
    found = []
    for offset in offsets:
        a, b, size = blocks[max(bisect_right(starts, offset - 1) - 1, 0)]
        found.append(min(new_at[b] + offset - old_at[a], new_at[b + size]))
    return found


def left_out(parts: list[Part], places: dict[int, list[int]], text: str) -> list[str]:
    """The kinds of part that are missing from ``text``, in whole or in part."""
    kinds, offsets = [], sorted(offset for some in places.values() for offset in some)
    for number, part in enumerate(parts):
        if number not in places:
            kinds += [part.kind] if part.text else []
            continue
        end = places[number][0]
        if not text.endswith(part.text.lstrip(), 0, end):
            earlier = bisect_right(offsets, end - 1)
            printed = text[offsets[earlier - 1] if earlier else 0 : end]
            if not has_words(printed, part.text):
                is_inline = "</think>" in part.text
                kinds.append("reasoning" if is_inline else f"part of {part.kind}")
    return kinds


def has_words(printed: str, given: str) -> bool:
    """Whether the words are there in order, whatever became of the text between."""
    at, printed = 0, printed.casefold()
    for word in re.findall(r"\w+", TAG.sub(" ", CONTROLS.sub(" ", given)).casefold()):
        if (at := printed.find(word, at)) < 0:
            return False
        at += len(word)
    return True


def matched(expected: str, text: str, at: int = 0) -> int:
    """How much of ``expected`` is in ``text`` at that place, but never half a tag."""
    length = len(commonprefix([expected, text[at : at + len(expected)]]))  # noqa: RUF071
    for tag in TAG.finditer(expected) if length < len(expected) else ():
        if tag.start() < length < tag.end():
            return tag.start()
    return length
