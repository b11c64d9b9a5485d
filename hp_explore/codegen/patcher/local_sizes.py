"""Edits to the calls in a forward: local sizes, the rank's device, a random stream per shard."""

import ast
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from hp_explore.codegen.emit.expressions import quoted
from hp_explore.codegen.modules.reshard_trees import ReshardTrees
from hp_explore.codegen.patcher.splice import Edit, Replace, Surround
from hp_explore.codegen.patcher.value_map import ValueMap, operands_of
from hp_explore.codegen.printer.local_calls import stream_of
from hp_explore.codegen.source_index import Method
from hp_explore.codegen.validate.on_shards import Rejected
from hp_explore.graph.program import Region
from hp_explore.graph.pytree import flat
from hp_explore.inference.steps import Compute
from hp_explore.layout import Axis
from hp_explore.layout.split import Split, axes_of, ways
from hp_explore.rules.per_rank import Extent

_TIGHT = (ast.Name, ast.Attribute, ast.Constant, ast.Call, ast.Subscript)


class SizeFactor(NamedTuple):
    """The number by which a size argument must be divided, or else multiplied."""

    number: int
    divided: bool
    axes: tuple[Axis, ...]  # The axes whose sizes multiply to the number, if they are known.

    def text(self, constant: Callable[[str, int], str]) -> str:
        names = [constant(axis.name.upper(), axis.size) for axis in self.axes]
        return " * ".join(names) or str(self.number)


class Resize(NamedTuple):
    """An edit of a size argument: the factor for each of its sizes. A lone int has index None."""

    node: ast.expr
    factors: dict[int | None, SizeFactor]
    is_operand: bool  # Of an arithmetic operator, so that it needs brackets.

    def edits(self, constant: Callable[[str, int], str]) -> Iterator[Edit]:
        if factor := self.factors.get(None):
            text = factor.text(constant)
            text = f"// {f'({text})' if ' ' in text else text}" if factor.divided else f"* {text}"
            is_product = isinstance(self.node, ast.BinOp) and isinstance(self.node.op, ast.Mult)
            if not (is_product or isinstance(self.node, _TIGHT)):
                yield Surround(self.node, "(", ")")
            yield Surround(self.node, "(" * self.is_operand, f" {text}{')' * self.is_operand}")
            return
        for function in ("divided", "multiplied"):
            own = {i: f for i, f in self.factors.items() if f.divided == (function == "divided")}
            if listed := ", ".join(f"{index}: {f.text(constant)}" for index, f in own.items()):
                yield Surround(self.node, f"{function}(", f", {{{listed}}})")


def streams(trees: ReshardTrees, values: ValueMap) -> Iterator[Edit]:
    drawn = [item for item in trees.items if isinstance(item, Compute) and stream_of(item)]
    for node, axes in {values.node_of(step.call): stream_of(step) for step in drawn}.items():
        if not isinstance(node, ast.Call):
            raise Rejected("it draws random numbers outside a call")
        yield Surround(node.func, f"own_stream({quoted(axes)}, ", ")")


def own_devices(region: Region, method: Method) -> Iterator[Edit]:
    """The edits that put `MESH.device` in place of `"cuda:0"`, `.cuda()` and the like."""
    for span, *inner in dict.fromkeys(spans for spans in region.named_devices if spans):
        node = method.node_at(span.line, span.column, span.end_line, span.end_column)
        if inner or not isinstance(node, ast.Call):
            raise Rejected("it names a device outside its own forward")
        function, name = node.func, getattr(node.func, "attr", "")
        named = [keyword.value for keyword in node.keywords if keyword.arg == "device"]
        if named := named or (node.args[:1] if name == "to" else []):
            yield Replace(named[0], "MESH.device", is_change=True)
        elif name in ("cpu", "cuda") and function.end_col_offset:
            method_call = ast.copy_location(ast.Constant(None), node)
            method_call.lineno = function.end_lineno or node.lineno
            method_call.col_offset = function.end_col_offset - len(name)
            yield Replace(method_call, "to(MESH.device)", is_change=True)
        else:
            raise Rejected("it names a device in a way that cannot be edited")


class SizeFactors:
    """Finds the factor for each size argument, by forcing the planned sizes during a retrace.

    A size may be right already, too large where it comes from the module's settings, or too small
    where it is read from a shard and the call needs the unsharded size.
    """

    def __init__(self, trees: ReshardTrees, values: ValueMap) -> None:
        self._flow, self._parents = trees, values.method.parents
        self._wanted: dict[ast.expr, dict[int, tuple[int, Split]]] = {}
        self._factors: dict[ast.expr, dict[int | None, SizeFactor]] = {}
        for step in trees.items:
            if (
                isinstance(step, Compute)
                and len(step.call.spans) == 1
                and step.call in values.times
            ):
                self._read(step, values)
        self._nodes = list(self._wanted)
        self.edits = [Surround(x, "force_size(", f", {i})") for i, x in enumerate(self._nodes)]

    def _read(self, step: Compute, values: ValueMap) -> None:
        old, new = _ints(step.call.op), _ints(step.local)
        nodes = [node for node in operands_of(values.written_at(step.call)) if node in values.sizes]
        written = [(node, i, n) for node in nodes for i, n in enumerate(flat(values.sizes[node]))]
        if len(old) != len(new) or [n for *_, n in written] != old[: len(written)]:
            return
        # Where there is a size for each dimension of the result, its layout gives the axes.
        dims = step.results[0].layout.dims
        splits = dims if len(dims) == len(new) else [()] * len(new)
        for (node, index, before), after, split in zip(written, new, splits, strict=False):
            is_settled = after == before and isinstance(node, ast.Constant)
            if isinstance(after, int) and before > 0 and not (is_settled or node in values.varying):
                self._wanted.setdefault(node, {})[index] = after, split

    def force_size(self, given: Any, number: int) -> Any:
        node, is_lone = self._nodes[number], isinstance(given, int)
        sizes = [given] if is_lone else list(given)
        for index, (size, split) in self._wanted[node].items():
            small, large = sorted((sizes[index], size))
            if small != large:
                if small <= 0 or large % small:
                    raise Rejected(f"a size of {sizes[index]} in it must become {size}")
                factor = SizeFactor(
                    large // small, size == small, self._axes_for(split, small, large)
                )
                self._factors.setdefault(node, {})[None if is_lone else index] = factor
                sizes[index] = size
        return sizes[0] if is_lone else tuple(sizes)

    def _axes_for(self, split: Split, small: int, large: int) -> tuple[Axis, ...]:
        """The axes that shard `large` down to `small`: those of `split`, or others nearby."""
        found = {axes_of(split)} if small * ways(split) == large else set()
        found = found or {
            axes_of(other)
            for item in self._flow.items
            for local in (*item.reads, *item.makes)
            for size, other in zip(local.value.type.shape, local.layout.dims, strict=True)
            if size == large == small * ways(other)
        }
        axes = found.pop() if len(found) == 1 else ()
        return axes if all(axis.size == axis.full_size for axis in axes) else ()

    @property
    def resizes(self) -> list[Resize]:
        return [
            Resize(node, factors, isinstance(self._parents[node], ast.BinOp))
            for node, factors in self._factors.items()
        ]


def _ints(call: Any) -> list[Any]:
    leaves = flat((call.args, list(call.kwargs.values())))
    return [leaf for leaf in leaves if type(leaf) is int or isinstance(leaf, Extent)]
