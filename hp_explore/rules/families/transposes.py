"""Operators that reorder dimensions, and diagonals."""

from hp_explore.rules.binding import Bound
from hp_explore.rules.dims import letters, pick, positions
from hp_explore.rules.registry import rule
from hp_explore.rules.rule import Dim, Rule


def _order(call: Bound) -> list[int]:
    name, tensor = call.op.name.removesuffix("_copy"), call.first
    order = list(range(tensor.ndim))
    if tensor.ndim < 2:
        return order
    if name == "permute":
        return positions(call.dims, tensor)
    if name in ("T", "t", "H", "numpy_T"):
        return order[::-1]
    if name in ("movedim", "moveaxis"):
        sources, destinations = positions(call.source, tensor), positions(call.destination, tensor)
        order = [dim for dim in order if dim not in sources]
        for destination, source in sorted(zip(destinations, sources, strict=True)):
            order.insert(destination, source)
        return order
    one, other = (-2, -1)
    if name not in ("mT", "mH", "adjoint"):
        one, other = (call.axis0, call.axis1) if name == "swapaxes" else (call.dim0, call.dim1)
    order[one], order[other] = order[other], order[one]
    return order


@rule(
    """permute permute_copy transpose transpose_copy swapaxes swapdims movedim moveaxis t t_copy T
    H mT mH adjoint numpy_T"""
)
def permutation(call: Bound) -> Rule:
    """Each split moves with its dimension."""
    dims = letters(call.first.ndim)
    because = "each split moves with its dimension"
    made = call.rule({call.first: dims}, pick(dims, _order(call)), because=because)
    return made.selects(call.first).with_empty_shards()


@rule("rot90")
def rotation(call: Bound) -> Rule:
    """Dimensions outside the rotated plane may be split."""
    plane = positions(call.dims, call.first)
    dims = [None if index in plane else dim for index, dim in enumerate(letters(call.first.ndim))]
    return call.rule({call.first: dims}, dims, because="each plane lies on one rank").selects(
        call.first
    )


@rule("diagonal diagonal_copy linalg_diagonal diag_embed diagonal_scatter")
def diagonal(call: Bound) -> Rule:
    """Dimensions outside the plane of the diagonal may be split."""
    name, tensor = call.op.name, call.first
    matrices = call.result if name == "diag_embed" else tensor
    plane = positions([call.dim1, call.dim2], matrices)
    dims: list[Dim] = [None if i in plane else dim for i, dim in enumerate(letters(matrices.ndim))]
    line = [*filter(None, dims), None]
    because = "each diagonal lies on one rank"
    if name == "diagonal_scatter":
        return call.rule({tensor: dims, call.src: line}, dims, because=because).selects(
            tensor, call.src
        )
    if name == "diag_embed":
        return call.rule({tensor: line}, dims, because=because).selects(tensor, fill=0)
    return call.rule({tensor: dims}, line, because=because).selects(tensor)
