"""The only use of transformers' private tables of renamed and regrouped weights."""

from collections.abc import Collection
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, revert_weight_conversion


def note_conversions(model: Any) -> None:
    """Call it before sharding: the tables go by class names, which FSDP2 changes."""
    model.conversion_rules = get_model_conversion_mapping(model)


def needs_conversion(
    model: Any, keys: Collection[str], unused: Collection[str]
) -> bool:
    """Whether from_pretrained would rework a stored tensor, or rename an unused one."""
    return any(
        rule.rename_source_key(key)[1] is not None
        for rule in model.conversion_rules
        for key in (keys if isinstance(rule, WeightConverter) else unused)
    )


def as_stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo the conversion, as save_pretrained does. ``model`` must be unsharded."""
    return revert_weight_conversion(model, tensors)
