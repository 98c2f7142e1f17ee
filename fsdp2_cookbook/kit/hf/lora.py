"""LoRA adapters from PEFT on a sharded model: adding, starting, merging, exporting."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..errors import UserError
from ..packages import check_packages
from ..run.export import export_state
from ..run.shards import gathered, my_part
from .source import Source


def add_lora(
    model: Any, blocks: list[Any], rank: int, source: Source, bf16: bool
) -> None:
    """Freeze a model on the meta device, and adapt each linear layer of its blocks."""
    check_packages(["peft>=0.22"], "--lora-rank")
    from peft import LoraConfig, inject_adapter_in_model

    inside = {module for block in blocks for module in block.modules()}
    layers = {
        name: module
        for name, module in model.named_modules()
        if module in inside and isinstance(module, nn.Linear | Conv1D)
    }
    if not layers:
        raise UserError("--lora-rank: this model's blocks have no linear layer")
    stored = {t.dtype for t in source.stored.values() if t.dtype.is_floating_point}
    frozen = list(model.parameters())
    config = LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=list(layers),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
        task_type="CAUSAL_LM",
    )
    inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
    if bf16 and stored == {torch.bfloat16}:  # frozen weights need no fp32 master
        for weight in frozen:
            weight.data = weight.data.bfloat16()


def base_state(model: nn.Module) -> dict[str, Tensor]:
    """The state dict without adapters, under the names that it had before them."""
    return {
        name.replace(".base_layer.", "."): tensor
        for name, tensor in model.state_dict(keep_vars=True).items()
        if ".lora_" not in name
    }


def adapter_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: w for name, w in model.named_parameters() if ".lora_" in name}


@torch.no_grad()
def initialise_lora(model: nn.Module, seed: int) -> None:
    """As PEFT does, but from a whole tensor, so at any rank count alike."""
    generator = torch.Generator("cpu").manual_seed(seed)
    for name, weight in adapter_weights(model).items():
        whole, bound = torch.zeros(weight.shape, device="cpu"), weight.size(1) ** -0.5
        if ".lora_A." in name:
            whole.uniform_(-bound, bound, generator=generator)
        local, rows = my_part(weight)
        local.copy_(whole[rows])


@torch.no_grad()
def merged_weight(model: nn.Module, name: str, weight: Tensor) -> Tensor:
    """``weight`` plus its adapter's product, if it has one. It stays sharded."""
    path, _, kind = name.rpartition(".")
    layer: Any = model.get_submodule(path)
    if kind != "weight" or not hasattr(layer, "lora_A"):
        return weight
    right, left = (gathered(m["default"].weight) for m in (layer.lora_A, layer.lora_B))
    if layer.fan_in_fan_out:
        left, right = right.T, left.T
    merged = weight.to(torch.float32, copy=True)
    local, rows = my_part(merged)
    local += layer.scaling["default"] * (left[rows] @ right).to(local.device)
    return merged


def export_adapter(model: Any, base: str, folder: Path) -> None:
    config = model.peft_config["default"]
    config.base_model_name_or_path, config.inference_mode = base, True
    state = {
        f"base_model.model.{name.replace('.default.', '.')}": weight
        for name, weight in adapter_weights(model).items()
    }
    export_state(state, folder, config.save_pretrained, "adapter_model")
