"""Make only the needed part of a value that every user would slice anyway.

Masks, position ids and expanded tokens are made whole from sizes and then cut to the local batch.
Cutting them where they are made saves the work, and often a gather of their gradient.
"""

from collections import defaultdict

from hp_explore.inference.solver.localise import compute_step
from hp_explore.inference.solver.strategy import Strategy, producing
from hp_explore.inference.steps import Cause, Compute, Reshard, ShardedValue, Step
from hp_explore.layout import Layout, route
from hp_explore.rules import rule_for

_CAUSE = Cause("Each rank needs only its own part of the result, so it reads only its own part.")


def sink_slices(steps: list[Step], pinned: set[ShardedValue]) -> list[Step]:
    moves = [step for step in steps if type(step) is Reshard and step.source.value.kind == "result"]
    if not any(map(_only_slices, moves)):
        return steps
    users: dict[ShardedValue, list[Step]] = defaultdict(list)
    kept: list[Step] = []
    merged: dict[ShardedValue, ShardedValue] = {}
    for step in reversed(steps):
        added: list[Step] = [step]
        if isinstance(step, Compute) and len(step.results) == 1 and step.results[0] not in pinned:
            result = step.results[0]
            moves = [
                user for user in users[result] if isinstance(user, Reshard) and _only_slices(user)
            ]
            alike = len(moves) == len(users[result]) and len({m.target.layout for m in moves}) == 1
            plain = alike and all(
                move.target not in pinned
                and all(isinstance(user, Compute | Reshard) for user in users[move.target])
                for move in moves
            )
            if plain and (choice := _smaller(step, moves[0].target.layout)):
                added = _redone(step, choice)
                merged.update({move.target: result for move in moves})
        for each in reversed(added):
            kept.append(each)
            for local in each.reads:
                users[local].append(each)
    for local, replacement in merged.items():
        for user in users[local]:
            _replace(user, local, replacement)
    return [s for s in reversed(kept) if not (isinstance(s, Reshard) and s.target in merged)]


def _only_slices(move: Reshard) -> bool:
    return len(move.forward) == 1 and move.forward[0].kind == "slice"


def _smaller(step: Compute, wanted: Layout) -> Strategy | None:
    rule, held = rule_for(step.call.op), [local.layout for local in step.operands]
    if step.part_of or rule.expansion or step.call.op.random or wanted.partials:
        return None
    choice = producing(rule, 0, wanted, held)
    if choice is None or choice.results[0] != wanted:
        return None
    for operand, now, then in zip(rule.op.operands, held, choice.operands, strict=True):
        hops = route(now, then, operand.shape)
        # Slicing a differentiable operand would only move the gather of the gradient there.
        if hops and (operand.requires_grad or any(hop.kind != "slice" for hop in hops)):
            return None
    return choice


def _redone(step: Compute, choice: Strategy) -> list[Step]:
    moves: dict[tuple[ShardedValue, Layout], Reshard] = {}
    operands = []
    for local, layout in zip(step.operands, choice.operands, strict=True):
        if local.layout != layout:
            hops = route(local.layout, layout, local.value.type.shape)
            move = Reshard(
                local,
                ShardedValue(local.value, layout, step.stage),
                hops,
                step.region,
                _CAUSE,
                stage=step.stage,
            )
            local = moves.setdefault((local, layout), move).target
        operands.append(local)
    step.results[0].layout = choice.results[0]
    redone = compute_step(step.call, choice, tuple(operands), step.results, step.region, step.stage)
    return [*moves.values(), redone]


def _replace(step: Step, old: ShardedValue, new: ShardedValue) -> None:
    if isinstance(step, Compute):
        step.operands = tuple(new if local is old else local for local in step.operands)
    elif isinstance(step, Reshard):
        step.source = new if step.source is old else step.source
        step.offsets = new if step.offsets is old else step.offsets
