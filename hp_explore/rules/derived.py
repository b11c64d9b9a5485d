"""The rule of an `autograd.Function`, from the plain operators of its forward and backward.

Both are traced as one program. A dimension may be split if every call that it reaches can run on
shards as it is written, and if each operand's gradient comes out split alike, as a partial sum, or
the same on every rank. The trace is repeated at the size of each shard, since code may read sizes.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from hp_explore.capture.record import record
from hp_explore.errors import TraceError
from hp_explore.graph.arguments import fill
from hp_explore.graph.op_names import RESHAPES, function_class
from hp_explore.graph.program import Call, Op, Operand, Program, Value
from hp_explore.graph.pytree import substitute
from hp_explore.graph.walk import ancestors
from hp_explore.layout.split import Split, is_even, longest
from hp_explore.rules.dims import letters
from hp_explore.rules.rule import Dim, Product, Rule, gather_everything

Shapes = tuple[tuple[int, ...], ...]
# Their arguments are sizes, so the shapes of their results tell all.
_SIZED = RESHAPES | {"expand", "expand_as", "broadcast_to"}
_SIZED |= {f"{new}{name}" for new in ("", "new_") for name in ("zeros", "ones", "empty")}
_BECAUSE = "its forward and backward treat each slice along that dimension on its own"


class _Mixed(Exception):
    """Some call needs all of the dimension."""


class _Place(NamedTuple):
    """Where a factor lies in a tensor: in which dimension, and inside how many outer entries."""

    dim: int
    outer: int


@dataclass
class _Reach:
    """What a split of one factor does to the program's values."""

    size: int
    split: dict[Value, _Place] = field(default_factory=dict)
    partial: set[Value] = field(default_factory=set)


class _Context:
    """Stands in for autograd's `ctx`."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        pass

    save_for_forward = set_materialize_grads = mark_non_differentiable


def derived_rule(op: Op, rule_for: Callable[[Op], Rule]) -> Rule:
    shapes = tuple(each.shape for each in op.operands + op.results)
    trace = functools.cache(functools.partial(_traced, op))
    if op.mutates or op.random or op.kwargs or not (program := trace(shapes)):
        return gather_everything(op)
    operands, cotangents = (
        [*program.inputs.values()][part]
        for part in (slice(len(op.operands)), slice(len(op.operands), None))
    )
    results = [program.outputs[f"results.{index}"] for index in range(len(op.results))]
    gradients = {i: program.outputs.get(f"gradients.{i}") for i in range(len(op.operands))}
    dims: list[list[Dim]] = [[None] * len(shape) for shape in shapes]
    reaches: dict[str, _Reach] = {}
    same: dict[int, bool] = {}
    names, summed = map(str, letters(sum(map(len, shapes)))), list[str]()
    # First the result's dimensions; then the first operand's others, which may be summed over.
    for index, seeds in ((-1, [*results, *cotangents]), (0, operands[:1])):
        for dim, size in enumerate(shapes[index]):
            if dims[index][dim] is not None:
                continue
            try:
                reach = _reach(program, seeds, _Place(dim, 1), size, rule_for)
                _check_results(reach, results, cotangents, is_summed=index == 0)
                found = _same_gradients(reach, operands, gradients)
            except _Mixed:
                continue
            places = [reach.split.get(value) for value in (*operands, *results)]
            placed = [(at, shapes[n], dims[n]) for n, at in enumerate(places) if at]
            fits = all(shape[at.dim] == size and not own[at.dim] for at, shape, own in placed)
            agrees = all(same.get(n, it) == it for n, it in found.items())
            if fits and agrees and not (index == 0 and found):
                same, reaches[name := next(names)] = same | found, reach
                summed += [name] * (index == 0)
                for at, _, own in placed:
                    own[at.dim] = name
    if not reaches:
        return gather_everything(op)

    def accepts(splits: Mapping[str, Split]) -> bool:
        if not all(is_even(reaches[name].size, split) for name, split in splits.items()):
            return False

        def local(value: Value) -> tuple[int, ...]:
            shape = list(value.type.shape)
            for name, split in splits.items():
                if at := reaches[name].split.get(value):
                    size = reaches[name].size
                    shape[at.dim] = shape[at.dim] // size * longest(size, split)
            return tuple(shape)

        on_shards = trace(tuple(map(local, program.inputs.values())))
        return on_shards is not None and _outline(program, local) == _outline(on_shards)

    count = len(op.operands)
    made = Rule(op, tuple(map(tuple, dims[:count])), tuple(map(tuple, dims[count:])), _BECAUSE)
    forward = ancestors(results)
    made = made.reduces(summed).costing(sum(rule_for(call.op).flops for call in forward))
    return replace(made, same_gradient=frozenset(filter(same.get, same))).only_if(accepts)


def _traced(op: Op, shapes: Shapes) -> Program | None:
    """The forward and the backward, from the operands and then the results' gradients."""
    function: Any = function_class(op.fn)
    needed = tuple(isinstance(each, Operand) and each.requires_grad for each in op.args)

    def both(*tensors: torch.Tensor) -> dict[str, Any]:
        args, context = fill(op.args, tensors[: len(op.operands)], "cpu"), _Context(needed)
        with torch.no_grad():
            if function.setup_context is torch.autograd.Function.setup_context:
                returned = function.forward(context, *args)
            else:
                function.setup_context(context, args, returned := function.forward(*args))
            results = returned if isinstance(returned, tuple) else (returned,)
            if len(results) != len(op.results) or not all(map(torch.is_tensor, results)):
                raise TypeError("it returns more than tensors")
            wanted = any(each.requires_grad for each in op.results)
            found = function.backward(context, *tensors[len(op.operands) :]) if wanted else ()
        pairs = zip(op.args, found if isinstance(found, tuple) else (found,), needed, strict=False)
        gradients = {each.index: gradient for each, gradient, is_needed in pairs if is_needed}
        return {"results": results, "gradients": gradients}

    kinds = zip(shapes, op.operands + op.results, strict=True)
    tensors = [torch.empty(shape, dtype=kind.dtype, device="meta") for shape, kind in kinds]
    for operand in op.operands:  # A forward may ask which of them need a gradient.
        tensors[operand.index].requires_grad_(operand.requires_grad)
    try:
        program = record(both, tensors, {})
    except TraceError:
        return None
    is_plain = all(
        call.results and not call.bodies and not call.op.random for call in program.calls
    )
    return program if is_plain and not program.state.writes else None


