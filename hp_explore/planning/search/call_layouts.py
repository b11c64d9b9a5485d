"""The operand and result layouts that the search considers for one call."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hp_explore.graph.program import Value
from hp_explore.inference.solver.projection import compose
from hp_explore.inference.solver.strategy import Passes, factor_splits, may_pass, realise
from hp_explore.inference.steps import Compute
from hp_explore.layout import Axis, Blocks, Layout, Mesh, Split
from hp_explore.layout.layout import Partials
from hp_explore.layout.split import axes_of, tidy
from hp_explore.plan import Plan
from hp_explore.plan.plan import sharding_axes
from hp_explore.planning.search.problem import SearchProblem
from hp_explore.rules import Rule


class CallLayouts(NamedTuple):
    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]  # Empty where the call is expanded into simpler ones.
    split: tuple[Axis, ...] = ()
    passed: Partials = ()


# What one mesh axis does in a call: the factors that it shards, or the partial sum it passes on.
AxisRole = tuple[tuple[tuple[str, Split], ...], tuple[tuple[Axis, object], ...]]
_IDLE: AxisRole = ((), ())


def layouts_of(step: Compute) -> CallLayouts:
    operands, results = ([at.layout for at in side] for side in (step.operands, step.results))
    return CallLayouts(tuple(operands), tuple(results), step.split, step.passed)


def possible_layouts(
    rule: Rule, seen: Sequence[CallLayouts], problem: SearchProblem
) -> list[CallLayouts]:
    """List the layouts `seen` in examples, and those of every assignment of roles to axes."""
    replicated = [Layout.replicated(problem.mesh, operand.ndim) for operand in rule.op.operands]
    found = dict.fromkeys(seen)
    seen_splits = [_splits_in(rule, choice) for choice in seen]
    roles = [_roles(rule, axis, seen_splits, problem) for axis in problem.axes]
    for chosen in [(), *itertools.product(*roles)]:
        passes: Passes = {axis: how for _, passed in chosen for axis, how in passed}  # type: ignore[misc]
        # The order of two axes on one dimension decides only who holds which shard.
        for ordered in itertools.permutations(chosen) if problem.exhaustive else [chosen]:
            splits = _together(ordered)
            if rule.expansion and not rule.expansion.factors.isdisjoint(splits):
                if not passes and (choice := _expanded(rule, splits, problem.mesh)):
                    found[choice] = None
            elif how := realise(rule, problem.mesh, splits, passes, replicated):
                found[CallLayouts(how.operands, how.results, how.split_axes, how.passed)] = None
    return list({choice[:2]: choice for choice in found}.values())


def plain_layouts(value: Value, base: Plan) -> dict[Layout, None]:
    """List the layouts that put each axis on one dimension of `value` or on none, in any order."""
    shape, axes, found = value.type.shape, sharding_axes(base), dict[Layout, None]()
    places = [None, *(dim for dim, size in enumerate(shape) if size > 1)]
    for order in itertools.permutations(axes):
        for chosen in itertools.product(places, repeat=len(axes)):
            placed = list(zip(order, chosen, strict=True))
            dims = (tuple(axis for axis, at in placed if at == dim) for dim in range(len(shape)))
            found[Layout(base.mesh, tuple(dims))] = None
    return found


def _splits_in(rule: Rule, choice: CallLayouts) -> dict[str, Split]:
    splits: dict[str, Split] = {}
    tensors, layouts = rule.op.operands + rule.op.results, choice.operands + choice.results
    for dims, tensor, layout in zip(rule.operands + rule.results, tensors, layouts, strict=True):
        splits |= factor_splits(dims, tensor, layout)
    return {factor: split for factor, split in splits.items() if factor in rule.splittable}


def _roles(
    rule: Rule, axis: Axis, seen: Sequence[Mapping[str, Split]], problem: SearchProblem
) -> list[AxisRole]:
    roles: list[AxisRole] = [(tuple(_only(axis, splits)), ()) for splits in seen]
    if axis not in problem.free:
        return list(dict.fromkeys(roles)) or [_IDLE]
    factors = [*rule.splittable, *sorted(rule.expansion.factors if rule.expansion else ())]
    least = 2 if problem.exhaustive else axis.size
    roles += [(((f, (axis,)),), ()) for f in factors if rule.sizes.get(f, least) >= least]
    if problem.exhaustive:
        groups = [group for group in rule.linear_in if may_pass(rule, "sum", group)]
        roles += [((), ((axis, ("sum", group)),)) for group in groups]
    return list(dict.fromkeys([_IDLE, *roles]))


def _only(axis: Axis, splits: Mapping[str, Split]) -> Iterator[tuple[str, Split]]:
    for factor, split in sorted(splits.items()):
        if own := tidy(t for t in split if isinstance(t, Blocks) or t.name == axis.name):
            yield factor, own


def _together(roles: Sequence[AxisRole]) -> dict[str, Split]:
    splits: dict[str, Split] = {}
    for factor, split in itertools.chain.from_iterable(dim_splits for dim_splits, _ in roles):
        before = splits.get(factor, ())
        # Two axes that shard the same blocks nest inside them.
        splits[factor] = before + (axes_of(split) if before[:1] == split[:1] else split)
    return splits


def _expanded(rule: Rule, splits: Mapping[str, Split], mesh: Mesh) -> CallLayouts | None:
    operands = []
    for dims, tensor in zip(rule.operands, rule.op.operands, strict=True):
        found = [compose(dim, size, splits) for dim, size in zip(dims, tensor.shape, strict=True)]
        if None in found:
            return None
        operands.append(Layout(mesh, tuple(split or () for split in found)))
    return CallLayouts(tuple(operands), ())
