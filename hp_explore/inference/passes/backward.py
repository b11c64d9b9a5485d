"""Derives each gradient's layout, the reshards that it needs, and those of the optimizer's step.

A gradient is sharded like its value and, by default, replicated where the value is replicated or
partial. Where a replicated value meets sharded work, each rank gets a partial sum of its gradient.
That stays partial for as long as all users agree, and is then reduced once per value.
"""

import dataclasses
import functools

from hp_explore.graph.analysis_cache import cached_analysis
from hp_explore.graph.op_names import is_users_operator
from hp_explore.graph.program import Op, Region, Value
from hp_explore.inference.analysis.program_facts import ProgramFacts
from hp_explore.inference.passes.hoist import common_region
from hp_explore.inference.passes.state import PassState
from hp_explore.inference.solver.reasons import gradient_cause
from hp_explore.inference.steps import Compute, Control, Reshard, Send, ShardedValue, Step
from hp_explore.layout import Axis, Layout, route
from hp_explore.layout.layout import Partials
from hp_explore.layout.split import as_group, without
from hp_explore.rules import rule_for


def derive_gradients(state: PassState) -> None:
    """Sets every `grad` and backward route, and adds the reshards that only gradients need."""
    ranks, backward = state.ranks, _Backward(state.facts)
    for local in ranks.outputs:
        backward.receive(local, ())
    backward.assign(ranks.steps)
    for value, source in ranks.sources.items():
        backward.decide(source.local, may_be_partial=value.kind == "param")
        if source.local.grad is not None:
            pin = state.pins.grads.get(value)
            source.grad = pin.layout if pin else source.local.layout.with_partials()
            source.reduction = route(source.local.grad, source.grad, value.type.shape)
            source.reduced = source.grad
    ranks.steps = backward.with_reshards(ranks.steps, {})


def plan_updates(state: PassState) -> None:
    """Gives each trainable parameter's optimizer state a layout, and routes to it and back."""
    for value, source in state.ranks.sources.items():
        if value.kind != "param" or not value.type.requires_grad:
            continue
        stored, shape = source.local.layout.with_partials(), value.type.shape
        pin = state.pins.optimizer.get(value)
        source.optimizer = updated = pin.layout if pin else source.grad or stored
        if source.grad is None or source.local.grad is None:
            continue
        source.cut, source.uncut = route(stored, updated, shape), route(updated, stored, shape)
        is_slice = source.cut and not any(hop.communicates for hop in source.cut)
        if is_slice and source.reduction and not updated.partials and value not in state.pins.grads:
            # ZeRO 1: a rank needs only the part of the gradient that it steps.
            source.reduction, source.reduced = route(source.local.grad, updated, shape), updated
        else:
            source.to_optimizer = route(source.grad, updated, shape)


@functools.lru_cache(maxsize=4096)
def gradient_partials(layout: Layout, split: tuple[Axis, ...], partials: Partials) -> Partials:
    """What is partial in the gradient of an operand in `layout`, after work divided like this."""
    work = [(axis, "sum") for axis in split] + list(partials)
    return tuple(
        (axis, kind)
        for kind in ("sum", "avg")
        for axis in as_group(without([a for a, k in work if k == kind and a.size > 1], layout.axes))
    )


def given_partials(step: Compute, index: int, arriving: Partials) -> Partials:
    """What is partial in the gradient that a call gives one operand."""
    split = () if index in rule_for(step.call.op).same_gradient else step.split
    return gradient_partials(step.operands[index].layout, split, step.passed + arriving)


def differentiable_operands(op: Op) -> list[int]:
    unread = rule_for(op).shape_only
    return [each.index for each in op.operands if each.requires_grad and each.index not in unread]


def passes_partials(op: Op, on_weights: bool) -> bool:
    """Whether a gradient stays a partial sum through the operator's backward, which is linear.

    That pays on the way to a parameter, whose gradient is reduced anyway, and wherever the tensor
    only gets smaller.
    """
    if is_users_operator(op.name):  # Its own backward may clip or round, which is not linear.
        return False
    if len(op.results) != 1 or on_weights:
        return len(op.results) == 1
    given = differentiable_operands(op)
    return len(given) == 1 and op.operands[given[0]].numel <= op.results[0].numel


def _is_read_in_backward(op: Op, index: int) -> bool:
    """Whether the operator's backward needs this operand. A linear one needs only the others."""
    groups = [group.operands for group in rule_for(op).linear_in if index in group.operands]
    return op.aliases is not None or not set().union(*groups) >= set(differentiable_operands(op))


@cached_analysis
def _dead_ends(facts: ProgramFacts) -> set[Value]:
    """Values that require a gradient which could go nowhere, as after `x.zero_()`."""
    found: set[Value] = set()
    for call in facts.calls:
        read = (call.operands[index] for index in differentiable_operands(call.op))
        if not call.bodies and found.issuperset(read):
            found.update(value for value in call.results if value.type.requires_grad)
    return found


