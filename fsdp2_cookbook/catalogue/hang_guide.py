"""The runs that the guide to hangs shows: entries that hang, with a tool turned on."""

from dataclasses import replace
from importlib import metadata

from packaging.version import Version

from ..recipe_files import TROUBLESHOOTING
from .entries import Entry, find_entry

MISMATCH = "Detected mismatch between collectives on ranks"
# torch reads the variable on import, and forked ranks have that behind them.
DEBUG_DETAIL = """\
import os
import torch.distributed as dist
os.environ["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"
dist.set_debug_level_from_env()
"""


def with_prelude(name: str, suffix: str, prelude: str) -> Entry:
    entry = find_entry(name)
    return replace(entry, name=f"{name}+{suffix}", imports=prelude + entry.imports)


def shown_in_guide() -> dict[str, Entry]:
    dump_stacks = (TROUBLESHOOTING / "dump_stacks.py").read_text(encoding="utf-8")
    caught = with_prelude("branches_differ", "detail", DEBUG_DETAIL)
    return {
        "stacks": with_prelude("save_on_one_rank", "stacks", dump_stacks),
        "detail": replace(caught, message=MISMATCH, waits=()),
    }


def guide_entries() -> dict[str, Entry]:
    """Those that it shows, and one that it only tells of."""
    gather = with_prelude("gather_on_one_rank", "detail", DEBUG_DETAIL)
    if Version(metadata.version("torch")).release >= (2, 14):
        gather = replace(gather, message=MISMATCH, waits=())
    return shown_in_guide() | {"gather": gather}
