"""Gives a tokenizer the chat template and the tokens that the flags ask for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any


def adapt_tokenizer(
    tokenizer: Any, chat_template: str | None, add_tokens: Sequence[str] = ()
) -> Any:
    """The same tokenizer, changed in place. New tokens follow its old ones."""
    if chat_template:
        tokenizer.chat_template = Path(chat_template).expanduser().read_text()
    tokenizer.add_tokens(list(add_tokens), special_tokens=True)
    return tokenizer