def _reach(
    program: Program, seeds: list[Value], at: _Place, size: int, rule_for: Callable[[Op], Rule]
) -> _Reach:
    calls: dict[Value, list[Call]] = defaultdict(list)
    for call in program.calls:
        for value in (*call.operands, *call.results):
            calls[value].append(call)
    reach, waiting = _Reach(size, dict.fromkeys(seeds, at)), list(seeds)
    if size < 2 or any(seed.type.shape[at.dim :][:1] != (size,) for seed in seeds):
        raise _Mixed
    while waiting:
        value = waiting.pop()
        if value.is_stored:
            raise _Mixed  # A tensor that it closes over is not sharded with it.
        for call in calls[value]:
            for other, place in _through(call, rule_for(call.op), value, reach):
                waiting += [other] if other not in reach.split else []
                if reach.split.setdefault(other, place) != place:
                    raise _Mixed
    for call in program.calls:
        if partial := {i for i, value in enumerate(call.operands) if value in reach.partial}:
            groups = [g.operands for g in rule_for(call.op).linear_in if "sum" in g.reductions]
            if partial not in groups or not reach.split.keys().isdisjoint(call.operands):
                raise _Mixed
            reach.partial.update(call.results)
    if not reach.partial.isdisjoint(reach.split):
        raise _Mixed
    return reach


def _through(call: Call, rule: Rule, value: Value, reach: _Reach) -> list[tuple[Value, _Place]]:
    """The places of the factor in a call's other tensors, given its place in `value`."""
    tensors = list(zip((*call.operands, *call.results), rule.operands + rule.results, strict=True))
    at, found = reach.split[value], []
    for index, (tensor, dims) in enumerate(tensors):
        if tensor is not value or (index in rule.shape_only and not any(dims)):
            continue
        factor, outer = _factor_at(dims[at.dim], at.outer, reach.size)
        is_local = rule.adapt is None or call.op.name in _SIZED | {"getitem", "split", "chunk"}
        if factor not in rule.splittable or rule.accepts or rule.aligned.get(factor):
            raise _Mixed
        if not is_local and (call.op.name != "mean" or factor in rule.averaged):
            raise _Mixed
        if factor in rule.reductions:
            if rule.reductions[factor] != "sum" or rule.addends:
                raise _Mixed
            reach.partial.update(call.results)
        for other, own in tensors:
            for dim, described in enumerate(own):
                if (before := _entries_before(described, factor)) is not None:
                    found.append((other, _Place(dim, before * outer)))
    return found


def _factor_at(dim: Dim, outer: int, size: int) -> tuple[str, int]:
    """The rule's factor that holds ours, and how many of its entries lie outside ours."""
    if type(dim) is str:
        return dim, outer
    before = 1
    for name, length in dim.factors if isinstance(dim, Product) else ():
        if outer % before == 0 and (before * length) % (outer * size) == 0:
            return name, outer // before
        before *= length
    raise _Mixed


def _entries_before(dim: Dim, factor: str) -> int | None:
    before = 1
    for name, length in dim.factors if isinstance(dim, Product) else ():
        if name == factor:
            return before
        before *= length
    if isinstance(dim, str | Product | None):
        return 1 if dim == factor else None
    if dim.factor == factor:
        raise _Mixed
    return None


def _check_results(
    reach: _Reach, results: Sequence[Value], cotangents: Sequence[Value], is_summed: bool
) -> None:
    """Each result is split as its gradient is; or it is a partial sum, and that is replicated."""
    for result, cotangent in zip(results, cotangents, strict=True):
        is_reached = result in (reach.partial if is_summed else reach.split)
        if not is_reached or reach.split.get(cotangent) != reach.split.get(result):
            raise _Mixed


def _same_gradients(
    reach: _Reach, operands: Sequence[Value], gradients: Mapping[int, Value | None]
) -> dict[int, bool]:
    """For each unsplit operand with a gradient, whether every rank computes all of that."""
    found = {}
    for index, operand in enumerate(operands):
        if (gradient := gradients[index]) is None:
            continue
        if reach.split.get(gradient) != reach.split.get(operand):
            raise _Mixed
        if operand not in reach.split:
            found[index] = gradient not in reach.partial
    return found


def _outline(
    program: Program, shape_of: Callable[[Value], tuple[int, ...]] = lambda value: value.type.shape
) -> list[Any]:
    """All that the program does, with sizes only as the shapes of its values."""
    numbers: dict[Value, int] = {}

    def shown(value: Value) -> Any:
        return numbers.setdefault(value, len(numbers)), shape_of(value), value.type.dtype

    def arguments(op: Op) -> str:
        given = substitute((op.args, op.kwargs), lambda x: x.index if isinstance(x, Operand) else x)
        return "" if op.name in _SIZED else repr(given)

    lines = [[*map(shown, program.inputs.values())]]
    lines += [
        [c.op.name, arguments(c.op), *map(shown, c.operands + c.results)] for c in program.calls
    ]
    return [*lines, [*map(shown, program.outputs.values())]]
