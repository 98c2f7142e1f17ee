"""Listening to PyTorch's functions without changing what they do."""

import functools
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..events import WatcherFailed
from .channel import Channel
from .internals import unobserved

Listener = Callable[..., object]


class Hooks:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.this_thread = threading.local()

    def safely(self, listener: Listener) -> Callable[..., None]:
        """A listener that the script cannot notice, even if it fails."""

        def listen(*args: Any, **kwargs: Any) -> None:
            if torch.compiler.is_compiling() or vars(self.this_thread).get("busy"):
                return
            self.this_thread.busy = True
            try:
                with unobserved():
                    listener(*args, **kwargs)
            except Exception as error:
                last = traceback.extract_tb(error.__traceback__)[-1]
                place = f"{Path(last.filename).name}:{last.lineno}"
                self.channel.send_once(place, WatcherFailed(f"{error!r} at {place}"))
            finally:
                self.this_thread.busy = False

        return listen

    def wrap(
        self,
        owner: object,
        name: str,
        before: Listener | None = None,
        after: Listener | None = None,
    ) -> None:
        """Both listeners get the call's arguments. ``after`` runs only on success."""
        original = getattr(owner, name)
        first, last = (self.safely(one) if one else None for one in (before, after))

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if first:
                first(*args, **kwargs)
            result = original(*args, **kwargs)
            if last:
                last(*args, **kwargs)
            return result

        setattr(owner, name, wrapper)
