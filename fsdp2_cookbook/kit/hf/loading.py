"""Fills a sharded Hugging Face model from its checkpoint, or names what is missing."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from safetensors import safe_open
from torch import Tensor, nn

from ..errors import UserError
from ..nodes import node_index
from ..ranks import from_every_rank, leads_node, on_some_ranks, show
from ..run.shards import my_part
from .conversions import needs_conversion
from .lora import base_state
from .source import Source


def blocks_of(model: nn.Module) -> list[Any]:
    """The layers in the outermost ModuleLists, except any with an outside tie."""

    def layers(module: nn.Module) -> list[nn.Module]:
        if isinstance(module, nn.ModuleList):
            return [layer for layer in module if not isinstance(layer, nn.ModuleList)]
        return [layer for child in module.children() for layer in layers(child)]

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(
            id(p) for _, p in module.named_parameters(remove_duplicate=False)
        )

    everywhere = uses(model)
    return [
        layer
        for layer in layers(model)
        if list(layer.children())
        and uses(layer)
        and all(count == everywhere[key] for key, count in uses(layer).items())
    ]


def tied_names(model: nn.Module) -> list[list[str]]:
    """For each distinct tensor of the state dict, all the names that it has."""
    names = defaultdict(list)
    for name, tensor in base_state(model).items():
        names[id(tensor)].append(name)
    return list(names.values())


def stored_keys(names: Iterable[str], source: Source, prefix: str) -> list[str]:
    """The keys that hold a tensor. A file may add or leave off the model's prefix."""
    found = []
    for name in names:
        spellings = name, name.removeprefix(f"{prefix}."), f"{prefix}.{name}"
        found += [key for key in spellings if key in source.stored][:1]
    return found


def unused_keys(model: Any, source: Source) -> set[str]:
    used = stored_keys(base_state(model), source, model.base_model_prefix)
    return source.stored.keys() - set(used)


def name_some(names: Collection[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(sorted(names)[:5]) + more


def refuse_unfilled(source: Source, missing: Collection[str]) -> None:
    if missing:
        raise UserError(f"{source.folder} has no weights for {name_some(missing)}")


def refuse_shape(key: str, stored: Iterable[int], wanted: Iterable[int]) -> None:
    if tuple(stored) != tuple(wanted):
        shapes = f"{tuple(stored)} in the file, but {tuple(wanted)} by config.json"
        raise UserError(f"{key} has the shape {shapes}")


def refuse_broken_tie(first: str, second: str) -> None:
    raise UserError(
        f"config.json ties {first} to {second}, but the checkpoint holds different "
        'values for them. To keep both, set "tie_word_embeddings": false.'
    )


@torch.no_grad()
def load_pretrained(
    model: Any, source: Source, device: torch.device, offload: bool = False
) -> None:
    """Allocate a sharded model from ``build_on_meta`` on ``device``, and fill it."""
    buffers, ties = dict(model.named_buffers(remove_duplicate=False)), tied_names(model)
    model.to_empty(device="cpu" if offload else device)
    assert tied_names(model) == ties, "to_empty changed which weights are tied"
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, buffer.to(device))

    unused = unused_keys(model, source)
    if any(tensor.file.suffix == ".bin" for tensor in source.stored.values()):
        broadcast_on_each_node(model, source, device, "it is a .bin checkpoint")
    elif needs_conversion(model, source.stored, unused):
        broadcast_on_each_node(model, source, device, "transformers converts its keys")
    else:
        on_some_ranks(True, lambda: read_own_rows(model, source))
        warn_of_unused(model, unused)


def warn_of_unused(model: Any, keys: Iterable[str]) -> None:
    expected = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    unused = [key for key in keys if not any(re.search(p, key) for p in expected)]
    if unused:
        show(f"warning: not in the model, so not exported: {name_some(unused)}")


@torch.no_grad()
def read_own_rows(model: Any, source: Source) -> None:
    def read(key: str, rows: Any) -> Tensor:
        # Opened for each tensor, so that its pages are unmapped as we go.
        with safe_open(source.stored[key].file, "pt") as file:
            return file.get_tensor(key) if rows is ... else file.get_slice(key)[rows]

    prefix, state = model.base_model_prefix, base_state(model)
    keys = {names[0]: stored_keys(names, source, prefix) for names in tied_names(model)}
    refuse_unfilled(source, [name for name in keys if not keys[name]])
    for name in keys:
        for key in keys[name]:
            refuse_shape(key, source.stored[key].shape, state[name].shape)
    for name, (key, *twins) in keys.items():
        local, rows = my_part(state[name])
        if local.numel():
            local.copy_(read(key, rows))
            for twin in twins:
                if not torch.equal(local, read(twin, rows).to(local)):
                    refuse_broken_tie(key, twin)


def broadcast_on_each_node(
    model: Any, source: Source, device: torch.device, why: str
) -> None:
    """The slower way: a node's first rank holds one copy, in the file's own dtype."""
    show(f"Loading the slower way, through one host copy on each node: {why}.")
    state, ties = base_state(model), tied_names(model)

    def load() -> dict[str, Tensor]:
        dtypes = {t.dtype for t in source.stored.values() if t.dtype.is_floating_point}
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # its report is turned into ours
        loaded, report = source.read(
            transformers.AutoModelForCausalLM,
            dtype=dtypes.pop() if len(dtypes) == 1 else torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        transformers.logging.set_verbosity(verbosity)
        refuse_unfilled(source, report["missing_keys"])
        for mismatch in report["mismatched_keys"]:
            refuse_shape(*mismatch)
        warn_of_unused(model, report["unexpected_keys"])
        weights = loaded.state_dict()
        for name, *twins in ties:
            for twin in twins:
                if not torch.equal(weights[name], weights[twin]):
                    refuse_broken_tie(name, twin)
        return {names[0]: weights[names[0]] for names in ties}

    weights = on_some_ranks(leads_node(), load) or {}
    nodes = from_every_rank(node_index())
    members = [
        [r for r, n in enumerate(nodes) if n == node] for node in sorted({*nodes})
    ]
    group, _ = dist.new_subgroups_by_enumeration(members)
    leader = dist.get_rank() - int(os.environ["LOCAL_RANK"])
    for name, *_ in ties:
        full = torch.empty(state[name].shape, dtype=state[name].dtype, device=device)
        if leads_node():
            full.copy_(weights.pop(name))
        dist.broadcast(full, leader, group)
        local, rows = my_part(state[name])
        local.copy_(full[rows])
    dist.destroy_process_group(group)
