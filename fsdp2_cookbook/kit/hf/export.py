"""Exports a sharded model as a folder like the one that it was loaded from."""

import itertools
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ..ranks import show
from ..run.export import LARGEST_FILE, export_tensors
from ..run.shards import gathered
from .conversions import as_stored, needs_conversion
from .loading import stored_keys, tied_names, unused_keys
from .lora import base_state, merged_weight
from .source import Source, build_on_meta


def layer_of(names: list[str]) -> str:
    """``model.layers.3`` for anything in that layer. A conversion stays inside one."""
    return re.sub(r"(\.\d+)\..*", r"\1", names[0])


def under_source_names(
    twin: Any, source: Source, convert: bool, fetch: Callable[[str], Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Each tensor once, fetched only when its turn comes."""

    def key_of(names: list[str]) -> str:
        return [*stored_keys(names, source, twin.base_model_prefix), *names][0]

    if not convert:
        for names in tied_names(twin):
            yield key_of(names), fetch(names[0])
        return
    for _, layer in itertools.groupby(tied_names(twin), layer_of):
        tensors = as_stored(twin, {names[0]: fetch(names[0]) for names in layer})
        for name, tensor in tensors.items():
            yield key_of([name]), tensor


def export_pretrained(
    model: Any,
    source: Source,
    folder: Path,
    dtype: torch.dtype | None = None,
    largest: int = LARGEST_FILE,
) -> None:
    """Keep the source's key names and, without ``dtype``, each tensor's own dtype."""
    twin = build_on_meta(source)
    shapes, state = twin.state_dict(), base_state(model)
    convert = needs_conversion(twin, source.stored, unused_keys(twin, source))
    floats = [t for t in source.stored.values() if t.dtype.is_floating_point]
    usual = dtype or max(floats, key=lambda t: torch.Size(t.shape).numel()).dtype

    layout = {}
    for key, tensor in under_source_names(twin, source, convert, shapes.__getitem__):
        kept = source.stored[key].dtype if key in source.stored and not dtype else usual
        kept = kept if tensor.is_floating_point() else tensor.dtype
        layout[key] = torch.empty(tensor.shape, dtype=kept, device="meta")
    if renamed := layout.keys() - source.stored.keys():
        show(
            f"warning: {len(renamed)} keys take transformers' names, as {min(renamed)}"
        )

    def add_files(into: Path) -> None:
        config = source.read(transformers.AutoConfig)
        for part in (config, config.get_text_config()):
            part.dtype = usual
        config.save_pretrained(into)
        source.read(transformers.AutoTokenizer).save_pretrained(into)
        for pattern in ["generation_config.json", *["*.py"] * source.remote_code]:
            for path in source.folder.glob(pattern):
                shutil.copyfile(path, into / path.name)

    def fetch(name: str) -> Tensor:
        tensor = merged_weight(model, name, state[name].detach())
        return gathered(tensor) if convert else tensor

    tensors = under_source_names(twin, source, convert, fetch)
    export_tensors(folder, layout, tensors, add_files, largest)
