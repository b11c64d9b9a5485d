"""Appends calls to the program, and knows which module and line each comes from."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch

from hp_explore.capture.calls.materialize import compute
from hp_explore.capture.calls.refusal import Refusal
from hp_explore.capture.calls.shape_prop import CallEffects, Evaluated, Evaluator, Origin
from hp_explore.capture.calls.trial_call import NeedsNumbers
from hp_explore.graph.arguments import observe
from hp_explore.graph.op_names import op_name
from hp_explore.graph.program import Call, Op, Operand, Region, Span, TensorType, Value
from hp_explore.graph.pytree import substitute
from hp_explore.graph.spans import SpanReader, place

MOST_CALLS = 1_000_000
_CALLS_BETWEEN_REPORTS = 200
_CASTS = frozenset({"to", "type", "type_as", "float", "double", "half", "bfloat16"})


class TraceCancelled(BaseException):
    """Carries what `progress` raised past any `except Exception` in the traced code."""


@dataclass(slots=True)
class Scope:
    """Where calls go now: a region's nodes, or a body's."""

    region: Region
    nodes: list[Call | Region]
    boundary: FrameType | None = None  # The frame that called the region's `forward`.
    forward: CodeType | None = None
    in_body: bool = False


class Recorder:
    def __init__(self, root: Region, lone: bool, progress: Callable[[int], Any] | None) -> None:
        self.scope = Scope(root, root.nodes)
        self.calls: list[Call] = []
        self.lone = lone
        self._progress = progress
        self._count = 0
        self._evaluator = Evaluator(self.make_real, lone)
        self._spans = SpanReader()
        self.names_in_use: collections.Counter[str] = collections.Counter()
        self._implicit = False

    def spans(self) -> tuple[Span, ...]:
        return self._spans.since(self.scope.boundary, self.scope.forward)

    def place(self) -> str:
        return place(self.scope.region.name, self.spans())

    @contextmanager
    def implicitly(self) -> Iterator[None]:
        """Calls made inside are not in the source, and are made whatever the grad mode."""
        before, self._implicit = self._implicit, True
        try:
            with torch.enable_grad():
                yield
        finally:
            self._implicit = before

    def call(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[CallEffects, list[Evaluated], list[Evaluated]]:
        """Record a call that has a `Evaluated` for each tensor. Gives its operands and results."""
        try:
            outcome, operands, data = self._evaluator.evaluate(fn, args, kwargs, self.scope.in_body)
        except NeedsNumbers as need:
            return self.call(fn, *self._with_numbers((args, kwargs), need.operands))
        op = outcome.op
        if not data:
            return outcome, operands, []
        is_no_op = outcome.trial.same == (0,) and not op.mutates and not self.lone
        if is_no_op and not _is_cast(op):
            return outcome, operands, [operands[0]]
        origin = Origin.INPUTS if op.random else Origin.NOTHING
        for state in operands:
            origin = max(origin, state.origin)
        call = self.append(op, [state.value for state in operands], is_no_op)
        made = zip(call.results, data, outcome.keys, strict=True)
        return outcome, operands, [Evaluated(value, t, origin, key) for value, t, key in made]

    def result(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Evaluated:
        """The last result of a call: the written tensor, if it writes."""
        return self.call(fn, args, kwargs)[2][-1]

    def append(
        self, op: Op, operands: Sequence[Value], is_no_op: bool = False, **details: Any
    ) -> Call:
        scope = self.scope
        call = Call(op, tuple(operands), (), scope.region, self.spans(), **details)
        call.implicit = self._implicit
        # Casts that change nothing count apart, so that the other calls keep their names.
        name = f"same_dtype_{op.name}" if is_no_op else op.name
        call.results = self.new_values(name, "result", op.results, call)
        scope.nodes.append(call)
        if not scope.in_body:
            self.calls.append(call)
        self._count += 1
        if self._count > MOST_CALLS:
            raise Refusal(f"a program can have at most {MOST_CALLS:,} calls. Trace a part of it.")
        if self._progress and self._count % _CALLS_BETWEEN_REPORTS == 0:
            try:
                self._progress(self._count)
            except Exception as error:
                raise TraceCancelled(error) from None
        return call

    def new_values(
        self, name: str, kind: str, types: Sequence[TensorType], producer: Call | None = None
    ) -> tuple[Value, ...]:
        if not types:
            return ()
        # Implicit calls count apart, so that a name says which call in the source it is.
        name = f"{self.scope.region.name}:{'implicit_' if self._implicit else ''}{name}"
        earlier = self.names_in_use[name]
        self.names_in_use[name] = earlier + 1
        if earlier:
            name = f"{name}#{earlier}"
        if len(types) == 1:
            return (Value(name, kind, types[0], producer),)
        return tuple(Value(f"{name}.{i}", kind, each, producer) for i, each in enumerate(types))

    def read(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Python reads values. Record a guard if other inputs could give another answer."""
        states: list[Evaluated] = []
        operands: list[Operand] = []

        def placed(leaf: Any) -> Any:
            if not isinstance(leaf, Evaluated):
                return leaf
            kind = leaf.value.type
            operands.append(Operand(kind.shape, kind.dtype, kind.requires_grad, len(states)))
            states.append(leaf)
            return operands[-1]

        args, kwargs = substitute((args, kwargs), placed)
        op = Op(fn, op_name(fn), args, kwargs, tuple(operands), (), grad_enabled=False)
        need = f"what Python reads here with {op.name}()"
        observed = observe(op, [self.make_real(state, need) for state in states])
        if any(state.origin for state in states):
            self.append(op, [state.value for state in states], observed=substitute(observed, _same))
        return observed

    def make_real(self, state: Evaluated, need: str) -> torch.Tensor:
        """The values of `state`, on which `need` depends."""
        if self.scope.in_body and state.origin:
            raise Refusal(
                f"{need} depends on a tensor's values, inside torch.cond or torch.while_loop. "
                "Move it out of the body."
            )
        if state.origin is Origin.WEIGHTS:
            raise Refusal(
                f"{need} depends on the weights, so one trace would not hold for other weights. "
                "Keep the value in a tensor: choose with torch.where or torch.cond, and mask "
                "instead of selecting."
            )
        return state.data if state.real else compute(state.value, need)

    def _with_numbers(self, tree: Any, positions: set[int]) -> Any:
        position = -1

        def number(leaf: Any) -> Any:
            nonlocal position
            if isinstance(leaf, Evaluated):
                position += 1
                if position in positions:
                    return self.read(torch.Tensor.item, leaf)
            return leaf

        return substitute(tree, number)


def _is_cast(op: Op) -> bool:
    """A cast of floats that changes nothing now does under autocast, so generated code needs it."""
    operand, given = op.operands[0], (*op.args, *op.kwargs.values())
    names_dtype = op.name not in ("to", "type") or len(op.operands) > 1
    names_dtype |= any(isinstance(each, torch.dtype) for each in given)
    passes_gradient = op.grad_enabled or not operand.requires_grad
    return op.name in _CASTS and names_dtype and operand.dtype.is_floating_point and passes_gradient


def _same(leaf: Any) -> Any:
    return leaf
