"""Pushes a slice into the call that makes the value, if every user would slice it anyway.

Masks, position ids and expanded tokens are made unsharded from sizes, and then sliced to the local
batch. Making only the shard saves the work, and often an all-gather of the gradient.
"""

from collections import defaultdict

from hp_explore.inference.passes.state import PassState
from hp_explore.inference.solver.localise import compute_step
from hp_explore.inference.solver.strategy import Strategy, producing
from hp_explore.inference.steps import Cause, Compute, Reshard, Send, ShardedValue, Step
from hp_explore.layout import Blocks, Layout, route
from hp_explore.rules import rule_for

_CAUSE = Cause("Each rank needs only its shard of the result, so it reads only its shard.")


def push_down_slices(state: PassState) -> None:
    state.ranks.steps = _pushed_down(state.ranks.steps, state.pinned)
    # No later pass changes a value's layout.
    for marker, values in state.boundaries.items():
        marker.layouts = {name: local.layout for name, local in values.items()}


def _pushed_down(steps: list[Step], pinned: set[ShardedValue]) -> list[Step]:
    users: dict[ShardedValue, list[Step]] = defaultdict(list)
    kept: list[Step] = []
    merged: dict[ShardedValue, ShardedValue] = {}

    def is_free_slice(step: Step) -> bool:
        if not isinstance(step, Reshard) or [hop.kind for hop in step.forward] != ["slice"]:
            return False
        can_follow = all(isinstance(user, Compute | Reshard) for user in users[step.target])
        return can_follow and step.target not in pinned

    def with_sent_copies(local: ShardedValue) -> list[ShardedValue]:
        """Later pipeline stages then get only the shard too."""
        held = [local]
        for each in held:
            held += [user.target for user in users[each] if isinstance(user, Send)]
        return held

    for step in reversed(steps):
        added: list[Step] = [step]
        if isinstance(step, Compute) and len(step.results) == 1:
            held = with_sent_copies(*step.results)
            readers = [user for local in held for user in users[local] if type(user) is not Send]
            if all(map(is_free_slice, readers)) and pinned.isdisjoint(held):
                layouts = {user.makes[0].layout for user in readers}
                if len(layouts) == 1 and (strategy := _smaller(step, *layouts)):
                    added = _redone(step, strategy)
                    merged.update({user.makes[0]: user.reads[0] for user in readers})
                    for local in held:
                        local.layout = strategy.results[0]
        for each in reversed(added):
            kept.append(each)
            for local in each.reads:
                users[local].append(each)
    for local, replacement in merged.items():
        for user in users[local]:
            _replace(user, local, replacement)
    return [s for s in reversed(kept) if not (isinstance(s, Reshard) and s.target in merged)]


def _smaller(step: Compute, wanted: Layout) -> Strategy | None:
    rule, held = rule_for(step.call.op), [local.layout for local in step.operands]
    if step.part_of or step.communicates or rule.expansion or step.call.op.random:
        return None
    if wanted.partials:
        return None
    strategy = producing(rule, 0, wanted, held)
    if strategy is None or strategy.results[0] != wanted:
        return None
    for operand, now, then in zip(rule.op.operands, held, strategy.operands, strict=True):
        hops = route(now, then, operand.shape)
        # Slicing a differentiable operand would only shift the gather of the gradient there.
        if hops and (operand.requires_grad or any(hop.kind != "slice" for hop in hops)):
            return None
        if hops and _sized_blocks(then) > _sized_blocks(wanted):
            return None  # As for `labels[:, 1:]`: the slice would then suit one length only.
    return strategy


def _sized_blocks(layout: Layout) -> int:
    return sum(isinstance(term, Blocks) and bool(term.sizes) for term in sum(layout.dims, ()))


def _redone(step: Compute, strategy: Strategy) -> list[Step]:
    slices: dict[tuple[ShardedValue, Layout], Reshard] = {}
    operands = []
    for local, layout in zip(step.operands, strategy.operands, strict=True):
        if local.layout != layout:
            hops = route(local.layout, layout, local.value.type.shape)
            target = ShardedValue(local.value, layout, step.stage)
            reshard = Reshard(local, target, hops, step.region, _CAUSE, stage=step.stage)
            local = slices.setdefault((local, layout), reshard).target
        operands.append(local)
    step.results[0].layout = strategy.results[0]
    redone = compute_step(step.call, strategy, tuple(operands), step.results, step.stage)
    return [*slices.values(), redone]


def _replace(step: Step, old: ShardedValue, new: ShardedValue) -> None:
    if isinstance(step, Compute):
        step.operands = tuple(new if local is old else local for local in step.operands)
    elif isinstance(step, Reshard):
        step.source = new if step.source is old else step.source
        step.offsets = new if step.offsets is old else step.offsets
