"""The microbatches of a run: each one's slice of the inputs, and its per-rank program."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from hp_explore.capture.retrace import retrace
from hp_explore.errors import PlanError, TraceError
from hp_explore.graph.program import Call, Operand, Program, Value
from hp_explore.graph.pytree import with_tensors
from hp_explore.graph.replay import run_call
from hp_explore.inference import partition
from hp_explore.inference.analysis.input_dims import microbatch_dims
from hp_explore.inference.steps import RankProgram
from hp_explore.scaled_down.map_plan import map_plan

Tensors = Mapping[Value, torch.Tensor]

_OF_LABELS = ("cross_entropy", "nll_loss", "linear_cross_entropy")


@dataclass
class Microbatch:
    """The model as it is traced on one slice of the batch, under the same plan."""

    rank_program: RankProgram
    originals: dict[Value, Value]  # For its sources, those of the entire batch's program.
    # What each mean over a count is multiplied by, so that the microbatches weigh equally.
    factors: dict[Value, float] = field(default_factory=dict)


def slice_of(
    program: Program, tensors: Tensors, index: int, count: int
) -> dict[Value, torch.Tensor]:
    """The sources for one of `count` microbatches."""
    dims = microbatch_dims(program)
    return {
        value: tensor.chunk(count, dims[value])[index].contiguous() if value in dims else tensor
        for value, tensor in tensors.items()
    }


def microbatches_of(ranks: RankProgram, tensors: Tensors) -> list[Microbatch]:
    """Trace the first microbatch, and any other whose values may give other calls or shapes."""
    program, count = ranks.program, ranks.plan.microbatches
    sizes = [value.type.shape[dim] for value, dim in microbatch_dims(program).items()]
    if not sizes or sizes[0] % count:
        raise PlanError(f"No batch in the inputs divides into {count}.")
    found: list[Microbatch] = []
    counts = []
    has_shapes_from_data = any(call.op.shapes_depend_on_data for call in program.calls)
    for index in range(count):
        own, counted = slice_of(program, tensors, index, count), None
        if found and not has_shapes_from_data:
            with contextlib.suppress(TraceError):
                counted = _counts_in(each := found[-1], own)
        if counted is None:
            counted = _counts_in(each := _traced(ranks, own), own)
        found.append(Microbatch(each.rank_program, each.originals))
        counts.append(counted)
    for name, (_, total) in _counts(program, tensors).items():
        parts = [counted[name] for counted in counts if name in counted]
        if total and len(parts) == count and len({part for _, part in parts}) > 1:
            for each, (value, part) in zip(found, parts, strict=True):
                each.factors[value] = part * count / total
    return found


def _traced(ranks: RankProgram, tensors: Tensors) -> Microbatch:
    program = ranks.program
    inputs = list(program.inputs.values())
    given = [tensors[value].detach().requires_grad_(value.type.requires_grad) for value in inputs]
    small = retrace(program, *with_tensors(program.example, given))
    plan = map_plan(ranks.plan, program, small, set())[0].replace(microbatches=1)
    made = partition(small, plan)
    originals = dict(zip(made.program.inputs.values(), inputs, strict=True))
    stored = {id(value.data): value for value in program.sources if value.is_stored}
    for value in made.sources.keys() - originals.keys():
        if id(value.data) not in stored:
            raise TraceError(f"A microbatch uses {value.name}, which the entire batch does not.")
        originals[value] = stored[id(value.data)]
    return Microbatch(made, originals)


def _counts_in(microbatch: Microbatch, tensors: Tensors) -> dict[str, tuple[Value, float]]:
    own = {value: tensors[original] for value, original in microbatch.originals.items()}
    return _counts(microbatch.rank_program.program, own)


def _counts(program: Program, tensors: Tensors) -> dict[str, tuple[Value, float]]:
    """Each mean, by name, whose count follows from the inputs alone, with that count.

    It raises `TraceError` if Python would read other values from `tensors` than when traced.
    """
    known = {value: t.detach().cpu() for value, t in tensors.items() if value.kind != "param"}
    found = {}
    for call in program.calls:
        if (count := _count_of(call, known)) is not None:
            found[call.results[0].name] = call.results[0], count
        if not (call.bodies or call.op.random) and all(map(known.__contains__, call.operands)):
            run_call(call, known, "cpu")
    return found


def _count_of(call: Call, known: Tensors) -> float | None:
    op, options = call.op, call.op.kwargs
    if op.name in ("div", "true_divide") and len(call.operands) == 2:
        divisor = known.get(call.operands[1])
        is_count = divisor is not None and not divisor.ndim and not divisor.is_complex()
        return float(known[call.operands[1]]) if is_count else None
    if op.name not in _OF_LABELS or options.get("reduction", "mean") != "mean":
        return None
    labels = [known.get(x) for x in call.operands if not x.type.dtype.is_floating_point]
    if not labels or (target := labels[0]) is None:
        return None
    ignored = options.get("ignore_index")
    counted = target[target != (-100 if ignored is None else ignored)]
    if isinstance(weight := options.get("weight"), Operand):
        weights = known.get(call.operands[weight.index])
        return None if weights is None else float(weights.double()[counted].sum())
    return counted.numel()
