"""The model that a run uses: the traced one on real tensors, or else a scaled-down one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from hp_explore.capture.check_inputs import bind_inputs
from hp_explore.display import bytes_text
from hp_explore.errors import LayoutError, PlanError, RunError, TraceError
from hp_explore.graph.program import Program, Value
from hp_explore.graph.wording import value_words
from hp_explore.inference import partition
from hp_explore.inference.steps import Compute, RankProgram, steps_of_kind
from hp_explore.layout.split import axes_of
from hp_explore.rules.from_plans import as_traced
from hp_explore.scaled_down.build import scale_down
from hp_explore.targets.common import limits
from hp_explore.targets.common.reductions import is_inexact

# Weights on meta have no values to check, so past this size a scaled-down model does as well.
_MOST_BYTES_ON_RANDOM_WEIGHTS = 1_000_000_000


@dataclass
class PreparedModel:
    rank_program: RankProgram
    tensors: dict[Value, torch.Tensor]  # Every source, unsharded.
    fits_in_float64: bool
    notes: list[str] = field(default_factory=list)
    is_twin: bool = False

    @property
    def device(self) -> torch.device:
        """The device of the unsharded call."""
        return next((t.device for t in self.tensors.values() if t.is_cuda), torch.device("cpu"))


def prepare_model(
    rank_program: RankProgram,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    backward: bool,
    limit: limits.MemoryLimit,
    needed: int,
    seed: int,
) -> PreparedModel:
    program = rank_program.program
    tensors = {value: _data(value, program) for value in program.sources}
    has_own_inputs = args is not None or kwargs is not None
    if has_own_inputs:
        given = bind_inputs(as_traced(program), () if args is None else args, kwargs)
        tensors |= zip(program.inputs.values(), given.values(), strict=True)
    is_empty = any(tensors[value].is_meta for value in program.params.values())
    is_wasteful = is_empty and not limit.is_chosen and needed > _MOST_BYTES_ON_RANDOM_WEIGHTS
    why = "A scaled-down model could not take your inputs."
    if (needed > limit.bytes or is_wasteful) and not has_own_inputs:
        try:
            return _scaled_down(rank_program, backward, limit, needed, seed)
        except (LayoutError, PlanError, RunError, TraceError) as error:
            why = str(error)
    if needed > limit.bytes:
        raise RunError(
            f"Running {program.name} would take about {bytes_text(needed)}, and the limit is "
            f"{bytes_text(limit.bytes)}. {why} Trace it with smaller sizes, or raise memory_limit."
        )
    fits = limits.fits_in_float64(program, needed, limit)
    return _with_values(PreparedModel(rank_program, tensors, fits), seed)


def _scaled_down(
    original: RankProgram, backward: bool, limit: limits.MemoryLimit, needed: int, seed: int
) -> PreparedModel:
    scaled = scale_down(original.program, original.plan, seed=seed)
    small = partition(scaled.program, scaled.plan)
    if (still := limits.memory_needed(small, backward)) > limit.bytes:
        raise RunError(f"Even its scaled-down model would take {bytes_text(still)}.")
    notes = [f"At full size the run would take about {bytes_text(needed)}. {scaled.note}"]
    ours, theirs = _layouts(small), {v.name: axes for v, axes in _layouts(original).items()}
    if other := [value for value, axes in ours.items() if theirs.get(value.name, axes) != axes]:
        notes.append(
            f"At the smaller sizes other reshards are cheapest, so {len(other)} of {len(ours)} "
            f"values have other layouts than at full size. The first is {value_words(other[0])}."
        )
    tensors = {value: _data(value, small.program) for value in small.program.sources}
    fits = limits.fits_in_float64(scaled.program, still, limit)
    return _with_values(PreparedModel(small, tensors, fits, notes, is_twin=True), seed)


def _layouts(rank_program: RankProgram) -> dict[Value, object]:
    """Each value's layout without the sizes of its blocks, which scaling down changes."""
    steps = steps_of_kind(Compute, rank_program.steps)
    return {
        local.value: ([axes_of(split) for split in local.layout.dims], local.layout.partial)
        for step in steps
        for local in step.results
    }


def _data(value: Value, program: Program) -> torch.Tensor:
    data, kind = value.data, value.type
    assert data is not None
    is_cast = kind.dtype == program.compute_dtype and value.kind == "param"
    if tuple(data.shape) != kind.shape or (data.dtype != kind.dtype and not is_cast):
        raise TraceError(
            f"{value.name} is now {data.dtype}{list(data.shape)}, and was "
            f"{kind.dtype}{list(kind.shape)} when it was traced. Trace the model again."
        )
    return data


def _with_values(model: PreparedModel, seed: int) -> PreparedModel:
    """Cast the sources as the plan's precision does, and fill those on meta at random."""
    for value, tensor in model.tensors.items():
        if tensor.dtype != value.type.dtype:
            model.tensors[value] = tensor.detach().to(value.type.dtype)
    generator = torch.Generator().manual_seed(seed + 1)
    empty = [value for value, tensor in model.tensors.items() if tensor.is_meta]
    device = model.device
    for value in empty:
        shape, dtype = value.type.shape, value.type.dtype
        if not is_inexact(dtype):  # 0 and 1 are masks, and indices into nearly anything.
            data = torch.randint(2, shape, generator=generator).to(dtype)
        elif value.kind == "buffer" or (value.is_stored and len(shape) < 2):
            # Positive, for a variance or a scale: the NaN of a root would hide every error.
            data = torch.rand(shape, generator=generator, dtype=dtype) + 0.5
        else:
            data = torch.randn(shape, generator=generator, dtype=dtype)
            data *= max(shape[1:] or (1,)) ** -0.5 if value.kind == "param" and data.numel() else 1
        model.tensors[value] = data.to(device)
    if empty:
        names = ", ".join(value.name for value in empty[:3])
        more = f" and {len(empty) - 3} more" if len(empty) > 3 else ""
        model.notes.append(f"Random values replace what is on the meta device: {names}{more}.")
    return model
