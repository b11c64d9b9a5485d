"""Which dimensions of a call's tensors are one and the same, where the call plainly shows it.

This serves labels only. Layouts come from the rules, which are exact.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from hp_explore.graph.arguments import fill, results_of
from hp_explore.graph.op_names import RESHAPES
from hp_explore.graph.program import Op

# A tensor's place among the operands and then the results, and one of its dimensions.
Dim = tuple[int, int]
# One dimension, and the one or several that it is made of.
Link = tuple[Dim, tuple[Dim, ...]]
Shape = tuple[int, ...]

_PRODUCTS = frozenset({"matmul", "mm", "bmm", "addmm", "baddbmm"})
_MIXES_DIMENSIONS = frozenset(
    {"einsum", "tensordot", "getitem", "grouped_mm", "_grouped_mm", "outer", "cond", "while_loop"}
)


def links_of(op: Op) -> list[Link]:
    shapes = [kind.shape for kind in (*op.operands, *op.results)]
    made = len(op.operands)
    if not op.operands or not op.results:
        return []
    if op.name in RESHAPES:
        return list(_reshaped(shapes[0], shapes[made], made))
    pairs = _pairs(op, shapes, made)
    return [(a, (b,)) for a, b in pairs if shapes[a[0]][a[1]] == shapes[b[0]][b[1]]]


def _pairs(op: Op, shapes: Sequence[Shape], made: int) -> Iterator[tuple[Dim, Dim]]:
    last = [len(shape) - 1 for shape in shapes]
    if op.name == "linear" and made > 1 and last[1] == 1:
        yield from (((0, dim), (made, dim)) for dim in range(last[0]))
        yield (0, last[0]), (1, 1)
        yield from (
            ((weight, 0), (made, last[made])) for weight in range(1, made) if shapes[weight]
        )
    elif op.name == "embedding" and last[1] == 1:
        yield from (((0, dim), (made, dim)) for dim in range(last[0] + 1))
        yield (1, 1), (made, last[made])
    elif op.name in _PRODUCTS:
        left, right = made - 2, made - 1
        if min(last[left], last[right]) > 0:
            yield (left, last[left]), (right, last[right] - 1)
            yield (left, last[left] - 1), (made, last[made] - 1)
            yield (right, last[right]), (made, last[made])
            yield from _aligned(shapes, left, made, skip=2)
            yield from _aligned(shapes, right, made, skip=2)
    elif op.aliases is not None and made == 1:
        yield from _viewed(op)
    elif op.name.startswith("conv"):
        yield (0, 0), (made, 0)
    elif op.name == "scaled_dot_product_attention":
        yield from _aligned(shapes, 0, made, skip=1)
        yield (2, last[2]), (made, last[made])
    elif op.name not in _MIXES_DIMENSIONS:
        for result in range(made, len(shapes)):
            if op.name in ("cat", "concat") or all(_fits(s, shapes[result]) for s in shapes[:made]):
                for operand in range(made):
                    yield from _aligned(shapes, operand, result)
            elif last[0] == last[result]:
                yield from _aligned(shapes, 0, result)


def _fits(shape: Shape, result: Shape) -> bool:
    sizes = zip(reversed(shape), reversed(result), strict=False)
    return len(shape) <= len(result) and all(size in (1, full) for size, full in sizes)


def _aligned(
    shapes: Sequence[Shape], operand: int, result: int, skip: int = 0
) -> Iterator[tuple[Dim, Dim]]:
    """As broadcasting lines them up. A 1 is there for that alone, unless it is a batch of one."""
    offset = len(shapes[result]) - len(shapes[operand])
    for dim, size in enumerate(shapes[operand][: len(shapes[operand]) - skip]):
        if offset >= 0 and (size > 1 or dim == offset == 0):
            yield (operand, dim), (result, dim + offset)


def _viewed(op: Op) -> Iterator[tuple[Dim, Dim]]:
    """Take the same views of a meta tensor whose strides tell its dimensions apart."""
    (operand,) = op.operands
    strides = [*itertools.accumulate(operand.shape, lambda s, n: s * (n + 1), initial=2)][:-1]
    marked = torch.empty_strided(operand.shape, strides, dtype=operand.dtype, device="meta")
    args, kwargs = fill((op.args, dict(op.kwargs)), [marked], "meta")
    try:
        views = results_of(op.fn(*args, **kwargs))
    except RuntimeError:  # It needs dense memory, as `view_as_complex` does.
        return
    for index, view in enumerate(views, 1):
        for dim, stride in enumerate(view.stride()):
            if stride in strides:
                yield (0, strides.index(stride)), (index, dim)


def _reshaped(before: Shape, after: Shape, made: int) -> Iterator[Link]:
    """Dimensions that stay, and those that merge into one or come out of one."""
    sides = [
        [(place, dim, size) for dim, size in enumerate(shape) if size > 1]
        for place, shape in ((0, before), (made, after))
    ]
    if before[:1] == after[:1] == (1,):
        yield (0, 0), ((made, 0),)
    while all(sides) and 0 not in before:
        groups = [[side.pop(0)] for side in sides]
        while len(set(sizes := [math.prod(size for *_, size in g) for g in groups])) > 1:
            smaller = sizes.index(min(sizes))
            if not sides[smaller]:  # A view as another dtype changes the count.
                return
            groups[smaller].append(sides[smaller].pop(0))
        whole, parts = sorted(groups, key=len)
        if len(whole) == 1:
            yield whole[0][:2], tuple(part[:2] for part in parts)
