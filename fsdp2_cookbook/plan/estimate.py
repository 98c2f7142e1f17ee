"""Turns a traced step into the figures of a plan."""

from collections import Counter
from dataclasses import dataclass

from ..kit.measures import Collective
from .model import Blueprint
from .settings import Settings
from .trace import trace_step

# Reserved over active memory, in the two eager FSDP2 runs of pytorch/torchtitan's pull
# request 165: 32.64 / 23.92 and 62.51 / 52.13. The larger decides what fits.
ALLOCATOR_SHARE = 0.36
ALLOCATOR_EVIDENCE = (
    "In two published runs of Llama 2 7B on 8 H100s, the allocator reserved 20% and "
    "36% more than the tensors took (pytorch/torchtitan, pull request 165)."
)
ADAMW_BYTES = 8  # for each trained parameter


@dataclass(frozen=True)
class Estimate:
    """Its fields are the keys of the JSON, so they stay."""

    model: str
    settings: Settings
    parameters: int
    trained_parameters: int
    chunked_loss: bool
    state_bytes: int
    peak_bytes: int
    peak_by_kind: dict[str, int]
    allocator_bytes: int
    collective_bytes: dict[str, int]
    sent_bytes: dict[str, int]
    host_bytes: dict[str, int]
    checkpoint_bytes: int
    export_bytes: int

    @property
    def needed_bytes(self) -> int:
        return self.peak_bytes + self.allocator_bytes


def allocator_bytes(peak: int) -> int:
    return round(ALLOCATOR_SHARE * peak)


def estimate(blueprint: Blueprint, settings: Settings) -> Estimate:
    trace = trace_step(blueprint, settings)
    peak, trained = trace.timeline.peak(), [w for w in trace.weights if w.trained]
    shards = {w: w.shard(settings.shards) * w.copies for w in trace.weights}
    state = sum(shards[w] * w.itemsize for w in trace.weights)
    state += sum(shards[w] * (w.itemsize + ADAMW_BYTES) for w in trained)
    saved = sum(shards[w] * (w.itemsize + ADAMW_BYTES) for w in trained)
    trained_parameters = sum(w.shape.numel() * w.copies for w in trained)

    per_node = settings.gpus // settings.nodes
    stored = blueprint.parameters * blueprint.dtype.itemsize
    # A rank maps its own rows of one tensor at a time, and may convert them.
    rows = max(w.shard(settings.shards) for w in trace.weights)
    loading = per_node * rows * (blueprint.dtype.itemsize + 4)
    by_kind = dict.fromkeys(["all-gather", "reduce-scatter", "all-reduce"], 0)
    for call, count in trace.collectives.items():
        by_kind[call.kind] += call.nbytes * count
    return Estimate(
        model=blueprint.config.name,
        settings=settings,
        parameters=blueprint.parameters,
        trained_parameters=trained_parameters,
        chunked_loss=trace.in_chunks,
        state_bytes=0 if settings.cpu_offload else state,
        peak_bytes=sum(peak.values()),
        peak_by_kind=peak,
        allocator_bytes=allocator_bytes(sum(peak.values())),
        collective_bytes={kind.replace("-", "_"): n for kind, n in by_kind.items()},
        sent_bytes=sent_bytes(trace.collectives, settings),
        host_bytes={
            "loading": stored if blueprint.loads_whole else loading,
            "saving": per_node * saved,
            "offloaded": per_node * state * settings.cpu_offload,
        },
        checkpoint_bytes=trained_parameters * (4 + ADAMW_BYTES),
        export_bytes=stored,
    )


def sent_bytes(collectives: Counter[Collective], settings: Settings) -> dict[str, int]:
    """What the average GPU sends, if each collective goes round a ring of its ranks."""
    per_node, within, between = settings.gpus // settings.nodes, 0.0, 0.0
    for call, count in collectives.items():
        ranks = call.ranks or range(settings.shards)  # DTensor's are over the shards
        laps = 2 if call.kind == "all-reduce" else 1
        sent = count * laps * call.nbytes * (len(ranks) - 1) / len(ranks)
        nodes = len({rank // per_node for rank in ranks})
        crossing = nodes / len(ranks) if nodes > 1 else 0  # one link leaves each node
        within, between = within + sent * (1 - crossing), between + sent * crossing
    return {"within_nodes": round(within), "between_nodes": round(between)}
