"""The layouts under which a small program needs no communication."""

import itertools
from collections.abc import Iterator

from hp_explore.errors import LayoutError
from hp_explore.graph.program import Program
from hp_explore.inference.partition import partition
from hp_explore.inference.solver.strategy import realise
from hp_explore.layout import Layout, Mesh, Split
from hp_explore.plan import Plan
from hp_explore.rules import rule_for

FreeLayouts = tuple[tuple[Layout, ...], tuple[Layout, ...]]

_MOST_TRIED = 4096


def free_layouts(program: Program, mesh: Mesh) -> Iterator[FreeLayouts]:
    """Yields input layouts that need no communication, with the outputs'; few axes first.

    For one operator: every way to put mesh axes on its factors, with each operand split as far as
    it can be (one that is split less is sliced for free). For more: the splits of the inputs.
    """
    seen = set()
    for inputs in itertools.islice(_candidates(program, mesh), _MOST_TRIED):
        if inputs not in seen:
            seen.add(inputs)
            try:
                ranks = partition(program, Plan(mesh, inputs=list(inputs)), strict=True)
            except LayoutError:
                continue
            yield inputs, tuple(local.layout for local in ranks.outputs)


def _placements(mesh: Mesh, places: list[object]) -> Iterator[dict[object, Split]]:
    axes = [mesh.axis(name) for name, size in mesh.shape.items() if size > 1]
    for count in range(len(axes) + 1):
        for order in itertools.permutations(axes, count):
            for chosen in itertools.combinations_with_replacement(places, count):
                splits: dict[object, Split] = {}
                for place, axis in zip(chosen, order, strict=True):
                    splits[place] = (*splits.get(place, ()), axis)
                yield splits


def _candidates(program: Program, mesh: Mesh) -> Iterator[tuple[Layout, ...]]:
    values = list(program.inputs.values())
    replicated = {value: Layout.replicated(mesh, value.type.ndim) for value in values}
    if len(program.calls) == 1:
        call = program.calls[0]
        rule = rule_for(call.op)
        like = [Layout.replicated(mesh, operand.ndim) for operand in call.op.operands]
        factors = [factor for factor in rule.splittable if rule.sizes.get(factor) != 1]
        for splits in _placements(mesh, list(factors)):
            if strategy := realise(rule, mesh, {str(f): s for f, s in splits.items()}, {}, like):
                needed = dict(zip(call.operands, strategy.operands, strict=True))
                yield tuple(
                    needed.get(value, replicated[value]).with_partials() for value in values
                )
        return
    dims = [[(i, dim) for dim, n in enumerate(v.type.shape) if n > 1] for i, v in enumerate(values)]
    each = [list(itertools.islice(_placements(mesh, list(own)), 64)) for own in dims]
    for chosen in itertools.product(*each):
        yield tuple(
            Layout(mesh, tuple(splits.get((index, dim), ()) for dim in range(value.type.ndim)))
            for index, (value, splits) in enumerate(zip(values, chosen, strict=True))
        )
