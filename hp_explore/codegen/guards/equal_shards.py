"""Finds the axes along which the generated code needs input shards of equal size."""

from collections.abc import Mapping

from hp_explore.codegen.select import Selector
from hp_explore.graph.program import Value
from hp_explore.inference.steps import Compute, Exchange, Reshard, Step, all_steps
from hp_explore.layout.split import axes_of
from hp_explore.rules.kernels import mean_part


def axes_needing_equal_shards(
    selector: Selector, names: Mapping[Value, Mapping[int, str]], in_formulas: set[str]
) -> list[str]:
    """The axes that shard a size which may vary, if the code assumes equal shards on them."""
    ranks = selector.ranks
    axes = {
        axis.name
        for value, named in names.items()
        for dim in named
        for axis in axes_of(ranks.sources[value].local.layout.dims[dim])
    }
    if not axes or in_formulas:  # A formula may stand for an unsharded size.
        return sorted(axes)
    resizes = (x for _, first in selector.in_use() for x in selector.select(first).resizes)
    if any(not factor.divided for resize in resizes for factor in resize.factors.values()):
        return sorted(axes)  # It computes an unsharded size as the local one times the ranks.
    return sorted(axes if any(_assumes(step, axes) for step in all_steps(ranks.steps)) else ())


def _assumes(step: Step, axes: set[str]) -> bool:
    if isinstance(step, Exchange):
        return any(axis.name in axes for axis in step.communication.axes)
    if isinstance(step, Compute):
        # Any other call that has a size in it is right at that size only, which is then fixed.
        partial = {axis.name for local in step.results for axis, _ in local.layout.partials}
        return step.local.fn is mean_part and not axes.isdisjoint(partial)
    if not isinstance(step, Reshard) or step.source.value.is_stored or step.offsets:
        return False
    hops = [x for x in (*step.forward, *step.backward) if any(a.name in axes for a in x.axes)]
    is_number = step.source.value.type.ndim == 0
    return any(
        not is_number or hop.reduction == "avg" or hop.kind not in ("all_reduce", "pend")
        for hop in hops
    )
