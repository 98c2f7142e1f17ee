"""The one exception that is reported without a traceback."""


class UserError(Exception):
    """A mistake in a command or its input. The message names the cause."""
