"""Operators whose rule is that nothing may be split, and why."""

from hp_explore.rules.binding import Bound
from hp_explore.rules.registry import rule
from hp_explore.rules.rule import Rule


@rule("nonzero argwhere unique unique_consecutive masked_select linalg_lstsq")
def sized_by_data(call: Bound) -> Rule:
    """The result's shape depends on the data, so no layout can express which rank has what."""
    made = call.gathered("the shape of the result depends on the values of all ranks")
    return made.selects(call.first) if call.op.name == "masked_select" else made


@rule("diag diagflat trace block_diag put masked_scatter")
def placed_by_position(call: Bound) -> Rule:
    """An element's place depends on its global position, but a partial sum passes."""
    made = call.gathered("where an element goes depends on its position in the full tensor")
    positions = [call.get("index"), call.get("mask")]
    return made.linear(*(each for each in call.op.operands if each not in positions))


@rule("cov corrcoef pdist linalg_tensorinv linalg_tensorsolve")
def one_problem(call: Bound) -> Rule:
    """There is no batch: the operand is one problem."""
    return call.gathered("any part of the result may depend on any element")