class _Backward:
    def __init__(self, facts: ProgramFacts) -> None:
        self.facts, self.dead_ends = facts, _dead_ends(facts)
        self.agreed: dict[ShardedValue, Partials] = {}  # What is partial in every user's gradient.
        self.given: dict[Compute, dict[int, Partials]] = {}  # What a call gives each operand.
        self.read_in_backward: set[ShardedValue] = set()
        self.made_in: dict[ShardedValue, Region] = {}

    def receive(self, local: ShardedValue, partials: Partials) -> None:
        """Notes that a user of `local` gives it a gradient with these partial reductions."""
        if local.value.type.requires_grad and local.value not in self.dead_ends:
            earlier = self.agreed.setdefault(local, partials)
            if earlier != partials:
                self.agreed[local] = tuple(entry for entry in earlier if entry in partials)

    def decide(self, local: ShardedValue, may_be_partial: bool) -> Partials:
        """Sets `local.grad`, once all its users are known, and returns what is partial in it."""
        if local not in self.agreed:
            return ()
        local.grad = local.layout.with_partials(self.agreed[local] if may_be_partial else ())
        return local.grad.partials

    def assign(self, steps: list[Step]) -> None:
        for step in reversed(steps):
            if isinstance(step, Compute):
                self._compute(step)
            elif isinstance(step, Reshard | Send):
                self._transfer(step)
            elif isinstance(step, Control):
                self._control(step)

    def _transfer(self, step: Reshard | Send) -> None:
        # A sent gradient keeps its layout, so stages exchange reduced ones.
        partials = self.decide(step.target, isinstance(step, Reshard) and not step.source.ragged)
        if step.target.grad is None:
            return
        if isinstance(step, Reshard) and step.target in self.read_in_backward:
            self.read_in_backward.add(step.source)
            step.regather = any(hop.kind == "all_gather" for hop in step.forward)
        self.receive(step.source, gradient_partials(step.source.layout, (), partials))

    def _compute(self, step: Compute) -> None:
        if self.agreed.keys().isdisjoint(step.results):
            return
        op = step.call.op
        on_weights = self.facts.from_inputs.isdisjoint(step.call.operands) and not step.part_of
        partials: Partials = ()
        for result in step.results:
            # The rows of each expert add to one gradient, which is then reduced once.
            is_routed = result.value.ragged is not None and not is_users_operator(op.name)
            may_stay = passes_partials(op, on_weights) or (is_routed and len(op.results) == 1)
            partials = self.decide(result, may_stay)
        for index in differentiable_operands(op):
            local = step.operands[index]
            if given := given_partials(step, index, partials):
                self.given.setdefault(step, {})[index] = given
            self.receive(local, given)
        for index, local in enumerate(step.operands):
            if local.value.kind == "param" and _is_read_in_backward(op, index):
                self.read_in_backward.add(local)

    def _control(self, step: Control) -> None:
        for result in step.results:
            self.decide(result, may_be_partial=False)
        if not any(result.grad for result in step.results):
            return
        for block in step.blocks:
            for result in block.results:
                self.receive(result, ())
            self.assign(block.steps)
            for argument in block.arguments:
                self.decide(argument, may_be_partial=False)
        for operand in step.operands:
            self.receive(operand, ())

    def with_reshards(self, steps: list[Step], shared: dict[object, ShardedValue]) -> list[Step]:
        result: list[Step] = []
        for step in steps:
            if isinstance(step, Compute) and step in self.given:
                operands = list(step.operands)
                for index, partials in self.given[step].items():
                    operands[index] = self._reducing(
                        operands[index], partials, step, shared, result
                    )
                step.operands = tuple(operands)
            elif isinstance(step, Reshard) and step.source.grad and step.target.grad:
                hops = route(step.target.grad, step.source.grad, step.source.value.type.shape)
                step.backward = step.forward + hops if step.offsets else hops
            for block in step.inner_blocks:
                block.steps = self.with_reshards(block.steps, dict(shared))
            result.append(step)
            for local in step.makes:
                self.made_in[local] = step.region
        return result

    def _reducing(
        self,
        local: ShardedValue,
        partials: Partials,
        user: Compute,
        shared: dict[object, ShardedValue],
        steps: list[Step],
    ) -> ShardedValue:
        """`local` again, for the users whose partial sums of its gradient are reduced together."""
        grad, scope = local.layout.with_partials(partials), user.region
        if local.grad is None or grad == local.grad:
            return local
        if not local.value.is_stored:
            scope = common_region(self.made_in.get(local), user.region)
        key = (local, grad, scope, user.stage)
        if key not in shared:
            shared[key] = target = dataclasses.replace(local, stage=user.stage, grad=grad)
            axes = without([axis for axis, _ in partials], local.grad.axes)
            cause = gradient_cause(user, local.value, axes)
            hops = route(grad, local.grad, local.value.type.shape)
            steps.append(Reshard(local, target, (), user.region, cause, hops, stage=user.stage))
        return shared[key]
