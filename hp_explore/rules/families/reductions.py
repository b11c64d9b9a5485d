"""Operators that collapse dimensions."""

import math
from typing import Any

import torch

from hp_explore.graph.program import Operand
from hp_explore.rules import expansions
from hp_explore.rules.binding import Bound, NoRule
from hp_explore.rules.dims import is_inexact, is_tensor, letters, pick, positions
from hp_explore.rules.families.elementwise import extremum
from hp_explore.rules.means import mean_over
from hp_explore.rules.per_rank import LocalCall
from hp_explore.rules.registry import rule
from hp_explore.rules.rule import Dim, Rule

_BECAUSE = "each slice along the reduced dimensions lies on one rank"
_LEAVES = {
    **dict.fromkeys(["sum", "nansum", "count_nonzero"], "sum"),
    **dict.fromkeys(["amax", "max", "any"], "max"),
    **dict.fromkeys(["amin", "min", "all"], "min"),
    "prod": "prod",
}


def _reduced(call: Bound) -> list[int]:
    dim = call.get("dim")
    if dim in ((), []) and call.result.shape == call.first.shape:
        return []
    return positions(dim, call.first)


def _collapsing(call: Bound, reduced: list[int], leading: int = 0) -> tuple[Rule, list[Dim]]:
    """The rule without a word on the collapsed dimensions, and those dimensions."""
    dims = letters(call.first.ndim)
    keeps = call.result.ndim - leading == len(dims)
    result = [
        None if i in reduced else dim for i, dim in enumerate(dims) if keeps or i not in reduced
    ]
    made = call.rule({call.first: dims}, [*[None] * leading, *result], because=_BECAUSE)
    return made, pick(dims, reduced)


@rule("sum nansum count_nonzero prod amax amin any all")
def reduction(call: Bound) -> Rule:
    """Splitting a reduced dimension leaves that reduction partial."""
    name = call.op.name
    made, reduced = _collapsing(call, _reduced(call))
    if not call.first.numel and name != "sum":
        return made.whole(reduced, "there is nothing to reduce")
    made = made.reduces(reduced, _LEAVES[name])
    if name in ("nansum", "count_nonzero") or (
        name in ("any", "all") and call.first.dtype.is_signed
    ):
        return made
    passing = {"sum", "avg"} if name == "sum" else {_LEAVES[name]}
    made = made.linear(call.first, reductions=frozenset(passing))
    return made.with_empty_shards() if name == "sum" else made


@rule("mean")
def mean(call: Bound) -> Rule:
    """Splitting a reduced dimension leaves a partial sum, each rank weighted by its share."""
    made, reduced = _collapsing(call, _reduced(call))
    return mean_over(call, made, reduced).linear(call.first)


@rule("max min argmax argmin")
def extreme(call: Bound) -> Rule:
    """Over a split dimension, the ranks agree on the extreme and then on its first position."""
    name, tensor = call.op.name, call.first
    if len(call.op.operands) == 2:
        return extremum(call)
    if name in ("max", "min") and not call.has("dim"):
        return reduction(call)
    reduced = _reduced(call)
    made, dims = _collapsing(call, reduced)
    made = made.whole(dims, "the position of the extreme depends on every element along it")
    if not tensor.numel or tensor.dtype == torch.bool:
        return made
    options = {"largest": "max" in name, "keepdim": call.result.ndim == tensor.ndim}
    calls = LocalCall(expansions.extreme, (tensor, reduced, "arg" not in name), options)
    because = "The ranks agree on the extreme value, and then on the first position that has it."
    return made.expanded(dims, calls, because)


def _in_steps(call: Bound, because: str, steps: Any, *options: Any) -> Rule:
    """A reduction that, over a split dimension, is made of sums and maxima."""
    reduced, tensor = _reduced(call), call.first
    made, dims = _collapsing(call, reduced)
    made = made.whole(dims, "every element along it enters the result")
    if steps is None or not tensor.dtype.is_floating_point or not tensor.numel:
        return made
    shared = {"keepdim": call.result.ndim == tensor.ndim, "dtype": call.result.dtype}
    return made.expanded(dims, LocalCall(steps, (tensor, reduced, *options), shared), because)


