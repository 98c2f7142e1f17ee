"""The only use of transformers' private tables of renamed and regrouped weights."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)


@dataclass
class KeyMap:
    """What from_pretrained would do with each key of a checkpoint."""

    direct: dict[str, list[str]] = field(default_factory=dict)  # by the model's name
    converted: list[str] = field(default_factory=list)  # fused, split or transposed
    unused: list[str] = field(default_factory=list)

    def keys_of(self, names: Iterable[str]) -> list[str]:
        return [key for name in names for key in self.direct.get(name, [])]


def note_conversions(model: Any) -> None:
    """Call it before sharding: the tables go by class names, which FSDP2 changes."""
    rules = get_model_conversion_mapping(model)
    model.converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    model.renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]


def map_keys(model: Any, state: Mapping[str, Tensor], keys: Iterable[str]) -> KeyMap:
    """A file may use older names, and add or leave off the model's prefix."""
    found, place = KeyMap(), (model.base_model_prefix, dict(state))
    for key in sorted(keys, key=dot_natural_key):
        name, rule = rename_source_key(key, model.renamings, model.converters, *place)
        if name not in state:
            name, rule = rename_source_key(key, [], [], *place)
        if name not in state:
            found.unused.append(key)
        elif rule:
            found.converted.append(key)
        else:
            found.direct.setdefault(name, []).append(key)
    return found


def standard_spelling(model: Any, key: str) -> str:
    """The same for all the keys under which a file may store one tensor."""
    name, _ = rename_source_key(key, model.renamings, [])
    return name.removeprefix(f"{model.base_model_prefix}.")


def as_stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo the conversion, as save_pretrained does. ``model`` must be unsharded."""
    return revert_weight_conversion(model, tensors)
