"""The backward pass: each gradient's layout, and the moves that it needs.

A gradient is split like its value and, by default, whole where the value is whole or pending. Where
a whole value meets split work, each rank gets only a summand of its gradient. That sum is left
pending for as long as all users agree, and is then reduced once per value.
"""

import functools
from typing import NamedTuple

from hp_explore.display import listed
from hp_explore.graph.analysis_cache import cached_analysis
from hp_explore.graph.op_names import is_users_operator
from hp_explore.graph.program import Op, Region, Value
from hp_explore.inference.analysis.pins import ResolvedPins
from hp_explore.inference.analysis.program_facts import ProgramFacts
from hp_explore.inference.passes.hoist import common_region
from hp_explore.inference.steps import (
    SUBJECT,
    Cause,
    Compute,
    Control,
    Enter,
    Leave,
    Reshard,
    Send,
    ShardedValue,
    Source,
    Step,
)
from hp_explore.layout import Axis, Layout, route
from hp_explore.layout.layout import Partials
from hp_explore.layout.split import as_group, without
from hp_explore.rules import rule_for


def derive_gradients(
    steps: list[Step],
    outputs: tuple[ShardedValue, ...],
    sources: dict[Value, Source],
    survey: ProgramFacts,
    pins: ResolvedPins,
) -> list[Step]:
    """Set every `grad` and backward route, and return the steps with gradient-only moves added."""
    backward = _Backward(survey)
    for local in outputs:
        backward.offer(local, ())
    backward.assign(steps)
    for value, source in sources.items():
        backward.settle(source.local, accepts_pending=value.kind == "param")
        if source.local.grad is not None:
            pin = pins.grads.get(value)
            source.grad = pin.layout if pin else source.local.layout.with_partials()
            source.reduction = route(source.local.grad, source.grad, value.type.shape)
    return backward.with_moves(steps, {})


@functools.lru_cache(maxsize=4096)
def gradient_partials(layout: Layout, split: tuple[Axis, ...], pending: Partials) -> Partials:
    """What is pending in the gradient of an operand in `layout`, after work divided like this."""
    work = [(axis, "sum") for axis in split] + list(pending)
    return tuple(
        (axis, kind)
        for kind in ("sum", "avg")
        for axis in as_group(without([a for a, k in work if k == kind and a.size > 1], layout.axes))
    )


def differentiable_operands(op: Op) -> list[int]:
    unread = rule_for(op).shape_only
    return [each.index for each in op.operands if each.requires_grad and each.index not in unread]


def passes_partials(op: Op, on_weights: bool) -> bool:
    """Backward is linear, so a summand can go through it. That pays on the way to a parameter,
    whose gradient is reduced anyway, and wherever the tensor only gets smaller."""
    if is_users_operator(op.name):  # Its own backward may clip or round, which is not linear.
        return False
    if len(op.results) != 1 or on_weights:
        return len(op.results) == 1
    given = differentiable_operands(op)
    return len(given) == 1 and op.operands[given[0]].numel <= op.results[0].numel


@cached_analysis
def _cut_off(survey: ProgramFacts) -> set[Value]:
    """Values that require a gradient which could go nowhere, as after `x.zero_()`."""
    found: set[Value] = set()
    for call in survey.calls:
        read = (call.operands[index] for index in differentiable_operands(call.op))
        if not call.bodies and found.issuperset(read):
            found.update(value for value in call.results if value.type.requires_grad)
    return found


class _Derivative(NamedTuple):
    """What backward needs to know of an operator."""

    differentiable: list[int]
    reads: list[int]  # The operands that it reads again, were they parameters.
    passes_partials: tuple[bool, bool]  # Among activations, and on the way to a parameter.


def _derivative_of(op: Op) -> _Derivative:
    rule, differentiable = rule_for(op), differentiable_operands(op)

    def is_read(index: int) -> bool:
        alike = {i for group in rule.linear_in if index in group.operands for i in group.operands}
        return op.aliases is not None or not alike.issuperset(differentiable)

    reads = list(filter(is_read, range(len(op.operands))))
    return _Derivative(
        differentiable, reads, (passes_partials(op, False), passes_partials(op, True))
    )


