"""Trainers: how each software stack runs a plan. No figure here depends on a model or a run."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from types import MappingProxyType

from hp_explore.errors import PlanError, suggest
from hp_explore.plan.precision import Precision


@dataclass(frozen=True)
class Trainer:
    name: str
    description: str
    _: KW_ONLY
    # What runs beside the computation.
    overlaps_gradients: bool = True  # Reductions start during the last backward pass, in buckets.
    prefetches_weights: bool = True  # FSDP gathers the next layer while this one runs.
    overlaps_input_gradients: bool = False  # Their reduction runs beside the weight's gradient.
    overlaps_sends: bool = True
    interference: float = 0.3  # Seconds of computation lost to a second of such a collective.
    bucket_bytes: float = 25e6
    # What runs as one kernel.
    fuses_pointwise: bool = False  # The pointwise calls of a module: a norm, rotary embeddings.
    fuses_loss: bool = False  # Which then makes no float32 copy of the logits.
    fuses_accumulation: bool = False  # A product adds its weight's gradient in place.
    optimizer_passes: float = 2.0  # Over its state, with clipping and zeroing. One is the least.
    # Its attention kernel's speed beside FlashAttention-2's. None for the card's best kernel.
    attention_speed: float | None = None
    pointwise_speed: float = 1.0  # Beside a plain copy of the same bytes.
    stops_recomputing_early: bool = True  # After the last call whose result backward needs.
    # Where it sends other than the plan lists.
    makes_masks: bool = True  # Each stage makes its own masks and positions, at no cost.
    regathers_inputs: bool = False  # Sequence parallelism saves shards, and gathers them again.
    scatters_sends: bool = False  # A replicated tensor goes to the next stage in shards.
    all_reduces_under_zero_1: bool = False
    keeps_gathered_weights: bool = False  # In a pipeline, FSDP gathers once for all microbatches.
    # The host.
    call_seconds: float = 12e-6
    collective_seconds: float = 60e-6
    bucket_copy_bytes: int = 0  # For each weight that is reduced: copies of its gradient.
    precision: Precision | None = None  # For a 16-bit model under a plan that names none.


_TRAINERS = (
    Trainer("torch", "the exported file, in eager PyTorch", makes_masks=False),
    Trainer(
        "torchtitan",
        "torchtitan: FSDP2, with each layer and the loss compiled",
        fuses_pointwise=True,
        fuses_loss=True,
        optimizer_passes=1.3,
        keeps_gathered_weights=True,
        call_seconds=25e-6,
        precision=Precision("bfloat16"),
    ),
    Trainer(
        "megatron",
        "Megatron-LM, with its fused kernels and distributed optimizer",
        overlaps_input_gradients=True,
        fuses_pointwise=True,
        fuses_loss=True,
        fuses_accumulation=True,
        interference=0.5,
        pointwise_speed=0.7,
        stops_recomputing_early=False,
        optimizer_passes=1.3,
        bucket_bytes=160e6,
        regathers_inputs=True,
        scatters_sends=True,
        call_seconds=25e-6,
        precision=Precision("bfloat16"),
    ),
    Trainer(
        "accelerate",
        "accelerate: a transformers model in eager PyTorch, under DDP, FSDP2 or DeepSpeed",
        precision=Precision("bfloat16", reduce="bfloat16"),
    ),
    Trainer(
        "nanotron",
        "nanotron, as in the Ultra-Scale Playbook",
        overlaps_gradients=False,
        overlaps_input_gradients=True,
        overlaps_sends=False,
        interference=0.05,
        bucket_bytes=math.inf,
        fuses_pointwise=True,
        optimizer_passes=3.5,
        attention_speed=0.92,
        all_reduces_under_zero_1=True,
        call_seconds=70e-6,
        collective_seconds=215e-6,
        bucket_copy_bytes=4,
        precision=Precision("bfloat16"),
    ),
    Trainer(
        "fsdp",
        "eager FSDP with flash attention and a fused loss, as in llm-foundry",
        interference=0.64,
        fuses_loss=True,
        attention_speed=0.57,
        pointwise_speed=0.62,
        precision=Precision("bfloat16", reduce="bfloat16"),
    ),
)
TRAINERS: Mapping[str, Trainer] = MappingProxyType({each.name: each for each in _TRAINERS})


def trainer_for(spec: str | Trainer) -> Trainer:
    if isinstance(spec, Trainer):
        return spec
    name = str(spec).strip().lower().removesuffix("-lm")
    if name not in TRAINERS:
        raise PlanError(
            f"There is no trainer {spec!r:.60}; choose from {', '.join(TRAINERS)}."
            + suggest(name, TRAINERS)
        )
    return TRAINERS[name]
