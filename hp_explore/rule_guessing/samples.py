"""Operands on which to try an operator: several sizes, and values that expose a false rule."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from hp_explore.capture.calls.materialize import compute
from hp_explore.errors import TraceError
from hp_explore.graph.arguments import call_op
from hp_explore.graph.program import Call, Op, Value

MOST_ELEMENTS = 1 << 18  # In one operand of a trial.

_FLOATS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "mixed signs": lambda normal: normal,
    "small positive numbers": torch.sigmoid,
    "ties and zeros": torch.round,
    "huge and tiny numbers": lambda normal: normal * 1000 ** torch.randn_like(normal).clamp(-3, 3),
    "NaN and infinity": lambda normal: _spoiled(normal),
}


class Sample(NamedTuple):
    kind: str
    operands: list[torch.Tensor]
    results: list[torch.Tensor]

    @property
    def is_tame(self) -> bool:
        """Whether gradients can be compared. Among huge numbers they are mostly rounding."""
        return all((tensor.abs() < 1e4).all() for tensor in self.operands if tensor.requires_grad)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(operand.shape) for operand in self.operands)


def samples_for(call: Call) -> list[Sample]:
    """The samples that the operator accepts, the smallest first."""
    op, traced = call.op, [_traced(value) for value in call.operands]
    found = []
    for sizes in _size_tables(op, traced):
        for kind in _FLOATS:
            found.append(_sample(op, kind, _operands(op, traced, sizes, kind)))
    if all(tensor is not None for tensor in traced):
        found.append(_sample(op, "the traced values", [t for t in traced if t is not None]))
    return [sample for sample in found if sample is not None]


def _traced(value: Value) -> torch.Tensor | None:
    """The value's real data, if that is cheap to compute. Indices are hard to make up."""
    is_float = value.type.dtype.is_floating_point
    if value.type.numel > MOST_ELEMENTS or (is_float and value.producer is not None):
        return None
    try:
        return compute(value, "a guess")
    except TraceError:
        return None


def _size_tables(op: Op, traced: Sequence[torch.Tensor | None]) -> Iterator[dict[int, int]]:
    """New sizes for the traced ones. Equal sizes stay equal, as the operator may need them so."""
    sizes = sorted({size for operand in op.operands for size in operand.shape if size > 1})
    widest = max(operand.ndim for operand in op.operands)
    large = min(33, int(MOST_ELEMENTS ** (1 / max(widest, 1))) - len(sizes))
    common = math.gcd(*sizes)
    seen: list[dict[int, int]] = []

    def accepted(table: dict[int, int]) -> bool:
        shapes = [[table.get(size, size) for size in operand.shape] for operand in op.operands]
        if table in seen or max(map(math.prod, shapes)) > MOST_ELEMENTS:
            return False
        return any(_sample(op, kind, _operands(op, traced, table, kind)) for kind in _FLOATS)

    for first in (5, max(large, 2)):
        table = {size: first + index for index, size in enumerate(sizes)}
        if not accepted(table):
            # Some sizes are tied to each other or to an argument: keep ratios, or change the rest.
            table = {size: size // common * first for size in sizes}
            if not accepted(table):
                table = {}
                for index, size in enumerate(sizes):
                    if accepted(table | {size: first + index}):
                        table[size] = first + index
        if accepted(table):
            seen.append(table)
            yield table
    if accepted({}):
        yield {}


def _operands(
    op: Op, traced: Sequence[torch.Tensor | None], sizes: dict[int, int], kind: str
) -> list[torch.Tensor]:
    operands = []
    for operand, real in zip(op.operands, traced, strict=True):
        shape = tuple(sizes.get(size, size) for size in operand.shape)
        if operand.dtype.is_complex:
            tensor = torch.randn(shape, dtype=torch.complex128)
        elif operand.dtype.is_floating_point:
            tensor = _FLOATS[kind](torch.randn(shape, dtype=torch.float64))
        elif operand.dtype == torch.bool:
            tensor = torch.rand(shape) < 0.5
        elif real is not None and not sizes:
            tensor = real
        else:
            tensor = torch.randint(min(sizes.values(), default=2), shape)
        operands.append(tensor.to(operand.dtype))
    return operands


def _spoiled(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.flatten()
    for place, value in zip(torch.randperm(len(flat)), (math.nan, math.inf), strict=False):
        flat[place] = value
    return flat.reshape(tensor.shape)


def _sample(op: Op, kind: str, operands: list[torch.Tensor]) -> Sample | None:
    """In float64 if the operator takes it, so that rounding hides nothing."""
    for tensors in ([t.double() if t.is_floating_point() else t for t in operands], operands):
        pairs = zip(tensors, op.operands, strict=True)
        tensors = [tensor.detach().requires_grad_(each.requires_grad) for tensor, each in pairs]
        with contextlib.suppress(Exception):  # Whatever it raises, it does not take these.
            results = call_op(op, tensors, "cpu")
            if [result.ndim for result in results] == [result.ndim for result in op.results]:
                return Sample(kind, tensors, results)
    return None
