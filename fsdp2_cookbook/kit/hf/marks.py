"""Finds where a template printed each part of a chat, and which parts it left out.

A numbered mark goes at the end of each part, and the chat is printed once more. Marks
are digits, which survive trimming, JSON escapes and changes of case.
"""

import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from os.path import commonprefix

from ..text.messages import REASONING_FIELDS, Message, reasoning_of

STAMP = "8041739506241"
MARK = re.compile(STAMP + "([0-9]{8})")
CALL = "a tool call"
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


@dataclass(frozen=True)
class Located:
    messages: list[Message]  # with their marks, each the index of a part
    parts: list[Part]
    places: dict[int, list[int]]  # where in the text each mark would be
    missing: set[int]  # the parts that the template left out
    has_prompts: bool  # whether the messages before the replies have marks too


# A template may react to a mark, as when it skips empty turns or looks a tool's name
# up. Then fewer parts get one.
CHOICES: list[Callable[[Part], bool]] = [
    lambda part: True,
    lambda part: bool(part.text) and part.kind not in (WHOLE["system"], CALL),
    lambda part: part.kind == WHOLE["assistant"],
]


def locate(
    messages: list[Message], text: str, render: Callable[[list[Message]], str]
) -> Located | None:
    """None if no choice of marks leaves the rest of the text as it is."""
    for choice in CHOICES:
        marked, parts = marked_messages(messages, choice)
        pieces = MARK.split(render(marked))
        between, numbers = pieces[::2], map(int, pieces[1::2])
        if "".join(between) == text:
            places: dict[int, list[int]] = {}
            for number, at in zip(numbers, accumulate(map(len, between)), strict=False):
                places.setdefault(number, []).append(at)
            missing = {
                number
                for number, part in enumerate(parts)
                if number not in places
                and (choice(part) or not has_words(text, part.text))
            }
            return Located(marked, parts, places, missing, choice is not CHOICES[-1])
    return None


def marked_messages(
    messages: list[Message], is_chosen: Callable[[Part], bool]
) -> tuple[list[Message], list[Part]]:
    marked: list[Message] = []
    parts: list[Part] = []

    def mark(text: str, kind: str) -> str:
        body = text.rstrip()
        if control := LAST_CONTROL.search(body, max(len(body) - 64, 0)):
            kind = "reasoning" if control[0] == "</think>" else kind
            body = body[: control.start()].rstrip()
        parts.append(Part(len(marked), kind, body))
        stamp = f"{STAMP}{len(parts) - 1:08}" if is_chosen(parts[-1]) else ""
        return body + stamp + text[len(body) :]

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
                name = mark(call["function"]["name"], CALL)
                call["function"] = call["function"] | {"name": name}
        marked.append(message)
    return marked, parts


def left_out(located: Located, text: str) -> list[str]:
    """The kinds of part that are missing from ``text``, in whole or in part."""
    places, kinds = located.places, []
    offsets = sorted(offset for some in places.values() for offset in some)
    for number, part in enumerate(located.parts):
        if number in located.missing and part.text:
            kinds.append(part.kind)
        if number not in places:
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
    there = text[at : at + len(expected)]
    length = len(commonprefix([expected, there]))  # noqa: RUF071  (not paths)
    for tag in TAG.finditer(expected) if length < len(expected) else ():
        if tag.start() < length < tag.end():
            return tag.start()
    return length
