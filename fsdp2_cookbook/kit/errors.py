"""The one exception that is reported without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake in a command or its input. The message names the cause."""


@contextmanager
def explaining(failure: str) -> Iterator[None]:
    """Turn a library's complaint about the user's files into one message."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split()[:50])
        if "trust_remote_code" in str(error):
            reason = (
                "it needs code of its own. Read that, then pass --trust-remote-code."
            )
        raise UserError(f"{failure}: {reason}") from error
