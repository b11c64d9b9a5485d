"""Checks that a forward, retraced on shards, has the data flow of the per-rank program.

Both are value-numbered, so the order of calls and unused results do not matter.
"""

import itertools
import math
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch

from hp_explore.codegen.emit.expressions import quoted
from hp_explore.codegen.emit.reshard_calls import ReshardText, reshard_text
from hp_explore.codegen.modules.containers import is_plain, leaves
from hp_explore.codegen.modules.module_call import ModuleCall, needed_items
from hp_explore.codegen.printer.local_calls import stream_of
from hp_explore.codegen.runtime.forward_helpers import changed_at, divided, multiplied
from hp_explore.codegen.validate.on_shards import Rejected, call_key, local_shape
from hp_explore.codegen.validate.retrace import Marker, Retrace, TensorSlot, meta_tensor
from hp_explore.graph.program import Call, Op, Value
from hp_explore.graph.pytree import flat
from hp_explore.graph.spans import place
from hp_explore.graph.wording import value_words
from hp_explore.inference.steps import Compute, Reshard, ShardedValue
from hp_explore.layout.split import Coordinates, axes_of, is_even
from hp_explore.rules.per_rank import Extent, LocalCall

Maker = Callable[[dict[str, Any]], Callable[..., Any]]  # From the names that edits use, a forward.

# These are compared by the shape of their result, however their arguments give it.
_BY_SHAPE = {
    **dict.fromkeys(("view", "reshape", "view_as", "reshape_as", "flatten"), "reshape"),
    **dict.fromkeys(("unflatten", "squeeze", "unsqueeze", "contiguous"), "reshape"),
    **dict.fromkeys(("expand", "expand_as", "broadcast_to"), "expand"),
}
_MOST_RANKS = 1 << 14


def reshard_stub(reshard: Reshard) -> ReshardText:
    """The call that replaces a reshard while code is retraced."""
    return ReshardText("reshard_stub", (quoted(_text(reshard)),))


def _text(reshard: Reshard) -> str:
    wrapping = reshard_text(reshard)
    return wrapping.on("x") if wrapping else ""


def validate(call: ModuleCall, make: Maker, **options: Any) -> None:
    """Raises `Rejected` unless the forward does the call's steps on every kind of rank."""
    for at in kinds_of_rank(call):
        run = RetraceOnShards(call, at)
        _Comparison(run).compare(run.run(make(run.names), **options))


def kinds_of_rank(call: ModuleCall) -> list[Coordinates]:
    """One rank for each set of local sizes that occurs."""
    locals_ = [*call.arguments.values(), *call.stored]
    locals_ += [local for item in call.items for local in (*item.reads, *item.makes)]
    splits = {dim for x in locals_ for dim in zip(x.value.type.shape, x.layout.dims, strict=True)}
    uneven = [(size, split) for size, split in splits if not is_even(size, split)]
    axes = {axis.name: axis.full_size for _, split in uneven for axis in axes_of(split)}
    if math.prod(axes.values()) > _MOST_RANKS:
        raise Rejected("its shards are uneven over too many ranks to check them all")
    origin = dict.fromkeys(call.ranks.mesh.shape, 0)
    found: dict[tuple[int, ...], Coordinates] = {}
    for position in itertools.product(*map(range, axes.values())):
        at = origin | dict(zip(axes, position, strict=True))
        found.setdefault(tuple(Extent(*dim).at(at) for dim in uneven), at)
    return list(found.values())


