"""A Hugging Face tokenizer as a codec, with its chat template."""

import hashlib
import json
import re
from datetime import date
from os.path import commonprefix
from pathlib import Path
from typing import Any

from ..errors import UserError, explaining
from ..hub import download_files
from ..nodes import once_per_node
from ..packages import check_packages
from ..text.documents import Dialogue
from ..text.tokens import CONTEXT, Codec

# Noncharacters, which Unicode keeps out of real text.
REPLY_MARK = "\ufdd0"
NAME_MARK = "\ufdd1"


def open_tokenizer(name: str) -> Any:
    check_packages(["transformers>=5.27"], "--tokenizer")
    from transformers import AutoTokenizer

    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = once_per_node(lambda: download_files(name, "--tokenizer", []))
    with explaining(f"--tokenizer {name} cannot be read"):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def tokenizer_codec(tokenizer: Any, name: object, size: int | None = None) -> Codec:
    """``size`` is the model's vocabulary, if it has one already."""
    size = size or max(tokenizer.get_vocab().values()) + 1
    # Without its files, transformers makes a tokenizer that knows no words.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise UserError(f"{name} has no tokenizer files")
    if tokenizer.eos_token_id is None:
        raise UserError(f"{name}: the tokenizer has no end token (eos_token)")

    def checked(ids: list[int]) -> list[int]:
        if (top := max(ids, default=0)) >= size:
            cause = f"token {top}, and the model has only {size}"
            raise UserError(f"{name}: the tokenizer gives {cause}")
        return ids

    def encode(texts: list[str]) -> list[list[int]]:
        # "<|endoftext|>" in the user's text stays text.
        options = {"add_special_tokens": False, "split_special_tokens": True}
        return list(map(checked, tokenizer(texts, verbose=False, **options).input_ids))

    chat = ChatEncoder(tokenizer, name)

    def encode_chat(dialogue: Dialogue) -> list[int]:
        pairs = chat.encode(dialogue)
        checked([token for token, _ in pairs])
        return [token if learned else token | CONTEXT for token, learned in pairs]

    first = tokenizer("a").input_ids[:1]
    start = checked(first if first == [tokenizer.bos_token_id] else [])
    (end,) = checked([tokenizer.eos_token_id])
    facts = sorted(tokenizer.get_vocab().items()), start, end, tokenizer.chat_template
    digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:12]
    label = f"{len(tokenizer):,} tokens with checksum {digest}"
    added = tokenizer.added_tokens_decoder.items()
    markers = [i for i, t in added if t.content in str(tokenizer.chat_template)]
    basics = label, size, encode, tokenizer.decode, (*start,), end, encode_chat
    return Codec(*basics, stops=(end,), markers=(*markers,))


def common_start(one: str, other: str) -> int:
    return len(commonprefix([one, other]))  # noqa: RUF071  (these are not paths)


class ChatEncoder:
    """Tokenises a chat as the template prints it, and finds the replies in that."""

    def __init__(self, tokenizer: Any, name: object) -> None:
        self.tokenizer, self.name = tokenizer, name
        added = tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special}
        self.special = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def render(self, turns: list[dict[str, str]], where: str) -> str:
        with explaining(f"{where}: the chat template refuses it"):
            return self.tokenizer.apply_chat_template(
                turns,
                tokenize=False,
                # Some templates print the date, and a resume needs the same tokens.
                strftime_now=date(2025, 1, 1).strftime,
            )

    def reply_spans(
        self, turns: list[dict[str, str]], text: str, dialogue: Dialogue
    ) -> list[tuple[int, int, int]]:
        """Where each reply starts and ends, and where what closes its turn ends.

        A reply is what changes when it is swapped for a mark. That also holds for
        templates that trim it, or that print earlier turns in another way.
        """
        spans = []
        for at, turn in enumerate(turns):
            if turn["role"] != "assistant" or at < dialogue.context:
                continue
            marked = [*turns[:at], turn | {"content": REPLY_MARK}]
            closing = self.render(marked, dialogue.where).partition(REPLY_MARK)[2]
            swapped = self.render(marked + turns[at + 1 :], dialogue.where)
            before, found, after = swapped.partition(REPLY_MARK)
            if not found:
                raise UserError(f"{dialogue.where}: the chat template omits a reply")
            end = len(text) - common_start(after[::-1], text[::-1])
            closed = end + common_start(closing, text[end:])
            spans.append((common_start(before, text), end, closed))
        return spans

    def encode(self, dialogue: Dialogue) -> list[tuple[int, bool]]:
        """Each token, and whether it belongs to a reply."""
        if not self.tokenizer.chat_template or not self.tokenizer.is_fast:
            raise UserError(
                f'{dialogue.where}: "messages" need a chat template and a '
                f"tokenizer.json, and {self.name} lacks one. Use a chat model, or "
                'records of "prompt" and "completion".'
            )

        def as_text(content: str) -> str:
            """Tokenising stops at the mark, so a special token's name stays text."""
            content = content.replace(REPLY_MARK, "").replace(NAME_MARK, "")
            return self.special.sub(lambda m: m[0][0] + NAME_MARK + m[0][1:], content)

        turns = [
            turn | {"content": as_text(turn["content"])} for turn in dialogue.turns
        ]
        text = self.render(turns, dialogue.where)
        spans, pairs, shift = self.reply_spans(turns, text, dialogue), [], 0
        options = {"add_special_tokens": False, "return_offsets_mapping": True}
        for part in text.split(NAME_MARK):
            found = self.tokenizer(part, verbose=False, **options)
            for token, place in zip(found.input_ids, found.offset_mapping, strict=True):
                left, right = place[0] + shift, place[1] + shift
                learned = any(
                    right > start and (left < end or right <= closed)
                    for start, end, closed in spans
                )
                pairs.append((token, learned))
            shift += len(part) + 1
        return pairs
