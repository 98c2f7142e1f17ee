"""Work that one rank does for its whole node."""

import os
from collections.abc import Callable
from typing import Any

from .ranks import Result, from_every_rank, leads_node, on_some_ranks


def node_index() -> int:
    return int(os.environ.get("GROUP_RANK", "0"))


def once_per_node(work: Callable[[], Result]) -> Result:
    """Run ``work`` on each node's first rank; its small result goes to that node."""
    results = from_every_rank((node_index(), on_some_ranks(leads_node(), work)))
    mine: Any = next(result for node, result in results if node == node_index())
    return mine