class RetraceOnShards(Retrace):
    """A retrace with the shapes of the rank at `at`. `names` are stubs for the runtime."""

    def __init__(self, call: ModuleCall, at: Coordinates) -> None:
        super().__init__(call, lambda local: meta_tensor(local, local_shape(local, at)))
        self.at, self.items = at, needed_items(call.items, call.kept)
        self._reshards: dict[Hashable, list[Reshard]] = defaultdict(list)
        for reshard in (item for item in self.items if isinstance(item, Reshard)):
            key = _text(reshard), local_shape(reshard.source, at), reshard.source.value.type.dtype
            self._reshards[key].append(reshard)
        self.names: dict[str, Any] = {"reshard_stub": self._reshard, "own_stream": self._stream}
        self.names["MESH"] = types.SimpleNamespace(device=torch.device("cpu"))
        self.names |= {each.__name__: each for each in (changed_at, divided, multiplied)}

    def _reshard(self, x: torch.Tensor, text: str) -> torch.Tensor:
        if not (reshards := self._reshards[text, tuple(x.shape), x.dtype]):
            raise Rejected("a collective would run more often than planned, or on another tensor")
        self.mark(reshard := reshards.pop(0), x)
        return self.tensors[reshard.target]

    def _stream(self, axes: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self.mark(axes)
            result = function(*args, **kwargs)
            self.mark("")
            return result

        return call


class _Numbering:
    """Numbers the tensors of one of the two programs, so that equal expressions are equal."""

    def __init__(self, numbers: dict[Hashable, int], at: Coordinates) -> None:
        self.numbers, self.at = numbers, at
        self.of: dict[Any, int] = {}
        self.reshards: Counter[int] = Counter()
        self.draws: list[int] = []

    def number(self, *expression: Hashable) -> int:
        return self.numbers.setdefault(expression, len(self.numbers))

    def get(self, tensor: Any) -> int:
        return self.of[tensor] if tensor in self.of else self.number(tensor)

    def reshard(self, text: str, source: Any, target: Any) -> None:
        self.of[target] = self.number(text, self.get(source)) if text else self.get(source)
        self.reshards[self.of[target]] += bool(text)

    def call(self, op: Op, how: Op | LocalCall, step: Call | Compute, stream: str) -> None:
        def shape_of(tensor: Any) -> tuple[int, ...]:
            return tensor.type.shape if isinstance(tensor, Value) else local_shape(tensor, self.at)

        numbers = [*map(self.get, step.operands)]
        results = {result: shape_of(result) for result in step.results}
        kind = _BY_SHAPE.get(op.name) if how.fn in (op.fn, torch.reshape) else None
        if kind and op.results[0].dtype == op.operands[0].dtype:
            if op.grad_enabled and [*results.values()] == [shape_of(step.operands[0])]:
                self.of.update(dict.fromkeys(results, numbers[0]))
                return
            call = self.number(kind, numbers[0], op.grad_enabled)
        else:
            call = self.number(op.grad_enabled, *flat(call_key(how, numbers, self.at)))
        if op.random:
            self.draws.append(call := self.number(call, stream, len(self.draws)))
        for index, (result, shape) in enumerate(results.items()):
            self.of[result] = self.number(call, index, shape)

    def tree(self, tree: Any, locals_: Mapping[Value, ShardedValue] | None = None) -> list[Any]:
        def shown(leaf: Any) -> Any:
            if isinstance(leaf, Value | TensorSlot):
                return self.get(locals_[leaf] if locals_ else leaf)  # type: ignore[index]
            return repr(leaf) if is_plain(leaf) else type(leaf).__name__

        return sorted([(repr(path), str(shown(leaf))) for path, leaf in leaves(tree)])


class _Comparison:
    def __init__(self, run: RetraceOnShards) -> None:
        self.run, numbers = run, dict[Hashable, int]()
        self.planned, self.traced = _Numbering(numbers, run.at), _Numbering(numbers, run.at)

    def compare(self, events: Iterator[Any]) -> None:
        run, planned, traced = self.run, self.planned, self.traced
        self._read_plan()
        self._read_trace(events)
        same = +planned.reshards == +traced.reshards and planned.draws == traced.draws
        for child, tree in run.passed:
            if child:
                wanted = planned.tree((child.region.args, child.region.kwargs), child.arguments)
            else:
                wanted = planned.tree(run.module_call.result, run.module_call.results)
            same &= wanted == traced.tree(tree)
        written = {
            local.value: traced.get(last)
            for source, last in run.updates.items()
            if (local := run.locals.get(source)) and self._is_kept(local)
        }
        updates = {value: planned.get(last) for value, last in run.module_call.updates.items()}
        if not same or written != updates:
            raise Rejected(self._first_difference())

    def _is_kept(self, local: ShardedValue) -> bool:
        """Whether a write to `local` is this call's to make, and outlasts the model's call."""
        call = self.run.module_call
        source = call.ranks.sources.get(local.value)
        is_passed = call.parent is not None and local.value in call.arguments
        return source is not None and source.local is local and not is_passed

    def _read_plan(self) -> None:
        for step in self.run.items:
            if isinstance(step, Reshard):
                self.planned.reshard(_text(step), step.source, step.target)
            elif isinstance(step, Compute):
                self.planned.call(step.call.op, step.local, step, stream_of(step))

    def _read_trace(self, events: Iterator[Any]) -> None:
        traced, stream = self.traced, ""
        values = {local: value for value, local in self.run.locals.items()}
        traced.of |= {value: traced.number(local) for local, value in values.items()}
        for event in events:
            if not isinstance(event, Marker):
                if not event.results or event.bodies:
                    raise Rejected("on shards it reads a tensor's value")
                traced.call(event.op, event.op, event, stream)
            elif isinstance(event.tag, Reshard):
                traced.reshard(_text(event.tag), event.value, values[event.tag.target])
            elif isinstance(event.tag, str):
                stream = event.tag
            else:
                traced.of[event.tag] = traced.get(event.value)

    def _first_difference(self) -> str:
        planned, seen = self.planned, set(self.traced.of.values())
        for step in self.run.items:
            if isinstance(step, Compute) and not seen.issuperset(map(planned.get, step.results)):
                where = place("", step.call.spans).removesuffix(": ")
                return f"as written, it would not make the planned {step.call.op.name} at {where}"
            if isinstance(step, Reshard) and planned.get(step.target) not in seen:
                return f"{value_words(step.source.value)} would not be resharded as planned"
        return "on shards it passes on or returns other values than the plan has"
