"""A plan as text, as JSON, and as the command that runs it."""

import shlex
import textwrap
from dataclasses import asdict
from typing import Any

from .estimate import ALLOCATOR_EVIDENCE, ALLOCATOR_SHARE, Estimate
from .fit import MOST_SEARCHED, Fit
from .kinds import KINDS
from .model import Blueprint
from .settings import Settings

GIB = 1 << 30
ALWAYS_NAMED = "seq_len", "global_batch", "micro_batch"
OPTIONAL = (
    "activation_checkpointing",
    "accumulate",
    "replicas",
    "lora_rank",
    "precision",
)


def gib(nbytes: float) -> str:
    return f"{nbytes / GIB:,.2f} GiB"


def finetune_flags(settings: Settings) -> list[str]:
    flags = []
    for name in (*ALWAYS_NAMED, *OPTIONAL):
        value = getattr(settings, name)
        if name in ALWAYS_NAMED or value != getattr(Settings, name):
            flags += [f"--{name.replace('_', '-')}", str(value)]
    if settings.cpu_offload:
        flags.append("--cpu-offload")
    return flags


def finetune_command(model: str, settings: Settings, remote_code: bool = False) -> str:
    named = [f"--model={model}"] if model.startswith("-") else ["--model", model]
    flags = [*named, *finetune_flags(settings)]
    if remote_code:
        flags.append("--trust-remote-code")
    start = f"fsdp2-cookbook run finetune --ranks {settings.gpus} --"
    if (nodes := settings.nodes) > 1:
        start = f"NODES={nodes} RANKS_PER_NODE={settings.gpus // nodes} "
        start += "bash node.sh finetune.py"
    return f"{start} {shlex.join(flags)}"


def notes_on(plan: Estimate, blueprint: Blueprint) -> list[str]:
    settings, config = plan.settings, blueprint.model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None)
    grouped = (getattr(config, "num_key_value_heads", None) or heads) != heads
    notes = []
    if settings.unchunked_loss:
        notes.append("finetune has no --unchunked-loss: it uses chunks where it can.")
    elif not plan.chunked_loss:
        notes.append("This model changes logits after its head, so all are held.")
    if settings.rows < settings.micro_batch:
        notes.append(
            f"--global-batch gives each GPU {settings.rows} sequence(s), so no "
            "micro-batch is larger."
        )
    if grouped and settings.precision == "fp32":
        notes.append(
            "In fp32, CUDA may lack a fused kernel for grouped keys and values. "
            "Attention would then hold its scores, which are not counted here."
        )
    if not blueprint.config.plain_utf8:
        notes.append("finetune needs config.json as UTF-8, with no byte-order mark.")
    return notes


def as_json(plan: Estimate, fit: Fit | None, blueprint: Blueprint) -> dict[str, Any]:
    def with_command(one: Estimate) -> dict[str, Any]:
        remote_code = blueprint.config.remote_code
        command = finetune_command(one.model, one.settings, remote_code)
        return asdict(one) | {"command": command}

    result = with_command(plan) | {"notes": notes_on(plan, blueprint)}
    if fit:
        suggestion = fit.suggestion and with_command(fit.suggestion)
        result |= vars(fit) | {"suggestion": suggestion}
    return result


def paragraph(text: str) -> str:
    return textwrap.fill(text, 80, break_on_hyphens=False, break_long_words=False)


def section(title: str, rows: dict[str, int]) -> str:
    lines = [f"  {name:32}{gib(nbytes):>14}" for name, nbytes in rows.items()]
    return "\n".join([title, *lines])


def as_text(plan: Estimate, fit: Fit | None, blueprint: Blueprint) -> str:
    settings, host = plan.settings, plan.host_bytes
    memory = {KINDS[kind]: nbytes for kind, nbytes in plan.peak_by_kind.items()}
    parts = [
        f"{plan.model}: {plan.parameters:,} parameters, "
        f"{plan.trained_parameters:,} trained\n"
        f"{settings.gpus} GPU(s) on {settings.nodes} node(s), in {settings.precision}. "
        f"A step is {settings.micro_batches} micro-batch(es) of "
        f"{min(settings.micro_batch, settings.rows)} x {settings.seq_len} tokens.",
        section(
            "On each GPU, at the peak of a step",
            memory
            | {
                "= tensors": plan.peak_bytes,
                f"+ {ALLOCATOR_SHARE:.0%} for the allocator": plan.allocator_bytes,
                "= to allow": plan.needed_bytes,
            },
        ),
        paragraph(ALLOCATOR_EVIDENCE),
        section(
            "Sent by each GPU in a step",
            {kind.replace("_", " "): n for kind, n in plan.sent_bytes.items()},
        ),
        section(
            "Host memory on each node",
            {"while loading": host["loading"], "from the first save on": host["saving"]}
            | ({"offloaded state": host["offloaded"]} if settings.cpu_offload else {}),
        ),
        section(
            "On disk",
            {"each checkpoint": plan.checkpoint_bytes, "the export": plan.export_bytes},
        ),
        *map(paragraph, notes_on(plan, blueprint)),
    ]
    if fit:
        parts += advice(plan, fit, blueprint.config.remote_code)
    return "\n\n".join(parts)


def advice(plan: Estimate, fit: Fit, remote_code: bool) -> list[str]:
    capacity, better = f"{fit.gpu_memory_bytes / GIB:g} GiB", fit.suggestion
    if fit.fits:
        text = f"It fits in {capacity}."
    elif plan.peak_bytes <= fit.gpu_memory_bytes:
        text = f"The tensors fit in {capacity}, but leave the allocator too little."
    else:
        text = f"It does not fit in {capacity}."
    if fit.fewest_gpus:
        without = "" if plan.settings.cpu_offload else " without offloading"
        text += f" The fewest GPUs that would do{without}: {fit.fewest_gpus}."
    if not better:
        hint = "" if plan.settings.lora_rank else ", or --lora-rank"
        text += f" No settings do, on up to {MOST_SEARCHED:,} GPUs."
        return [paragraph(f"{text} Try a shorter --seq-len{hint}.")]
    if not fit.fits:
        text += (
            f" These are the cheapest settings that fit on {better.settings.gpus} "
            f"GPU(s). They need {gib(better.needed_bytes)} with the allocator's share"
        )
        if offloaded := better.host_bytes["offloaded"]:
            host = gib(offloaded + better.host_bytes["saving"])
            text += f", and {host} of host memory on each node"
        text += "."
    if better.settings.nodes > 1:
        text += " `fsdp2-cookbook copy finetune` writes finetune.py and node.sh."
    text += " Add your --data and --out"
    if better.settings.nodes > 1:
        text += ", and run it on each node, with HEAD set to the host name of one"
    command = finetune_command(better.model, better.settings, remote_code)
    return [paragraph(f"{text}:"), f"  {command}"]
