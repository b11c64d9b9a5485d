"""Sums of products: every one of them is an einsum."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from hp_explore.graph.program import Operand
from hp_explore.rules.binding import Bound, NoRule
from hp_explore.rules.dims import broadcast, is_inexact, is_tensor, letters, positions
from hp_explore.rules.registry import rule
from hp_explore.rules.rule import Dim, Rule, factors_in, product

_BECAUSE = "each rank has all that its part of the product needs"


def contraction(
    call: Bound, factors: Mapping[Operand, Sequence[Dim]], result: Sequence[Dim], plus: Any = None
) -> Rule:
    """A factor that the result lacks is summed over; `plus` is broadcast and added once."""
    sizes: dict[Dim, int] = {}
    for operand, dims in factors.items():
        for dim, size in zip(dims, operand.shape, strict=False):
            sizes[dim] = size if sizes.get(dim, 1) == 1 else sizes[dim]
    operands, broadcasts = {}, False
    for operand, dims in factors.items():
        pairs = zip(dims, operand.shape, strict=False)
        operands[operand] = own = [dim if size == sizes[dim] else None for dim, size in pairs]
        broadcasts |= None in own
    if is_tensor(plus):
        operands[plus] = broadcast(plus.shape, call.result.shape, result)
    kept = factors_in(result)
    made = replace(
        call.rule(operands, result, because=_BECAUSE),
        reductions={factor: "sum" for factor in factors_in(sizes) if factor not in kept},
        flops=2 * math.prod(sizes.values()),
        # Torch does not sum an empty part of a factor that another operand broadcasts.
        handles_empty=not broadcasts,
    )
    return made.multilinear(*factors, plus=plus)


def _matmul(call: Bound, left: Operand, right: Operand, plus: Any = None) -> Rule:
    batch: list[Dim] = [f"b{index}" for index in range(max(left.ndim, right.ndim) - 2)]
    rows: list[Dim] = ["i"] if left.ndim > 1 else []
    columns: list[Dim] = ["j"] if right.ndim > 1 else []
    factors = {
        left: [*batch, *rows, "k"][-left.ndim :],
        right: [*batch, "k", *columns][-right.ndim :],
    }
    kept = [] if call.op.name == "addbmm" else batch
    return contraction(call, factors, [*kept, *rows, *columns], plus)


@rule("matmul rmatmul linalg_matmul mm bmm mv dot vdot")
def matmul(call: Bound) -> Rule:
    """Batch, rows and columns are free; splitting the inner dimension leaves a partial sum."""
    left = call.first
    (right,) = [operand for operand in call.op.operands if operand.index != left.index]
    return _matmul(call, right, left) if call.op.name == "rmatmul" else _matmul(call, left, right)


@rule("addmm addmv baddbmm addbmm")
def matmul_plus(call: Bound) -> Rule:
    """As `matmul`; under a partial sum, the added term is added on one rank only."""
    left, right = call.get("mat1", "mat", "batch1"), call.get("mat2", "vec", "batch2")
    if left is None:
        raise NoRule("a deprecated order of arguments")
    made = _matmul(call, left, right, call.first)
    # With nothing to multiply, the others do not broadcast or scale the added term as usual.
    return made if call.op.name == "addmm" and is_inexact(left) else made.without_empty_shards()


@rule("linear bilinear")
def linear(call: Bound) -> Rule:
    """Split by output features it is column-parallel; by input features, row-parallel.

    The batch is free. A row-parallel layer leaves a partial sum, and adds its bias once.
    """
    inputs = [call.input1, call.input2] if call.op.name == "bilinear" else [call.first]
    batch: list[Dim] = [f"b{index}" for index in range(inputs[0].ndim - 1)]
    inner: list[Dim] = ["k", "l"] if len(inputs) == 2 else ["k"]
    features: list[Dim] = ["j"] if call.weight.ndim > 1 else []
    factors = {operand: [*batch, dim] for operand, dim in zip(inputs, inner, strict=True)}
    factors[call.weight] = [*features, *inner]
    made = contraction(call, factors, [*batch, *features], call.bias)
    return made if len(inputs) == 1 else made.without_empty_shards()


@rule("outer ger addr inner tensordot linalg_vecdot")
def general_product(call: Bound) -> Rule:
    """Dimensions that reach the result are free; those that are summed leave a partial sum."""
    name = call.op.name
    plus = call.first if name == "addr" else None
    tensors = [operand for operand in call.op.operands if operand != plus]
    if len(tensors) != 2 or sum(map(is_tensor, call.op.args)) < len(call.op.operands):
        raise NoRule("operands by keyword")
    left, right = tensors
    dims = letters(left.ndim + right.ndim)
    first, second = dims[: left.ndim], dims[left.ndim :]
    if name == "linalg_vecdot":
        dims = dims[: max(left.ndim, right.ndim)]
        first, second = dims[len(dims) - left.ndim :], dims[len(dims) - right.ndim :]
        result = [dim for index, dim in enumerate(dims) if index != call.dim % max(len(dims), 1)]
        return contraction(call, {left: first, right: second}, result)
    pairs = _paired(call, left, right)
    for one, other in pairs:
        second[other] = first[one]
    summed = [first[one] for one, _ in pairs]
    result = [dim for dim in first + second if dim not in summed]
    return contraction(call, {left: first, right: second}, result, plus)


def _paired(call: Bound, left: Operand, right: Operand) -> list[tuple[int, int]]:
    if call.op.name == "inner":
        return [(-1, -1)] if left.ndim and right.ndim else []
    if call.op.name != "tensordot":
        return []
    dims = call.dims if call.has("dims") else (call.dims_self, call.dims_other)
    if isinstance(dims, int):
        return [(left.ndim - dims + index, index) for index in range(dims)]
    if not dims[0]:
        return []
    return list(zip(positions(dims[0], left), positions(dims[1], right), strict=True))


@rule("einsum")
def einsum(call: Bound) -> Rule:
    """Letters in the result are free; splitting any other leaves a partial sum."""
    equation = call.op.args[0]
    if not isinstance(equation, str):
        raise NoRule("the sublist form")
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = [re.findall(r"\.\.\.|\w", term) for term in given.split(",")]
    spare = [
        operand.ndim - len(term) + 1 for operand, term in zip(call.op.operands, terms, strict=True)
    ]
    widest = max((n for n, term in zip(spare, terms, strict=True) if "..." in term), default=0)
    batch: list[Dim] = [f"b{index}" for index in range(widest)]

    def spelt(term: list[str], width: int) -> list[Dim]:
        return [
            dim for name in term for dim in (batch[widest - width :] if name == "..." else [name])
        ]

    once = sorted(name for name in set(given) if name.isalpha() and given.count(name) == 1)
    result = re.findall(r"\.\.\.|\w", wanted) if arrow else ["...", *once]
    factors = dict(zip(call.op.operands, map(spelt, terms, spare), strict=True))
    repeated = [dim for dims in factors.values() for dim in dims if dims.count(dim) > 1]
    made = contraction(call, factors, spelt(result, widest))
    return made.whole(repeated, "it reads a diagonal")


@rule("linalg_multi_dot chain_matmul")
def matrix_chain(call: Bound) -> Rule:
    """The first rows and last columns are free; splitting any other leaves a partial sum."""
    tensors = call.op.operands
    dims = letters(len(tensors) + 1)
    factors = {each: dims[n : n + 2] for n, each in enumerate(tensors)}
    result = [dims[0]] * (tensors[0].ndim - 1) + [dims[-1]] * (tensors[-1].ndim - 1)
    factors[tensors[0]] = dims[:2][-tensors[0].ndim :]
    flops = sum(2 * one.numel * other.shape[-1] for one, other in itertools.pairwise(tensors))
    return contraction(call, factors, result).costing(flops)


@rule("kron")
def kronecker(call: Bound) -> Rule:
    """Each result dimension is the product of one of each operand; both may be split."""
    left, right = call.first, call.other
    ndim = call.result.ndim
    if not left.numel or not right.numel:
        raise NoRule("an empty tensor")
    outer, inner = letters(2 * ndim)[:ndim], letters(2 * ndim)[ndim:]
    padded = [(1,) * (ndim - operand.ndim) + operand.shape for operand in (left, right)]
    parts = [
        [(str(dim), size) for dim, size in zip(dims, shape, strict=True)]
        for dims, shape in zip((outer, inner), padded, strict=True)
    ]
    operands = {
        operand: [product(part) for part in own[ndim - operand.ndim :]]
        for operand, own in zip((left, right), parts, strict=True)
    }
    result = [product(*pair) for pair in zip(*parts, strict=True)]
    return call.rule(operands, result, because=_BECAUSE).multilinear(left, right)


@rule("_grouped_mm grouped_mm")
def grouped_matmul(call: Bound) -> Rule:
    """Rows in groups, each with its own matrix: columns are free and the inner dimension sums."""
    left, right, *others = call.op.operands
    if (left.ndim, right.ndim) != (2, 3) or len(others) != 1:
        raise NoRule("another arrangement of groups")
    made = call.rule({left: ["i", "k"], right: ["group", "k", "j"]}, ["i", "j"], because=_BECAUSE)
    made = made.whole(["i", "group"], "which rows belong to which group depends on the data")
    # The kernel takes only rows that fill a multiple of 16 bytes.
    made = replace(made, aligned=dict.fromkeys("kj", 16 // left.dtype.itemsize))
    return made.reduces(["k"]).multilinear(left, right).costing(2 * left.numel * right.shape[2])
