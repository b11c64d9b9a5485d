"""Whether generated code takes for granted that all ranks were given shards of one size."""

from collections.abc import Mapping

from hp_explore.codegen.select import Forms
from hp_explore.graph.program import Value
from hp_explore.inference.steps import Compute, Reshard, Step, all_steps
from hp_explore.layout.split import axes_of
from hp_explore.rules.kernels import mean_part


def axes_needing_equal_shards(forms: Forms, names: Mapping[Value, Mapping[int, str]]) -> list[str]:
    """Of the axes that split a size which may vary. Plain data parallelism needs none."""
    ranks = forms.ranks
    axes = {
        axis.name
        for value, named in names.items()
        for dim in named
        for axis in axes_of(ranks.sources[value].local.layout.dims[dim])
    }
    if not axes:
        return []
    resizes = (x for _, first in forms.in_use() for x in forms.verdict(first).resizes)
    if any(not factor.divided for resize in resizes for factor in resize.factors.values()):
        return sorted(axes)  # It takes a shard's size times the number of ranks for the whole's.
    return sorted(axes if any(_assumes(step, axes) for step in all_steps(ranks.steps)) else ())


def _assumes(step: Step, axes: set[str]) -> bool:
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
