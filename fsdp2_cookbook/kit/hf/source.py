"""A Hugging Face model folder: its config, its tokenizer, and what its files hold."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..errors import UserError, explaining
from ..hub import find_model
from ..nodes import once_per_node
from ..run.export import SAFETENSORS_DTYPES
from ..text.tokens import Codec
from .conversions import note_conversions
from .tokenizer import tokenizer_codec


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Source:
    folder: Path
    remote_code: bool
    stored: dict[str, StoredTensor]

    def read(self, auto_class: Any, **options: Any) -> Any:
        with explaining(f"{self.folder}: {auto_class.__name__} cannot read it"):
            return auto_class.from_pretrained(
                self.folder, trust_remote_code=self.remote_code, **options
            )


def open_source(name: str, remote_code: bool = False) -> Source:
    transformers.logging.disable_progress_bar()

    def inspect() -> Source:
        folder = find_model(name, remote_code)
        config = Source(folder, remote_code, {}).read(transformers.AutoConfig)
        if getattr(config, "quantization_config", None):
            raise UserError(f"{name} is quantised. Name its unquantised original.")
        files = weight_files(folder)
        stored = {key: one for file in files for key, one in tensors_of(file).items()}
        return Source(folder, remote_code, stored)

    return once_per_node(inspect)


def weight_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            with explaining(f"{index} is damaged"):
                files = json.loads(index.read_bytes())["weight_map"].values()
                return [folder / file for file in sorted(set(files))]
    raise UserError(f"{folder} has no model.safetensors or pytorch_model.bin")


def tensors_of(file: Path) -> dict[str, StoredTensor]:
    with explaining(f"{file} is missing or damaged"):
        if file.suffix == ".bin":
            state = torch.load(file, map_location="meta", weights_only=True)
            return {
                k: StoredTensor(file, t.dtype, (*t.shape,)) for k, t in state.items()
            }
        opened = safe_open(file, "pt")
    found = {}
    for key in opened.offset_keys():
        tensor = opened.get_slice(key)
        dtype = SAFETENSORS_DTYPES.get(tensor.get_dtype())
        if dtype is None:
            raise UserError(
                f"{file}: cannot train {key}, a {tensor.get_dtype()} tensor"
            )
        found[key] = StoredTensor(file, dtype, tuple(tensor.get_shape()))
    return found


def build_on_meta(source: Source) -> Any:
    """The model in fp32, with parameters on the meta device and *real* buffers.

    Buffers such as rotary frequencies are in no file; only ``__init__`` knows them.
    """

    def to_meta(_: nn.Module, __: str, weight: nn.Parameter) -> Any:
        if weight.is_meta:  # being tied, so it must stay the same object
            return weight
        return nn.Parameter(weight.to("meta"), weight.requires_grad)

    config = source.read(transformers.AutoConfig)
    config.use_cache = False
    with (
        explaining(f"{source.folder} is not a causal language model"),
        register_module_parameter_registration_hook(to_meta),
    ):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, trust_remote_code=source.remote_code
        )
    note_conversions(model)
    return model


def auxiliary_weight(model: Any) -> float:
    """The factor on a mixture of experts' auxiliary loss, whose name varies."""
    config = model.config.get_text_config()
    for name in ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight"):
        for holder in (model, config):
            if (weight := getattr(holder, name, None)) is not None:
                return weight
    raise UserError(
        "this model's auxiliary loss has no known weight. "
        'Set "output_router_logits": false in its config.json.'
    )


def codec_of(source: Source, model: Any, seq_len: int) -> Codec:
    """The model's tokenizer, once it and ``seq_len`` are known to suit the model."""
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if longest and 0 < longest < seq_len:
        raise UserError(f"--seq-len {seq_len} is over this model's {longest} positions")
    tokenizer = source.read(transformers.AutoTokenizer)
    rows = len(model.get_input_embeddings().weight)
    return tokenizer_codec(tokenizer, source.folder, rows)


def source_identity(source: Source) -> str:
    """Tells models apart wherever they lie, by the config and samples of weights."""
    config = json.loads((source.folder / "config.json").read_bytes())
    config.pop("transformers_version", None)
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    for path in sorted({tensor.file for tensor in source.stored.values()}):
        size = path.stat().st_size
        with path.open("rb") as file:
            for place in range(0, size, max(size // 256, 1 << 16)):
                file.seek(place)
                digest.update(file.read(1 << 16))
    return f"{config.get('model_type')} with checksum {digest.hexdigest()[:12]}"
