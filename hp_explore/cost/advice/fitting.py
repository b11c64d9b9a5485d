"""Plans that fit: the step's cheap remedies, alone and together, within a budget of estimates.

Each remedy is estimated alone. That predicts every combination, and only the fastest of those that
should fit are estimated.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hp_explore.cost.advice.plan_edits import PlanEdit, microbatch_choices, with_weights
from hp_explore.cost.advice.remedies import EditResult, Remedies
from hp_explore.display import listed
from hp_explore.graph.program import Value
from hp_explore.layout import Layout
from hp_explore.layout.layout import shard_further
from hp_explore.layout.split import without
from hp_explore.plan import Plan
from hp_explore.plan.plan import sharding_axes

_MOST_COMBINATIONS = 6  # That are estimated.
_MOST_OFFERED = 3
_LOSS_CHUNKS = 8
_LEAST_SAVING = 0.005  # Of the memory. A remedy that saves less is dropped.
_COST_OF_A_CHANGE = 0.005  # Of the step's time: of two equal plans, the simpler comes first.
_MARGIN = 1.05  # A prediction may be this far over the capacity, and still be estimated.


class _Remedy(NamedTuple):
    group: str  # A plan takes at most one from each.
    words: str
    apply: Callable[[Plan], Plan]
    saves: float = 0  # Bytes, when it is used alone,
    adds: float = 0  # and seconds.


Combination = tuple[_Remedy, ...]


def plans_that_fit(remedies: Remedies, sequence: Callable[[], Plan] | None) -> list[EditResult]:
    """List changed plans that fit, the fastest first. `sequence` adds sequence parallelism."""
    cost, groups = remedies.cost, dict[str, list[_Remedy]]()

    def estimated(combination: Combination) -> EditResult | None:
        return next(remedies.results([_edit(remedies.ranks.plan, combination)]), None)

    for remedy in (*_sequence(sequence), *_zero(remedies), *_step(remedies)):
        if alone := estimated((remedy,)):
            saves, adds = (
                cost.total_memory - alone.cost.total_memory,
                alone.cost.seconds - cost.seconds,
            )
            if saves >= _LEAST_SAVING * cost.total_memory or alone.cost.fits:
                groups.setdefault(remedy.group, []).append(remedy._replace(saves=saves, adds=adds))

    def slowness(combination: Combination, adds: float) -> float:
        return adds + _COST_OF_A_CHANGE * cost.seconds * len(combination)

    picks = itertools.product(*([None, *group] for group in groups.values()))
    combinations = [some for pick in picks if (some := tuple(filter(None, pick)))]
    combinations.sort(key=lambda some: slowness(some, sum(each.adds for each in some)))
    found: dict[Combination, EditResult] = {}
    limit, budget = _MARGIN * cost.hardware.memory, _MOST_COMBINATIONS
    for some in combinations:
        predicted, is_new = _predicted_memory(remedies, some), len(some) > 1
        if predicted > (limit if is_new else cost.hardware.memory) or (is_new and not budget):
            continue
        if any(_includes(some, other) for other in found):
            continue
        budget -= is_new
        if (result := estimated(some)) and result.cost.fits:
            found[some] = result
        elif result:
            limit = min(limit, predicted * cost.hardware.memory / result.cost.total_memory)
        if len(found) == _MOST_OFFERED:
            break
    strongest = tuple(max(group, key=lambda each: each.saves) for group in groups.values())
    if strongest and not found and (result := estimated(strongest)) and result.cost.fits:
        found[strongest] = result
    return sorted(found.values(), key=lambda result: result.cost.seconds)


def _includes(some: Combination, other: Combination) -> bool:
    """Whether `some` only goes further than `other`, and so is no real alternative to it."""
    saves = {each.group: each.saves for each in some}
    return all(saves.get(each.group, 0) >= each.saves for each in other)


def _predicted_memory(remedies: Remedies, combination: Combination) -> float:
    """Sharded tokens and microbatches scale the activations that the other remedies leave."""
    cost, saves = remedies.cost, {each.group: each.saves for each in combination}
    state = sum(cost.memory[kind] for kind in ("params", "grads", "optimizer"))
    activations = cost.total_memory - state or 1
    left = max(0, activations - saves.get("recompute", 0) - saves.get("loss", 0))
    scale = math.prod(1 - saves.get(name, 0) / activations for name in ("sequence", "microbatches"))
    return state - saves.get("zero", 0) + left * scale


def _edit(plan: Plan, combination: Combination) -> PlanEdit:
    def make() -> Plan:
        return functools.reduce(lambda changed, each: each.apply(changed), combination, plan)

    menus: dict[str, list[str]] = {}
    for each in combination:
        menu = "Preset" if each.group in ("sequence", "zero") else "Step"
        menus.setdefault(menu, []).append(each.words)
    parts = (f"{listed(words)} (under {menu})" for menu, words in menus.items())
    return PlanEdit(f"Use {', and '.join(parts)}.", make)


def _sequence(make: Callable[[], Plan] | None) -> Iterator[_Remedy]:
    if make:  # It comes first in every combination, so it can start from the plan as it is.
        once = functools.cache(make)
        yield _Remedy("sequence", "sequence parallelism", lambda plan: once())


def _zero(remedies: Remedies) -> Iterator[_Remedy]:
    ranks, program = remedies.ranks, remedies.ranks.program
    axes = sharding_axes(ranks.plan)
    used: dict[Value, Layout] = {}
    smaller: dict[Value, Layout] = {}
    for value in program.params.values():
        layout = stored = ranks.sources[value].local.layout
        for axis in without(axes, stored.axes) if value.type.ndim else ():
            layout = shard_further(layout, value.type.shape, axis)
        if layout != stored and not stored.partials:
            pin = remedies.causes.pins.used.get(value)
            used[value], smaller[value] = pin.layout if pin else stored, layout
    trained = {value: layout for value, layout in smaller.items() if value.type.requires_grad}
    pin_state = functools.partial(with_weights, program=program, optimizer=trained)
    if trained and remedies.cost.training:
        yield _Remedy("zero", "ZeRO 1", pin_state)
        yield _Remedy("zero", "ZeRO 2", functools.partial(pin_state, grads=trained))
    if smaller:
        pin_all = functools.partial(pin_state, grads=trained, params=smaller, params_used=used)
        yield _Remedy("zero", "FSDP (ZeRO 3)", pin_all)


def _step(remedies: Remedies) -> Iterator[_Remedy]:
    plan, costs = remedies.ranks.plan, remedies.costs

    def remedy(group: str, words: str, **sections: object) -> _Remedy:
        return _Remedy(group, words, lambda plan: plan.replace(**sections))

    choices = microbatch_choices(plan, remedies.ranks.program)
    for count in _a_few([count for count in choices if count > plan.microbatches]):
        yield remedy("microbatches", f"{count:,} microbatches", microbatches=count)
    if not remedies.cost.training:
        return
    if (costs.loss_calls or costs.implied_loss) and plan.loss_chunks < _LOSS_CHUNKS:
        yield remedy("loss", f"{_LOSS_CHUNKS} loss chunks", loss_chunks=_LOSS_CHUNKS)
    if costs.settings.recompute is None and "layers" not in plan.recompute:
        parts = {"pointwise": "pointwise calls", "attention": "the attention core"}
        for name, words in parts.items():
            yield remedy(
                "recompute", f"recomputation of {words}", recompute=(*plan.recompute, name)
            )
        yield remedy("recompute", "recomputation of layers", recompute="layers")


def _a_few(counts: Sequence[int]) -> list[int]:
    return sorted({*counts[:2], *counts[len(counts) // 2 :][:1], *counts[-1:]})