@rule("var std var_mean std_mean")
def spread(call: Bound) -> Rule:
    """Over a split dimension, the ranks agree on the mean and then add up squared distances."""
    correction = call.get("correction", default=int(call.get("unbiased", default=True)))
    count = math.prod(call.first.shape[dim] for dim in _reduced(call))
    steps = expansions.spread if count > correction else None
    because = "The ranks agree on the mean, and then add up their squared distances from it."
    name = call.op.name
    return _in_steps(call, because, steps, count - correction, "std" in name, "mean" in name)


@rule("logsumexp special_logsumexp")
def logsumexp(call: Bound) -> Rule:
    """Over a split dimension, the ranks agree on the maximum and then add up exponentials."""
    because = "The ranks agree on the maximum, and then add up their exponentials."
    return _in_steps(call, because, expansions.logsumexp)


@rule("nanmean")
def nanmean(call: Bound) -> Rule:
    """Over a split dimension, the ranks agree on the count and each divides its sum by that."""
    return _in_steps(call, "The ranks agree on how many numbers there are.", expansions.nanmean)


@rule("norm linalg_vector_norm linalg_norm linalg_matrix_norm")
def norm(call: Bound) -> Rule:
    """Over a split dimension, a p-norm adds up powers; other norms need theirs unsharded."""
    name, order = call.op.name, call.get("p", "ord", default=2)
    of_matrices = name != "linalg_vector_norm" and len(_reduced(call)) == 2
    if order == "fro" or (name == "linalg_norm" and call.get("ord") is None):
        order, of_matrices = 2, False
    # Higher powers would overflow sooner than in torch's own kernel.
    plain = isinstance(order, int | float) and (1 <= order <= 4 or math.isinf(order))
    plain = plain and (name == "norm" or not of_matrices)
    because = "The ranks add up their powers, and the root is taken of the total."
    return _in_steps(call, because, expansions.norm if plain else None, order)


@rule("median nanmedian mode kthvalue aminmax quantile nanquantile")
def order_statistic(call: Bound) -> Rule:
    """The reduced dimension must be unsharded; the others are free."""
    fractions = call.get("q")
    made, dims = _collapsing(call, _reduced(call), fractions.ndim if is_tensor(fractions) else 0)
    return made.whole(dims, "every element along it affects the result")


@rule("sum_to_size")
def sum_to_size(call: Bound) -> Rule:
    """The reverse of a broadcast: splitting a summed dimension leaves a partial sum."""
    tensor: Operand = call.first
    dims, extra = letters(tensor.ndim), tensor.ndim - call.result.ndim
    sizes = zip(dims[extra:], tensor.shape[extra:], call.result.shape, strict=True)
    result = [dim if before == after else None for dim, before, after in sizes]
    if not call.has("size") or not (is_inexact(tensor) or tensor.dtype == torch.int64):
        raise NoRule("a shard with nothing to sum would keep its narrow dtype")
    made = call.rule({tensor: dims}, result, because=_BECAUSE).linear(tensor)
    made = made.reduces(dim for dim in dims if dim not in result)
    return made.adapted(lambda splits: call.replace(size=splits.result_shape()))


@rule("histc bincount count_each")
def counting(call: Bound) -> Rule:
    """If the arguments fix the bins, each rank counts its own elements: a partial sum."""
    if call.op.name == "histc":
        fixed = call.min != call.max
    else:
        fixed = call.op.name == "count_each" or call.result.shape == (call.minlength,)
    if not fixed:
        return call.gathered("the bins depend on the smallest and largest of all elements")
    dims = letters(call.first.ndim)
    made = call.rule(dict.fromkeys(call.op.operands, dims), [None], because=_BECAUSE)
    return made.reduces(dims).linear(call.get("weights"))


@rule("dist")
def distance(call: Bound) -> Rule:
    """When anything is split, it runs as the norm of the difference."""
    made = call.gathered("every element enters the result")
    calls = LocalCall(expansions.distance, (call.first, call.other, call.p))
    return made.expanded(made.whole_because, calls, "The ranks take the norm of the difference.")
