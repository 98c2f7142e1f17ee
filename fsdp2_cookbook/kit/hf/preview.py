"""``--preview``: records as they will be trained, from the tokenizer alone."""

from collections.abc import Sequence
from typing import NoReturn

from ..text.documents import Reading


def preview(
    count: int,
    data: Sequence[str],
    eval_data: Sequence[str],
    reading: Reading,
    model: str,
    remote_code: bool = False,
    chat_template: str | None = None,
    add_tokens: Sequence[str] = (),
) -> NoReturn:
    raise SystemExit("error: --preview is not implemented yet")
