"""finetune's own functions against the model's own loss, on the folders given."""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM

from fsdp2_cookbook.kit.checks import assert_same, gradients_of
from fsdp2_cookbook.kit.hf.export import export_pretrained
from fsdp2_cookbook.kit.hf.loading import blocks_of, load_pretrained
from fsdp2_cookbook.kit.hf.loss import add_summed_loss
from fsdp2_cookbook.kit.hf.source import build_on_meta, open_source
from fsdp2_cookbook.kit.launch import launch
from fsdp2_cookbook.kit.ranks import show, start_ranks
from fsdp2_cookbook.kit.run import export
from fsdp2_cookbook.kit.text import chunked_loss
from fsdp2_cookbook.kit.text.batches import Rows
from fsdp2_cookbook.recipe_files import definitions_of

launch()
device = start_ranks()
# to_empty now fills with NaN, which shows whatever the loader leaves out.
torch.use_deterministic_algorithms(True, warn_only=True)
rank, ranks = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh(device.type, (ranks,))
finetune = definitions_of("finetune")
chunked_loss.FEW_LOGITS, export.PIECE_VALUES = 700, 1000  # as for a real model
rows = Rows(np.random.default_rng(0).integers(256, size=ranks * 12 + 1), 12)


def pretrained(folder):
    options = {"dtype": torch.float32, "use_kernels": False}  # nothing is downloaded
    return AutoModelForCausalLM.from_pretrained(folder, **options).to(device)


def check(folder):
    source = open_source(str(folder))
    model = build_on_meta(source)
    finetune["shard"](model, mesh, torch.float32)
    load_pretrained(model, source, device)
    assert len(blocks_of(model)) == 2
    add_summed_loss(model, device)

    (batch,) = rows.micro_batches(range(ranks), 1, device)
    loss = finetune["summed_loss"](model, batch) / batch.tokens
    loss.backward()

    # A row at a time, as an auxiliary loss is a statistic of its micro-batch.
    reference = pretrained(folder).train()
    for row in range(ranks):
        window = torch.tensor(rows.window(row), device=device)[None]
        inputs, targets = window[:, :-1], window[:, 1:].contiguous()
        own = reference(input_ids=inputs, labels=inputs, shift_labels=targets).loss
        (own / ranks).backward()
        if row == rank:
            assert_same({"loss": loss.detach()}, {"loss": own.detach()})
    assert_same(gradients_of(model), gradients_of(reference))

    untouched, trained = (folder.with_name(f"{folder.name}-{n}") for n in ("a", "b"))
    export_pretrained(model, source, untouched, largest=30_000)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    export_pretrained(model, source, trained, torch.float32)
    with torch.no_grad():
        logits = model.eval()(input_ids=batch.inputs).logits
        reloaded = pretrained(trained)
        assert_same({"logits": reloaded(batch.inputs).logits}, {"logits": logits})
        assert not torch.allclose(reference.eval()(batch.inputs).logits, logits)
        assert pretrained(untouched).num_parameters() == reference.num_parameters()

    def tensors(folder):
        files = folder.glob("*.safetensors")
        return {key: t for file in files for key, t in load_file(file).items()}

    if original := tensors(folder):  # the same keys, dtypes and bits
        torch.testing.assert_close(tensors(untouched), original, rtol=0, atol=0)
    show(f"{folder.name} passed on {device.type}")


for name in sys.argv[1:]:
    check(Path(name))
dist.destroy_process_group()
