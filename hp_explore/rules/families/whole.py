"""Operators whose rule is that nothing may be split, and why."""

from collections.abc import Mapping

from hp_explore.graph.program import Operand
from hp_explore.layout.split import Split, axes_of, is_even
from hp_explore.rules import kernels
from hp_explore.rules.binding import Bound
from hp_explore.rules.per_rank import LocalCall
from hp_explore.rules.registry import rule
from hp_explore.rules.rule import Dim, Implementation, Rule


@rule("nonzero argwhere unique unique_consecutive masked_select linalg_lstsq routed_rows")
def sized_by_data(call: Bound) -> Rule:
    """The result's shape depends on the data, so no layout can express which rank has what."""
    made = call.gathered("the shape of the result depends on the values of all ranks")
    return made.selects(call.first) if call.op.name == "masked_select" else made


@rule("diag diagflat trace block_diag put")
def placed_by_position(call: Bound) -> Rule:
    """An element's place depends on its global position, but a partial sum passes."""
    made = call.gathered("where an element goes depends on its position in the full tensor")
    positions = [call.get("index"), call.get("mask")]
    return made.linear(*(each for each in call.op.operands if each not in positions))


@rule("masked_scatter")
def masked_scatter(call: Bound) -> Rule:
    """Where an element goes depends on the whole mask, unless a plan says `own_rows`."""
    tensor, mask, source = call.first, call.mask, call.get("source", "tensor")
    made = placed_by_position(call)
    if not source.ndim or tensor.shape != call.result.shape or call.op.mutates:
        return made
    if mask.ndim != tensor.ndim or not mask.ndim or mask.shape[0] != tensor.shape[0]:
        return made

    def accepts(splits: Mapping[str, Split]) -> bool:
        split = splits["row"]
        sizes = tensor.shape[0], source.shape[0]
        return split == axes_of(split) and all(is_even(size, split) for size in sizes)

    dims: dict[Operand, list[Dim]] = {
        each: ["row", *[None] * (each.ndim - 1)] for each in (tensor, mask, source)
    }
    because = "each rank's part of the source fills its own rows, which it checks"
    own = call.rule(dims, dims[tensor], because=because).only_if(accepts)
    own = own.adapted(lambda splits: LocalCall(kernels.scatter_own_rows, (tensor, mask, source)))
    return made.offering(Implementation("own_rows", own, frozenset({"row"})))


@rule("cov corrcoef pdist linalg_tensorinv linalg_tensorsolve")
def one_problem(call: Bound) -> Rule:
    """There is no batch: the operand is one problem."""
    return call.gathered("any part of the result may depend on any element")
