"""The ways to run one call that the search considers."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hp_explore.graph.program import Value
from hp_explore.inference.solver.projection import compose
from hp_explore.inference.solver.strategy import Passes, factor_splits, may_pass, realise
from hp_explore.inference.steps import Compute
from hp_explore.layout import Axis, Blocks, Layout, Split
from hp_explore.layout.layout import Partials
from hp_explore.layout.split import axes_of, tidy
from hp_explore.plan import Plan
from hp_explore.planning.search.problem import SearchProblem, splitting_axes
from hp_explore.rules import Rule


class CallLayouts(NamedTuple):
    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]  # Empty where the call is expanded into simpler ones.
    split: tuple[Axis, ...] = ()
    passed: Partials = ()


# What one mesh axis does in a call: the factors that it splits, or the reduction that it carries.
AxisRole = tuple[tuple[tuple[str, Split], ...], tuple[tuple[Axis, object], ...]]
_IDLE: AxisRole = ((), ())


def layouts_of(step: Compute) -> CallLayouts:
    operands, results = ([at.layout for at in side] for side in (step.operands, step.results))
    return CallLayouts(tuple(operands), tuple(results), step.split, step.passed)


def possible_layouts(
    rule: Rule, seen: Sequence[CallLayouts], problem: SearchProblem
) -> list[CallLayouts]:
    """Those `seen` in examples, and every way to give each axis a role."""
    replicated = [Layout.replicated(problem.mesh, operand.ndim) for operand in rule.op.operands]
    found = dict.fromkeys(seen)
    seen_splits = [_splits_in(rule, choice) for choice in seen]
    roles = [_roles(rule, axis, seen_splits, problem) for axis in problem.axes]
    for chosen in [(), *itertools.product(*roles)]:
        passes: Passes = {axis: how for _, passed in chosen for axis, how in passed}  # type: ignore[misc]
        # The order of two axes on one dimension decides only who holds which piece.
        for ordered in itertools.permutations(chosen) if problem.exhaustive else [chosen]:
            splits = _together(ordered)
            if rule.expansion and not rule.expansion.factors.isdisjoint(splits):
                choice = None if passes else _expanded(rule, splits, replicated)
            elif strategy := realise(rule, problem.mesh, splits, passes, replicated):
                choice = CallLayouts(
                    strategy.operands, strategy.results, strategy.split_axes, strategy.passed
                )
            else:
                choice = None
            if choice:
                found[choice] = None
    return list({choice[:2]: choice for choice in found}.values())


def plain_layouts(value: Value, base: Plan) -> dict[Layout, None]:
    """Each axis on one dimension of `value` or on none, in every order."""
    shape, axes, found = value.type.shape, splitting_axes(base), dict[Layout, None]()
    places = [None, *(dim for dim, size in enumerate(shape) if size > 1)]
    for order in itertools.permutations(axes):
        for chosen in itertools.product(places, repeat=len(axes)):
            placed = list(zip(order, chosen, strict=True))
            dims = (tuple(axis for axis, at in placed if at == dim) for dim in range(len(shape)))
            found[Layout(base.mesh, tuple(dims))] = None
    return found


def _splits_in(rule: Rule, choice: CallLayouts) -> dict[str, Split]:
    splits: dict[str, Split] = {}
    tensors = rule.op.operands + rule.op.results
    for dims, tensor, layout in zip(
        rule.operands + rule.results, tensors, choice.operands + choice.results, strict=True
    ):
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
        # Two axes that each cut the same blocks cut them one after the other.
        splits[factor] = before + (axes_of(split) if before[:1] == split[:1] else split)
    return splits


def _expanded(
    rule: Rule, splits: Mapping[str, Split], replicated: Sequence[Layout]
) -> CallLayouts | None:
    operands = []
    for dims, tensor, layout in zip(rule.operands, rule.op.operands, replicated, strict=True):
        dim_splits = [
            compose(dim, size, splits) for dim, size in zip(dims, tensor.shape, strict=True)
        ]
        if None in dim_splits:
            return None
        operands.append(Layout(layout.mesh, tuple(split or () for split in dim_splits)))
    return CallLayouts(tuple(operands), ())
