"""Peak host memory of finetune's loader, for each kind of checkpoint.

Run it in an empty folder: ``python loading_memory.py`` for 2 ranks, or under torchrun.
"""

import itertools
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fsdp2_cookbook.kit.fresh import in_fresh_ranks, report_and_exit
from fsdp2_cookbook.kit.hf.loading import blocks_of, load_pretrained
from fsdp2_cookbook.kit.hf.source import build_on_meta, open_source
from fsdp2_cookbook.kit.host_memory import peak_host_memory
from fsdp2_cookbook.kit.launch import launch
from fsdp2_cookbook.kit.ranks import leads_node, on_some_ranks, start_ranks
from fsdp2_cookbook.kit.tables import show_table

launch(ranks=2)
device = start_ranks()
mesh = init_device_mesh(device.type, (dist.get_world_size(),))
transformers.logging.disable_progress_bar()


def save(kind: str, folder: Path, width: int) -> None:
    config = transformers.AutoConfig.for_model(
        "mixtral" if kind == "converted" else "llama",
        hidden_size=width,
        intermediate_size=width * (1 if kind == "converted" else 4),
        num_local_experts=4,
        num_hidden_layers=24,
        num_attention_heads=8,
        vocab_size=4000,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    if kind == "bin":
        file = folder / "model.safetensors"
        torch.save(load_file(file), folder / "pytorch_model.bin")
        file.unlink()


def load(folder: str) -> torch.nn.Module:
    source = open_source(folder)
    model = build_on_meta(source)
    for module in (*blocks_of(model), model):
        fully_shard(module, mesh=mesh)
    load_pretrained(model, source, device)
    return model


def measure(kind: str) -> dict[str, str]:
    load(f"{kind}-16")  # so that lazy imports are not counted
    with peak_host_memory() as peak:
        model = load(f"{kind}-512")
    copy = sum(weight.numel() * 4 for weight in model.parameters())
    ratios = {name: f"{nbytes / copy:.2f}" for name, nbytes in peak.items()}
    return {"checkpoint": kind, "fp32 copy": f"{copy / 1e6:.0f} MB", **ratios}


if sys.argv[1:]:
    report_and_exit(measure(sys.argv[1]))
KINDS = ("safetensors", "converted", "bin")
for kind, width in itertools.product(KINDS, (16, 512)):
    on_some_ranks(leads_node(), partial(save, kind, Path(f"{kind}-{width}"), width))
show_table([in_fresh_ranks([kind]) for kind in KINDS])
dist.destroy_process_group()
