"""A preset's training step: its schedule, microbatches, recomputation and chunks of the loss."""

from hp_explore.cost.fusion import fused_kernels
from hp_explore.errors import PlanError
from hp_explore.inference.analysis.dimension_names import dimension_names
from hp_explore.inference.analysis.step_check import (
    check_microbatches,
    check_recompute_patterns,
    microbatch_counts,
)
from hp_explore.layout import Axis
from hp_explore.plan.fields import at, saying_where
from hp_explore.plan.pipeline import read_schedule
from hp_explore.plan.step import read_count
from hp_explore.planning.presets.draft import DraftPlan
from hp_explore.planning.presets.stages import MICROBATCHES_PER_STAGE
from hp_explore.schedule.recompute import recomputation_of

_LOOKED_FOR = {
    "layers": "submodules",
    "attention": "attention",
    "pointwise": "norm or activation function whose result is saved",
}


def schedule_for(
    pipeline: str | None, schedule: str | None, virtual_stages: int | None
) -> tuple[str, int]:
    """Check the schedule and the number of stages on each rank. Each gives the other's default."""
    with saying_where():
        with at("virtual_stages"):
            virtual = read_count(virtual_stages)
        with at("schedule"):
            default = "interleaved" if virtual > 1 else "1f1b"
            name = default if schedule is None else read_schedule(schedule)
    if pipeline is None and (name != "1f1b" or virtual > 1):
        given = f"virtual_stages={virtual}" if virtual > 1 else f"schedule={name!r}"
        raise PlanError(
            f"{given} is for a pipeline, so give pipeline= too. Gradient accumulation needs only "
            "microbatches=."
        )
    if name == "interleaved" and virtual_stages is None:
        return name, 2
    if name == "interleaved" and virtual == 1:
        raise PlanError(
            "schedule='interleaved' alternates between several stages on each rank, and "
            "virtual_stages=1 gives it one. Use virtual_stages=2 or more, or schedule='1f1b'."
        )
    if name == "1f1b" and virtual > 1:
        raise PlanError(
            f"schedule='1f1b' runs one stage on each rank, and virtual_stages={virtual} gives it "
            f"{virtual}. Use schedule='interleaved', or leave virtual_stages out."
        )
    return name, virtual


def microbatches_for(draft: DraftPlan, given: int | None, axis: Axis | None, virtual: int) -> int:
    """Check the given count, or else choose one for the pipeline over `axis`."""
    round_ranks = axis.size if axis and virtual > 1 else 1
    if given is not None and given > 1:
        check_microbatches(draft.program, draft.inputs, given, round_ranks)
    if given is not None or axis is None:
        return given or 1
    counts = microbatch_counts(draft.program, draft.inputs, round_ranks)
    few = [count for count in counts if count <= MICROBATCHES_PER_STAGE * axis.size]
    # Megatron-LM interleaves only a multiple of the pipeline's size.
    return max(few, key=lambda count: (count % round_ranks == 0, count))


def check_recompute(draft: DraftPlan, recompute: tuple[str, ...]) -> None:
    check_recompute_patterns(draft.facts, recompute)
    for name in filter(_LOOKED_FOR.__contains__, recompute):
        if not _finds_any(draft, name):
            others = [f"recompute={each!r}" for each in _LOOKED_FOR if _finds_any(draft, each)]
            advice = f"Use {' or '.join(others)}, or leave it out." if others else "Leave it out."
            raise PlanError(
                f"recompute={name!r} finds nothing to recompute: {draft.program.name} has no "
                f"{_LOOKED_FOR[name]}. {advice}"
            )


def _finds_any(draft: DraftPlan, name: str) -> bool:
    if name == "pointwise":
        return any(kernel.saves_inputs for kernel in fused_kernels(draft.facts).values())
    return bool(recomputation_of(draft.program, (name,)))


def check_loss_chunks(draft: DraftPlan, chunks: int) -> None:
    program = draft.program
    outputs = program.outputs.values()
    if chunks == 1 or not all(value.type.ndim for value in outputs):
        return
    if not any("vocabulary" in dimension_names(program).get(value, ()) for value in outputs):
        raise PlanError(
            f"loss_chunks={chunks} computes the loss in {chunks} parts, and {program.name} returns "
            "no loss and no logits over a vocabulary. Trace it with its loss, or leave it out."
        )
