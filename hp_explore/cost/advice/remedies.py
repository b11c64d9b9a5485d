"""Changes to a plan that remove a collective. None is offered before it has been inferred."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hp_explore.cost.advice.causing_pins import CausingPins
from hp_explore.cost.advice.plan_edits import (
    PlanEdit,
    repinned,
    with_layouts,
    with_weights,
    without_axes,
)
from hp_explore.cost.result import Cost
from hp_explore.cost.settings import Settings
from hp_explore.cost.step_costs import StepCosts
from hp_explore.display import bytes_text, listed, seconds_text
from hp_explore.errors import ExploreError
from hp_explore.graph.program import Value
from hp_explore.graph.wording import value_words
from hp_explore.inference import partition
from hp_explore.inference.analysis.pins import Pin, resolve_pins
from hp_explore.inference.analysis.program_facts import facts_of
from hp_explore.inference.steps import Collective, RankProgram, Reshard, Source
from hp_explore.layout import Blocks, Layout
from hp_explore.layout.split import axes_of, blocks_of, ways
from hp_explore.layout.wording import parts_note
from hp_explore.plan import Plan
from hp_explore.plan.layer_numbers import fold_layers
from hp_explore.plan.patterns import escape
from hp_explore.rules import rule_for
from hp_explore.rules.rule import Product, Sections

_MOST_TRIED, _MOST_UNDONE = 14, 2
_MORE_MEMORY = 1.1
_MOST_FUSED = 4  # More groups than this are heads, not projections.


class EditResult(NamedTuple):
    description: str
    plan: Plan
    cost: Cost
    collectives: list[Collective]


class Remedies:
    def __init__(
        self,
        ranks: RankProgram,
        settings: Settings,
        check_cancelled: Callable[[], object] = lambda: None,
        earlier: Sequence[Plan] = (),
    ) -> None:
        """`earlier` are the plans before each of the user's last edits, the latest first."""
        self.earlier = [plan for plan in earlier if plan.mesh == ranks.mesh][:_MOST_UNDONE]
        self.ranks, self.settings, self.check_cancelled = ranks, settings, check_cancelled
        self.causes, self.costs = CausingPins(ranks), StepCosts(ranks, settings)
        self.cost = Cost(self.costs)
        self._tried: dict[Plan, EditResult] = {}

    def results(self, edits: Iterable[PlanEdit]) -> Iterator[EditResult]:
        """Infer and estimate each edit that changes the plan and leaves it valid."""
        for edit in edits:
            self.check_cancelled()
            with contextlib.suppress(ExploreError):
                if (plan := edit.make()) != self.ranks.plan:
                    result = self._tried.get(plan) or self._infer(plan)
                    yield result._replace(description=edit.description)

    def _infer(self, plan: Plan) -> EditResult:
        # Dropping the model record avoids a second warning about it.
        costs = StepCosts(partition(self.ranks.program, plan.replace(model=None)), self.settings)
        self._tried[plan] = result = EditResult("", plan, Cost(costs), costs.collectives)
        return result

    def without(self, collective: Collective, edits: Iterable[PlanEdit]) -> Iterator[EditResult]:
        results = self.results(itertools.islice(edits, _MOST_TRIED))
        unwanted = _identity(collective)
        return (each for each in results if unwanted not in map(_identity, each.collectives))

    def removal(self, collective: Collective, edits: Iterable[PlanEdit]) -> EditResult | None:
        """Pick the best edit that removes the collective, and does not just put it elsewhere."""

        def load(collectives: list[Collective]) -> tuple[int, int]:
            return len(collectives), sum(each.bytes for each in collectives)

        before = load(self.costs.collectives)
        removing = [
            result
            for result in self.without(collective, edits)
            if any(now < then for now, then in zip(load(result.collectives), before, strict=True))
        ]
        best = min(removing, key=lambda r: (not self.has_room(r), r.cost.seconds), default=None)
        if best is None or self._is_worse(best):
            undone = (r for r in self.without(collective, self.undoing()) if not self._is_worse(r))
            return next(undone, best)
        return best

    def _is_worse(self, result: EditResult) -> bool:
        grows = result.cost.total_memory > _MORE_MEMORY * self.cost.total_memory
        return grows or not self.has_room(result) or result.cost.seconds > self.cost.seconds

    def has_room(self, result: EditResult) -> bool:
        return result.cost.fits or result.cost.total_memory <= self.cost.total_memory

    def effect(self, result: EditResult) -> str:
        new, old = result.cost, self.cost
        return (
            f"{result.description} A step then takes about {seconds_text(new.seconds)} (now "
            f"{seconds_text(old.seconds)}) and {bytes_text(new.total_memory)} a device (now "
            f"{bytes_text(old.total_memory)}){'' if new.fits else ', which does not fit'}."
        )

    def small_edits(self, collective: Collective) -> Iterator[PlanEdit]:
        """Yield edits to the pins behind a collective, the likeliest first."""
        step, pins = collective.step, self.causes.behind(collective)
        names = [axis.name for axis in collective.hop.axes] if collective.hop else []
        pinning = functools.partial(self._pinning, pins)
        yield from self.in_blocks(collective)
        yield from self.like_other_layers(collective)
        for pin, value in pins.items():
            if isinstance(step, Reshard) and value is step.source.value:
                # Pin it to the layout on the other side of the reshard.
                arrives = (pin.section, pin.key) == step.cause.pin
                layout = (step.source if arrives else step.target).layout
                if not layout.partials:
                    yield pinning({pin: layout})
            yield pinning({pin: None})
        replicated = {pin: without_axes(pin.layout, names) for pin in pins}
        replicated = {pin: layout for pin, layout in replicated.items() if layout != pin.layout}
        for pin, layout in replicated.items():
            sharded = [axis for axis in pin.layout.split_axes if axis.name in names]
            for dim, size in enumerate(pins[pin].type.shape):
                if sharded and layout.dims[dim] == pin.layout.dims[dim] and size >= ways(sharded):
                    yield pinning({pin: layout.with_dim(dim, (*layout.dims[dim], *sharded))})
        if replicated:
            yield pinning(replicated)
        # A weight that is whole along these axes may be the one that does not match.
        axes = collective.hop.axes if collective.hop else ()
        for pin, value in pins.items():
            if pin.section == "params" and pin not in replicated:
                for dim, split in enumerate(pin.layout.dims):
                    if value.type.shape[dim] % ways((*split, *axes)) == 0:
                        yield pinning({pin: pin.layout.with_dim(dim, (*split, *axes))})

    def undoing(self) -> Iterator[PlanEdit]:
        for count, plan in enumerate(self.earlier, 1):
            edits = "edit" if count == 1 else f"{count} edits"
            yield PlanEdit(f"Undo the last {edits}.", functools.partial(plan.replace))

    def like_other_layers(self, collective: Collective) -> Iterator[PlanEdit]:
        pins, plan = self.causes.pins, self.ranks.plan
        sections = {"params": pins.stored, "params_used": pins.used}
        sections |= {"grads": pins.grads, "optimizer": pins.optimizer}
        for weight, usual in self.causes.odd_weights(collective).items():
            like = {
                name: {weight: of[usual].layout} for name, of in sections.items() if usual in of
            }
            own = {
                name: {
                    key: at for key, at in getattr(plan, name).items() if key != escape(weight.name)
                }
                for name in sections
            }
            text = f"Pin {weight.name} to {pins.stored[usual].layout}, as in the other layers."
            yield PlanEdit(text, functools.partial(self._restored, own, like, weight))

    def _restored(
        self, without: dict[str, Any], like: dict[str, dict[Value, Layout]], weight: Value
    ) -> Plan:
        """Remove the weight's own pins, or if no pattern then gives it the usual, pin that."""
        plan, program = self.ranks.plan.replace(**without), self.ranks.program
        stored = resolve_pins(facts_of(program), plan).stored.get(weight)
        is_usual = stored is not None and stored.layout == like["params"][weight]
        return plan if is_usual else with_weights(plan, program, **like)

    def last_resort(self, collective: Collective) -> Iterator[PlanEdit]:
        plan = self.ranks.plan
        if collective.hop is None:
            yield PlanEdit("Use no pipeline.", lambda: plan.replace(pipeline=None))
            return
        names = list(dict.fromkeys(axis.name for axis in collective.hop.axes))
        change = functools.partial(without_axes, names=names)
        yield PlanEdit(f"Shard nothing over {listed(names)}.", lambda: with_layouts(plan, change))

    def _pinning(self, values: dict[Pin, Value], changes: Mapping[Pin, Layout | None]) -> PlanEdit:
        text = listed(_change_text(pin, values[pin], layout) for pin, layout in changes.items())
        text += "." + parts_note(*filter(None, changes.values()))
        make = functools.partial(repinned, self.ranks.plan, self.ranks.program, changes)
        return PlanEdit(text[0].upper() + text[1:], make)

    def in_blocks(self, collective: Collective) -> Iterator[PlanEdit]:
        """Yield the edit that shards a fused weight block by block, if its shards cross blocks."""
        step = collective.step
        if not isinstance(step, Reshard) or collective.hop not in step.forward:
            return
        plan, program, pins = self.ranks.plan, self.ranks.program, self.causes.pins
        for dim, split in enumerate(step.source.layout.dims):
            blocks = self._blocks(step, dim) if split and split == axes_of(split) else None
            if blocks is None or blocks.number < 2:
                continue
            size, fixed = step.source.value.type.shape[dim], dict[Value, Layout]()
            for weight in self.causes.weights_behind(step.source, split):
                layout = pins.stored[weight].layout
                for at, length in enumerate(weight.type.shape):
                    if length == size and layout.dims[at][: len(split)] == split:
                        fixed[weight] = layout.with_dim(at, (blocks, *layout.dims[at]))
            if fixed:
                used = {
                    weight: _in_blocks(pins.used[weight].layout, layout)
                    for weight, layout in fixed.items()
                    if weight in pins.used
                }
                text = listed(f"{weight.name} to {layout}" for weight, layout in fixed.items())
                text += "." + parts_note(*fixed.values())
                make = functools.partial(
                    with_weights, plan, program, params=fixed, params_used=used
                )
                yield PlanEdit(f"Shard each block separately: pin {text}", make)

    def _blocks(self, reshard: Reshard, dim: int) -> Blocks | None:
        """Find the blocks into which the value's readers split this dimension."""
        value = reshard.source.value
        edges = {0, value.type.shape[dim]}
        for user in self.causes.users(reshard.source):
            read = [local.value for local in user.operands]
            if value not in read:  # Tokens that are sent to their experts arrive as a new value.
                continue
            index = read.index(value)
            factors = rule_for(user.call.op).operands[index][dim]
            if isinstance(factors, Sections):
                edges.update(itertools.chain(*factors.spans))
            elif isinstance(factors, Product) and factors.factors[0][1] <= _MOST_FUSED:
                return Blocks(factors.factors[0][1]) if factors.factors[2:] else None
        return blocks_of(stop - start for start, stop in itertools.pairwise(sorted(edges)))


def _in_blocks(layout: Layout, like: Layout) -> Layout:
    dims = zip(layout.dims, like.dims, strict=True)
    splits = (
        (new[0], *old) if old and new and isinstance(new[0], Blocks) else old for old, new in dims
    )
    return Layout(layout.mesh, tuple(splits))


def _change_text(pin: Pin, value: Value, layout: Layout | None) -> str:
    what = fold_layers(value_words(value)) if pin.section == "values" else pin.section
    name = pin.key if pin.section == "params" else f"{pin.key} ({what})"
    return f"pin {name} to {layout}" if layout else f"remove the pin on {name}"


def _identity(collective: Collective) -> tuple[object, ...]:
    """A key that recognises the same collective under another plan."""
    step = collective.step
    local = step and (step.local if isinstance(step, Source) else step.source)
    return local and local.value.name, collective.kind, collective.axes, collective.phase
