"""Writes sharded weights as safetensors, holding one tensor at a time.

safetensors' own writer needs all of a file's tensors in memory at once.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .errors import UserError
from .ranks import on_some_ranks, wait_for_ranks

LARGEST_FILE = 5_000_000_000
SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def gathered(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def start_file(path: Path, layout: Mapping[str, Tensor]) -> dict[str, int]:
    """Write the header, and return where each tensor's bytes belong."""
    codes = {dtype: code for code, dtype in SAFETENSORS_DTYPES.items()}
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    # The widest dtype comes first, which keeps every tensor aligned.
    for name, tensor in sorted(layout.items(), key=lambda item: -item[1].itemsize):
        starts[name], end = end, end + tensor.nbytes
        header[name] = {
            "dtype": codes[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [starts[name], end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    return {name: 8 + len(text) + start for name, start in starts.items()}


def start_files(
    folder: Path, layout: Mapping[str, Tensor], largest: int
) -> dict[str, tuple[Path, int]]:
    """Start as many files as needed, with an index if there are several."""
    parts: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in layout.items():
        if parts[-1] and size + tensor.nbytes > largest:
            parts.append({})
            size = 0
        parts[-1][name] = tensor
        size += tensor.nbytes
    places: dict[str, tuple[Path, int]] = {}
    folder.mkdir()
    for number, part in enumerate(parts, 1):
        suffix = f"-{number:05}-of-{len(parts):05}" if len(parts) > 1 else ""
        path = folder / f"model{suffix}.safetensors"
        places |= {name: (path, at) for name, at in start_file(path, part).items()}
    if len(parts) > 1:
        index = {
            "metadata": {"total_size": sum(t.nbytes for t in layout.values())},
            "weight_map": {name: path.name for name, (path, _) in places.items()},
        }
        (folder / "model.safetensors.index.json").write_text(
            json.dumps(index, indent=2)
        )
    return places


def export_tensors(
    folder: Path,
    layout: Mapping[str, Tensor],
    tensors: Iterable[tuple[str, Tensor]],
    add_files: Callable[[Path], object],
    largest: int = LARGEST_FILE,
) -> None:
    """Every rank runs through ``tensors``, which gathers them, and rank 0 writes.

    ``layout`` holds a meta tensor for each, of the shape and dtype to be stored.
    """
    partial, writes = folder.with_suffix(".partial"), dist.get_rank() == 0
    places = on_some_ranks(writes, lambda: start_files(partial, layout, largest)) or {}
    for name, tensor in tensors:
        if writes:
            path, start = places.pop(name)
            assert tensor.shape == layout[name].shape, name
            stored = tensor.to(layout[name].dtype).contiguous().cpu()
            try:
                with path.open("r+b") as file:
                    file.seek(start)
                    file.write(stored.flatten().view(torch.uint8).numpy().data)
            except OSError as error:
                raise UserError(f"could not write {path}: {error}") from error
        wait_for_ranks()  # or GPU ranks would queue gathers until those time out
    assert not places, f"never written: {sorted(places)}"
    on_some_ranks(writes, lambda: (add_files(partial), partial.rename(folder)))


def export_model(model: nn.Module, folder: Path, config: Mapping[str, object]) -> None:
    """Export a model that has no tied weights, under its own names."""
    state = model.state_dict()
    export_tensors(
        folder,
        {
            n: torch.empty(t.shape, dtype=t.dtype, device="meta")
            for n, t in state.items()
        },
        ((name, gathered(tensor)) for name, tensor in state.items()),
        lambda into: (into / "config.json").write_text(json.dumps(config, indent=2)),
    )
