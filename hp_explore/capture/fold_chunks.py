"""Recording `cat([f(piece) for piece in x.split(n)])` as `f(x)`, where that is the same.

Models do this to bound their memory. Left as it is, the split would gather a sharded batch.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from hp_explore.graph.arguments import fill
from hp_explore.graph.program import Call, Op, Operand, Program, Value
from hp_explore.graph.pytree import substitute
from hp_explore.graph.walk import readers, regions_in

_BINARY = frozenset({"add", "sub", "mul", "div"})
_UNARY = frozenset({"to", "float", "neg", "exp", "tanh", "sigmoid", "relu", "gelu", "silu"})
_LONGEST_CHAIN = 64

Pieces = tuple[Value, ...]


class _Unsplit(NamedTuple):
    value: Value
    dim: int | None = None  # The one that was split, counted from the end; None if it is shared.
    sizes: tuple[int, ...] = ()


class _NotChunks(Exception):
    pass


def fold_chunks(program: Program) -> None:
    joins = [c for c in program.calls if c.op.name in ("cat", "concat") and len(c.operands) > 1]
    if not joins or not any(call.op.name in ("split", "chunk") for call in program.calls):
        return
    regions, read_by = list(regions_in(program.root)), readers(program)
    seen = {v for region in regions for v in (*region.inputs.values(), *region.outputs.values())}
    seen.update(program.updates.values())
    ops: dict[Any, Op] = {}  # Repeated layers must go on sharing them.
    instead: dict[Any, list[Call]] = {}
    recorded = set(program.calls)
    for join in joins:
        chain = _Chain(join, ops)
        try:
            unsplit = chain.unsplit(join.operands, _LONGEST_CHAIN)
        except _NotChunks:
            continue
        (result,), inner = join.results, {v for call in chain.old for v in call.results}
        dim = _argument(join.op, 1, "dim", 0)
        if (
            chain.new
            and unsplit.value.type == result.type
            and type(dim) is int
            and unsplit.dim == dim % result.type.ndim - result.type.ndim
            and chain.old <= recorded
            and seen.isdisjoint(inner)
            and all(inner.isdisjoint(call.operands) for call in chain.new)
            and all(c is join or c in chain.old for v in inner for c in read_by.get(v, ()))
        ):
            program.chunk_loops |= {(span.file, span.function) for span in join.spans[-1:]}
            last = chain.new[-1]
            result.name, result.producer, last.results = unsplit.value.name, last, (result,)
            instead |= {call: [] for call in chain.old} | {join: chain.new}
    program.calls = [new for call in program.calls for new in instead.get(call, [call])]
    for region in regions:
        region.nodes[:] = [new for node in region.nodes for new in instead.get(node, [node])]


class _Chain:
    """The calls between some splits and one `cat`, and the calls that would replace them."""

    def __init__(self, join: Call, ops: dict[Any, Op]) -> None:
        self.join, self.ops = join, ops
        self.old: set[Call] = set()
        self.new: list[Call] = []
        self._found: dict[Pieces, _Unsplit] = {}

    def unsplit(self, pieces: Pieces, depth: int) -> _Unsplit:
        if len(set(pieces)) == 1:
            return _Unsplit(pieces[0])
        if pieces not in self._found:
            calls = [piece.producer for piece in pieces if piece.producer]
            if len(calls) < len(pieces) or not depth or not all(map(self._is_plain, calls)):
                raise _NotChunks
            is_split = calls[0].results == pieces
            self._found[pieces] = _split(calls[0]) if is_split else self._merged(calls, depth)
            self.old.update(calls)
        return self._found[pieces]

    def _is_plain(self, call: Call) -> bool:
        op, join = call.op, self.join
        is_beside = call.region is join.region and op.grad_enabled == join.op.grad_enabled
        return is_beside and not (op.mutates or op.random or call.implicit)

    def _merged(self, calls: Sequence[Call], depth: int) -> _Unsplit:
        first, op = calls[0], calls[0].op
        if len(first.results) != 1 or any(
            _without_shapes(call.op) != _without_shapes(op) for call in calls
        ):
            raise _NotChunks
        columns = zip(*(call.operands for call in calls), strict=True)
        operands = [self.unsplit(column, depth - 1) for column in columns]
        dim = _result_dim(op, operands)
        sizes = next(operand.sizes for operand in operands if operand.sizes)
        shape = list(op.results[0].shape)
        shape[dim] = sum(sizes)
        kind = dataclasses.replace(op.results[0], shape=tuple(shape))
        slots = tuple(
            dataclasses.replace(slot, shape=operand.value.type.shape)
            for slot, operand in zip(op.operands, operands, strict=True)
        )
        args, kwargs = fill((op.args, op.kwargs), slots)
        wide = dataclasses.replace(op, args=args, kwargs=kwargs, operands=slots, results=(kind,))
        values = tuple(operand.value for operand in operands)
        call = Call(self.ops.setdefault((op, slots), wide), values, (), first.region, first.spans)
        call.results = (Value(first.results[0].name, "result", kind, call),)
        self.new.append(call)
        return _Unsplit(call.results[0], dim, sizes)


def _split(call: Call) -> _Unsplit:
    if call.op.name not in ("split", "chunk") or type(_argument(call.op, 1, "", None)) is not int:
        raise _NotChunks
    ndim = call.operands[0].type.ndim
    dim = _argument(call.op, 2, "dim", 0) % ndim - ndim
    return _Unsplit(call.operands[0], dim, tuple(piece.type.shape[dim] for piece in call.results))


def _result_dim(op: Op, operands: Sequence[_Unsplit]) -> int:
    """The split dimension's place in the result, if `op` treats each index of it alone."""
    splits = {(operand.dim, operand.sizes) for operand in operands if operand.dim}
    if len(splits) != 1:
        raise _NotChunks
    ((dim, _),) = splits
    shared = [operand.value.type.shape for operand in operands if not operand.dim]
    if op.name in _BINARY and all(len(shape) < -dim or shape[dim] == 1 for shape in shared):
        return dim
    has_plain_weights = [len(shape) for shape in shared] == [2, 1][: len(operands) - 1]
    if op.name == "linear" and dim < -1 and op.args and operands[0].dim and has_plain_weights:
        return dim
    if len(operands) == 1 and op.name in _UNARY:
        return dim
    if len(operands) == 1 and op.name in ("unsqueeze", "sum"):
        before, after = op.operands[0].ndim, op.results[0].ndim
        other, place = _argument(op, 1, "dim", None), dim + before
        if type(other) is int and (op.name == "unsqueeze" or other % before != place):
            return dim if other % max(before, after) <= place else place - after
    raise _NotChunks


def _argument(op: Op, position: int, name: str, default: Any) -> Any:
    if position < len(op.args):
        return op.args[position]
    return op.kwargs.get(name, op.kwargs.get("axis", default))


def _without_shapes(op: Op) -> Any:
    """A key for the call without its operands' shapes. It is text, so that 1 is not 1.0."""

    def blank(leaf: Any) -> Any:
        return (leaf.ndim, leaf.dtype) if isinstance(leaf, Operand) else leaf

    return op.fn, repr(substitute((op.args, op.kwargs), blank))
