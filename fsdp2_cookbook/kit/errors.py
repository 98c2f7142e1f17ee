"""The one exception that is reported without a traceback."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake in a command or its input. The message names the cause."""


def in_brief(error: object, width: int = 400) -> str:
    """A library's message on one line, cut at a word."""
    return textwrap.shorten(str(error), width)


@contextmanager
def explaining(failure: str) -> Iterator[None]:
    """Turn a library's complaint about the user's files into one message."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = in_brief(error)
        if "trust_remote_code" in str(error):
            reason = (
                "it needs code of its own. Read that, then pass --trust-remote-code."
            )
        raise UserError(f"{failure}: {reason}") from error
