"""Appends calls to the program, and knows which module and line each comes from."""

import collections
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch

from hp_explore.capture.calls.materialize import SHAPED_LIKE, compute
from hp_explore.capture.calls.ragged import mark_ragged
from hp_explore.capture.calls.refusal import Refusal
from hp_explore.capture.calls.shape_prop import (
    CallEffects,
    DependsOn,
    Evaluator,
    Traced,
    shared_trials,
    template_of,
)
from hp_explore.capture.calls.trial_call import NeedsNumbers
from hp_explore.graph.arguments import observe
from hp_explore.graph.mask_shortcuts import is_mask_shortcut, positions_asked_about
from hp_explore.graph.op_names import FLOAT_CASTS
from hp_explore.graph.program import Call, Op, Region, Span, TensorType, Value
from hp_explore.graph.pytree import flat, substitute
from hp_explore.graph.spans import place

MOST_CALLS = 1_000_000
_CALLS_BETWEEN_REPORTS = 200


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
    caller: FrameType | None = None  # Of the torch call that is being recorded.


class Recorder:
    def __init__(
        self, root: Region, is_one_op: bool, progress: Callable[[int], Any] | None
    ) -> None:
        self.scope = Scope(root, root.nodes)
        self.calls: list[Call] = []
        self._is_one_op = is_one_op
        self._progress = progress
        self._count = 0
        self._evaluator = Evaluator(self.make_real, is_one_op)
        self._spans = shared_trials().spans
        self.names_in_use: collections.Counter[str] = collections.Counter()
        self._implicit = False
        self.has_ragged = False

    def spans(self) -> tuple[Span, ...]:
        scope = self.scope
        return self._spans.between(scope.boundary, scope.caller or sys._getframe(), scope.forward)

    def place(self) -> str:
        return place(self.scope.region.name, self.spans())

    @contextmanager
    def implicitly(self) -> Iterator[None]:
        """Mark the calls made inside as absent from the source, and enable gradients for them."""
        before, self._implicit = self._implicit, True
        try:
            with torch.enable_grad():
                yield
        finally:
            self._implicit = before

    def call(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[CallEffects, list[Traced], list[Traced]]:
        """Record a call with a `Traced` for each tensor, and return its operands and results."""
        try:
            effects, operands, data = self._evaluator.evaluate(fn, args, kwargs, self.scope.in_body)
        except NeedsNumbers as need:
            return self.call(fn, *self._with_numbers((args, kwargs), need.operands))
        op = effects.op
        if not data:
            return effects, operands, []
        is_no_op = effects.trial.same == (0,) and not op.mutates and not self._is_one_op
        if is_no_op and not _is_cast(op):
            return effects, operands, [operands[0]]
        least = DependsOn.INPUTS if op.random else DependsOn.NOTHING
        read = operands[:1] if op.name in SHAPED_LIKE else operands
        depends_on = max([least, *[traced.depends_on for traced in read]])
        call = self.append(op, [traced.value for traced in operands], is_no_op)
        if self.has_ragged or op.name == "routed_rows":
            self.has_ragged = True
            mark_ragged(call)
        made = zip(call.results, data, effects.keys, strict=True)
        return effects, operands, [Traced(value, t, depends_on, key) for value, t, key in made]

    def result(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Traced:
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
        """Let Python read values, with a guard if other inputs could give another answer."""
        inputs = [leaf for leaf in flat((args, kwargs)) if isinstance(leaf, Traced)]
        call = template_of(fn, args, kwargs)
        op = Op(fn, call.name, call.args, call.kwargs, call.operands, (), grad_enabled=False)
        need = f"what Python reads here with {op.name}()"
        is_fixed = not any(traced.depends_on for traced in inputs)
        if is_fixed and (row := positions_asked_about(inputs[0].value, self.spans())):
            return bool((compute(row, need).diff() == 1).all())  # All rows may be too large.
        try:
            observed = observe(op, [self.make_real(traced, need) for traced in inputs])
        except Refusal:
            if not is_mask_shortcut(self.spans()):
                raise
            observed = False
        if not is_fixed:
            values = [traced.value for traced in inputs]
            self.append(op, values, observed=substitute(observed, lambda leaf: leaf))  # A copy.
        return observed

    def make_real(self, traced: Traced, need: str) -> torch.Tensor:
        """The values of `traced`, on which `need` depends."""
        if self.scope.in_body and traced.depends_on:
            raise Refusal(
                f"{need} depends on a tensor's values, inside torch.cond or torch.while_loop. "
                "Move it out of the body."
            )
        if traced.depends_on is DependsOn.WEIGHTS:
            raise Refusal(
                f"{need} depends on the weights, so one trace would not hold for other weights. "
                "Keep the value in a tensor: choose with torch.where or torch.cond, and mask "
                "instead of selecting."
            )
        return traced.data if traced.real else compute(traced.value, need)

    def _with_numbers(self, tree: Any, positions: set[int]) -> Any:
        """`tree` with the Python number for each operand at one of `positions`."""
        count = itertools.count()

        def number(leaf: Any) -> Any:
            is_number = isinstance(leaf, Traced) and next(count) in positions
            return self.read(torch.Tensor.item, leaf) if is_number else leaf

        return substitute(tree, number)


def _is_cast(op: Op) -> bool:
    """Whether a no-op is a cast of floats, which generated code still needs under autocast."""
    operand, given = op.operands[0], (*op.args, *op.kwargs.values())
    names_dtype = op.name not in ("to", "type") or len(op.operands) > 1
    names_dtype |= any(isinstance(each, torch.dtype) for each in given)
    is_float = operand.dtype.is_floating_point
    passes_gradient = op.grad_enabled or not operand.requires_grad
    return op.name in FLOAT_CASTS and names_dtype and is_float and passes_gradient