class _Backward:
    def __init__(self, survey: ProgramFacts) -> None:
        self.survey, self.cut_off = survey, _cut_off(survey)
        self.offers: dict[ShardedValue, Partials] = {}  # What is pending in every user's gradient.
        self.given: dict[Compute, dict[int, Partials]] = {}  # Only where something is.
        self.derivative_of = functools.cache(_derivative_of)
        self.summands: dict[tuple[int, int, int, Partials], Partials] = {}
        self.read_in_backward: set[ShardedValue] = set()
        self.made_in: dict[ShardedValue, Region] = {}

    def offer(self, local: ShardedValue, pending: Partials) -> None:
        """A user of `local` gives it a gradient in which this much is pending."""
        if local.value.type.requires_grad and local.value not in self.cut_off:
            earlier = self.offers.setdefault(local, pending)
            if earlier != pending:
                self.offers[local] = tuple(entry for entry in earlier if entry in pending)

    def settle(self, local: ShardedValue, accepts_pending: bool) -> Partials:
        if (pending := self.offers.get(local)) is None:
            return ()
        pending, layout = pending if accepts_pending else (), local.layout
        local.grad = layout.with_partials(pending) if pending or layout.partials else layout
        return pending

    def assign(self, steps: list[Step]) -> None:
        for step in reversed(steps):
            if isinstance(step, Compute):
                self._compute(step)
            elif type(step) is Reshard or type(step) is Send:
                # A sent gradient keeps its layout, so stages exchange finished ones.
                accepts = isinstance(step, Reshard) and not step.source.ragged
                pending = self.settle(step.target, accepts)
                if step.target.grad is not None:
                    self._moved(step, pending)
            elif isinstance(step, Control):
                self._control(step)

    def _moved(self, step: Reshard | Send, pending: Partials) -> None:
        if isinstance(step, Reshard) and step.target in self.read_in_backward:
            self.read_in_backward.add(step.source)
            gathers = any(hop.kind == "all_gather" for hop in step.forward)
            step.regather = gathers and step.source.value.kind == "param"
        self.offer(step.source, gradient_partials(step.source.layout, (), pending))

    def _compute(self, step: Compute) -> None:
        results, operands = step.results, step.operands
        if self.offers.keys().isdisjoint(results):
            return
        differentiable, reads, passes = self.derivative_of(step.call.op)
        on_weights = self.survey.from_inputs.isdisjoint(step.call.operands) and not step.part_of
        pending: Partials = ()
        for result in results:
            pending = self.settle(result, passes[on_weights])
        for index in differentiable:
            local = operands[index]
            # Repeated layers share these objects, and the steps keep them alive.
            key = (id(local.layout), id(step.split), id(step.passed), pending)
            if (given := self.summands.get(key)) is None:
                given = gradient_partials(local.layout, step.split, step.passed + pending)
                self.summands[key] = given
            if given:
                self.given.setdefault(step, {})[index] = given
            self.offer(local, given)
        for index in reads:
            if operands[index].value.kind == "param":
                self.read_in_backward.add(operands[index])

    def _control(self, step: Control) -> None:
        for result in step.results:
            self.settle(result, accepts_pending=False)
        if not any(result.grad for result in step.results):
            return
        for block in step.blocks:
            for result in block.results:
                self.offer(result, ())
            self.assign(block.steps)
            for argument in block.arguments:
                self.settle(argument, accepts_pending=False)
        for operand in step.operands:
            self.offer(operand, ())

    def with_moves(self, steps: list[Step], shared: dict[object, ShardedValue]) -> list[Step]:
        result: list[Step] = []
        for step in steps:
            if isinstance(step, Compute) and step in self.given:
                operands = list(step.operands)
                for index, pending in self.given[step].items():
                    local = operands[index]
                    if local.grad is not None and local.grad.partials != pending:
                        operands[index] = self._reducing(local, pending, step, shared, result)
                step.operands = tuple(operands)
            elif isinstance(step, Reshard) and step.source.grad and step.target.grad:
                step.backward = route(
                    step.target.grad, step.source.grad, step.source.value.type.shape
                )
                if step.offsets:
                    step.backward = step.forward + step.backward
            elif isinstance(step, Control):
                for block in step.blocks:
                    block.steps = self.with_moves(block.steps, dict(shared))
            result.append(step)
            if type(step) is Compute:
                for local in step.results:
                    self.made_in[local] = step.region
            elif type(step) is not Enter and type(step) is not Leave:
                self.made_in.update(dict.fromkeys(step.makes, step.region))
        return result

    def _reducing(
        self,
        local: ShardedValue,
        pending: Partials,
        user: Compute,
        shared: dict[object, ShardedValue],
        steps: list[Step],
    ) -> ShardedValue:
        """`local` again, for users whose summands of its gradient are reduced together."""
        assert local.grad is not None
        grad = local.layout.with_partials(pending)
        if grad == local.grad:
            return local
        scope = (
            user.region
            if local.value.is_stored
            else common_region(self.made_in.get(local), user.region)
        )
        key = (local, grad, scope, user.stage)
        if key not in shared:
            shared[key] = target = ShardedValue(
                local.value, local.layout, user.stage, grad, local.ragged
            )
            axes = listed(without([axis for axis, _ in pending], local.grad.axes))
            cause = Cause(
                f"Every rank along {axes} uses the same {SUBJECT} for its own part of "
                f"{user.call.op.name}, so each gets only a summand of its gradient.",
                f"Do not split that call over {axes}.",
                call=user.recorded_call,
                subject=local.value,
            )
            hops = route(grad, local.grad, local.value.type.shape)
            steps.append(Reshard(local, target, (), user.region, cause, hops, stage=user.stage))
        return shared[key]
