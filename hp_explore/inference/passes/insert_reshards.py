"""Gives each needed layout a reshard from the cheapest one at hand, with a route and a cause."""

from hp_explore.inference.passes.state import NeededLayout, PassState, ShardedCall, replace_steps
from hp_explore.inference.solver.reasons import weight_axes
from hp_explore.inference.steps import Reshard, ShardedValue, steps_of_kind
from hp_explore.layout import Axis, route
from hp_explore.layout.route import reshard_cost


def insert_reshards(state: PassState) -> None:
    row_parallel = _row_parallel_sums(state)

    def reshard(need: NeededLayout) -> Reshard:
        target, shape = need.target, need.target.value.type.shape
        size = target.value.type.dtype.itemsize
        source = min(need.held, key=lambda at: reshard_cost(at.layout, target.layout, shape, size))
        hops, cause = route(source.layout, target.layout, shape), need.why(source.layout)
        reduced = {axis for hop in hops if hop.reduction for axis in hop.axes}
        if not reduced.isdisjoint(row_parallel.get(source, ())):
            cause = cause._replace(text=f"{cause.text} The sum comes from a row-parallel layer.")
        return Reshard(source, target, hops, need.region, cause, stage=target.stage)

    replace_steps(state.ranks.steps, NeededLayout, reshard)


def _row_parallel_sums(state: PassState) -> dict[ShardedValue, set[Axis]]:
    """For each partial sum, the axes on which it comes from a row-parallel linear layer."""
    found: dict[ShardedValue, set[Axis]] = {}
    for step in steps_of_kind(ShardedCall, state.ranks.steps):
        for result in step.results:
            if partials := result.layout.partials:
                passed = (found.get(operand, ()) for operand in step.operands)
                axes = weight_axes(step.call, step.operands).union(*passed)
                found[result] = axes.intersection(axis for axis, _ in partials)
    return found
