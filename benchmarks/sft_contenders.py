"""The same steps on the same chats: by finetune's own code, and by TRL's SFTTrainer.

Both compute in fp32 with sdpa, clip, step with AdamW, and log every step.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read on import

import datasets
import numpy as np
import torch
import torch.distributed as dist
import transformers
from accelerate import PartialState
from accelerate.utils import DistributedType
from chats import CHATS_A_RANK, VOCABULARY
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from trl import SFTConfig, SFTTrainer

from fsdp2_cookbook.kit.hf.flags import finetune_parser
from fsdp2_cookbook.kit.hf.loading import load_pretrained
from fsdp2_cookbook.kit.hf.loss import add_summed_loss
from fsdp2_cookbook.kit.hf.packing import choose_batching
from fsdp2_cookbook.kit.hf.source import build_on_meta, open_source
from fsdp2_cookbook.kit.run.start import make_adamw
from fsdp2_cookbook.kit.text.batches import MASKED, Rows
from fsdp2_cookbook.kit.text.tokens import CONTEXT
from fsdp2_cookbook.recipe_files import definitions_of

MODEL, LEARNING_RATE = Path("model"), 1e-4
DEFAULTS = finetune_parser("").parse_args([])
datasets.disable_progress_bars()
Logged = tuple[float, float]  # a step's loss and gradient norm


def save_model() -> None:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=384,
        intermediate_size=1024,
        num_hidden_layers=6,
        num_attention_heads=6,
        num_key_value_heads=2,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    assert model.num_parameters() > 10e6
    model.save_pretrained(MODEL)
    transformers.ByT5Tokenizer().save_pretrained(MODEL)  # TRL asks for a padding token


def our_steps(
    rows: Rows,
    device: torch.device,
    micro_batch: int = DEFAULTS.micro_batch,
    deferred: bool = DEFAULTS.accumulate == "deferred",
) -> Callable[[int], Logged]:
    """finetune's step, as a function of its number, from 0."""
    recipe, ranks = definitions_of("finetune"), dist.get_world_size()
    model = build_on_meta(source := open_source(str(MODEL)))
    recipe["shard"](
        model, init_device_mesh(device.type, (ranks,)), torch.float32, deferred
    )
    load_pretrained(model, source, device)
    optimizer = make_adamw(model, weight_decay=0.0)
    for group in optimizer.param_groups:
        group["lr"] = LEARNING_RATE
    scaler = torch.amp.GradScaler(device.type, enabled=False)
    add_summed_loss(model, device)
    (rows,) = choose_batching(model, (rows,), True, False, device)
    assert rows.packed

    def step(number: int) -> Logged:
        samples = range(
            number * CHATS_A_RANK * ranks, (number + 1) * CHATS_A_RANK * ranks
        )
        work = (
            rows.micro_batches(samples, micro_batch, device),
            rows.count_targets(samples),
        )
        return recipe["train_step"](model, optimizer, scaler, *work, deferred=deferred)

    return step


def dataset_of(rows: Rows, sampler: str) -> datasets.Dataset:
    order = np.arange(len(rows))
    if sampler == "batch_rebalance":  # undo its shuffle, so that steps keep their chats
        shuffle = torch.randperm(len(rows), generator=torch.Generator().manual_seed(42))
        order = shuffle.argsort().numpy()
    chats = [rows.window(row).astype(np.int64) for row in order.tolist()]
    labels = [np.where(chat < CONTEXT, chat, MASKED) for chat in chats]
    inputs = [chat % CONTEXT for chat in chats]
    return datasets.Dataset.from_dict({"input_ids": inputs, "labels": labels})


def train_with_trl(
    rows: Rows,
    steps: int,
    device: torch.device,
    before_steps: Callable[[], None],
    after_step: Callable[[Logged], None],
    micro_batch: int = CHATS_A_RANK,
    accumulate: int | None = None,
    reshard: bool = True,
    sampler: str = "sequential",
    **settings: Any,
) -> None:
    class Report(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, model: Any = None, **__: Any) -> None:
            assert all(isinstance(one, FSDPModule) for one in model.model.layers)
            for weight in model.parameters():
                assert isinstance(weight, DTensor) and weight.dtype == torch.float32
                assert len(weight.to_local()) <= len(weight) / dist.get_world_size() + 1
            before_steps()

        def on_log(self, *_: Any, logs: Any = None, **__: Any) -> None:
            if "loss" in logs:
                after_step((logs["loss"], logs["grad_norm"]))

    arguments = SFTConfig(
        output_dir="trl",
        use_cpu=device.type == "cpu",
        fsdp=True,
        fsdp_config={"version": 2, "reshard_after_forward": reshard},
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=accumulate or CHATS_A_RANK // micro_batch,
        train_sampling_strategy=sampler,
        max_steps=steps,
        max_length=rows.length,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        bf16=False,
        activation_checkpointing=False,  # on by default, and slower
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    if device.type == "cpu":  # or Accelerate would quietly fall back to DDP
        PartialState().distributed_type = DistributedType.MULTI_GPU
    trainer = SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        arguments,
        train_dataset=dataset_of(rows, sampler),
        processing_class=transformers.AutoTokenizer.from_pretrained(MODEL),
        callbacks=[Report()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
