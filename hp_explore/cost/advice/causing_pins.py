"""Finds the pins that cause a collective, by following its mesh axes back through the program."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator

from hp_explore.graph.program import Call, Value
from hp_explore.graph.repeats import repeats_of
from hp_explore.inference.analysis.pins import Pin, resolve_pins
from hp_explore.inference.analysis.program_facts import facts_of
from hp_explore.inference.steps import (
    Collective,
    Compute,
    RankProgram,
    Reshard,
    ShardedValue,
    Source,
    Step,
    all_steps,
)
from hp_explore.layout import Split

_MOST_PINS = 4
_Pinned = tuple[Pin | None, Value]


class CausingPins:
    def __init__(self, ranks: RankProgram) -> None:
        self.ranks, self.pins = ranks, resolve_pins(facts_of(ranks.program), ranks.plan)
        self.makers: dict[ShardedValue, Step] = {}
        self.readers: dict[ShardedValue, list[Step]] = defaultdict(list)
        for step in all_steps(ranks.steps):
            self.makers.update(dict.fromkeys(step.makes, step))
            for local in step.reads:
                self.readers[local].append(step)

    def users(self, local: ShardedValue) -> list[Compute]:
        """The calls that read `local`, in whatever layout."""
        found: list[Compute] = []
        for step in self.readers[local]:
            if isinstance(step, Compute):
                found.append(step)
            elif isinstance(step, Reshard):
                found += self.users(step.target)
        return found

    def operator(self, collective: Collective) -> Call | None:
        """Find the call that needs the reshard, or whose sharded work leaves a partial gradient."""
        step = collective.step
        if isinstance(step, Source) and collective.hop in step.reduction:
            return next((user.recorded_call for user in self.users(step.local)), None)
        return step.cause.call if isinstance(step, Reshard) else None

    def behind(self, collective: Collective) -> dict[Pin, Value]:
        """Find the pins that cause a collective, the nearest first, each with a value it pins."""
        step, found = collective.step, dict[Pin, Value]()
        if not isinstance(step, Reshard | Source) or collective.hop is None:
            return found
        local = step.source if isinstance(step, Reshard) else step.local
        found |= {self.pins.stored[weight]: weight for weight in self.odd_weights(collective)}
        if isinstance(step, Reshard) and step.cause.pin:
            found[Pin(step.target.layout, *step.cause.pin)] = local.value
        if isinstance(step, Source) and collective.hop not in step.reduction:
            state = (self.pins.grads.get(local.value), self.pins.optimizer.get(local.value))
            return dict.fromkeys(filter(None, state), local.value)
        users = self.users(step.target if isinstance(step, Reshard) else local)
        maker = self.makers.get(local)
        near = [local, *(at for each in (*users, maker) if each for at in each.reads)]
        # A neighbouring weight counts even if it is replicated: that may be the mismatch.
        own = [at.value for at in near if at.value.kind == "param" or at is local]
        upstream = self._upstream(near, {axis.name for axis in collective.hop.axes})
        for pin, value in itertools.chain(((self.pins.stored.get(v), v) for v in own), upstream):
            if len(found) >= _MOST_PINS:
                break
            if pin:
                found.setdefault(pin, value)
        return found

    def odd_weights(self, collective: Collective) -> dict[Value, Value]:
        """Map the weights of its layer that most layers pin otherwise, to one of those others."""
        program, found = self.ranks.program, dict[Value, Value]()
        names = {axis.name for axis in collective.hop.axes} if collective.hop else set()
        for repeat in repeats_of(program):
            layers = (region.name for region in repeat.regions)
            layer = next(
                (at for at in layers if f"{collective.module}.".startswith(f"{at}.")), None
            )
            for name, weight in program.params.items() if layer else ():
                if not name.startswith(f"{layer}.") or weight not in self.pins.stored:
                    continue
                by_layout = defaultdict(list)
                for other in map(program.params.get, repeat.counterparts(name)):
                    if other in self.pins.stored and other is not weight:
                        by_layout[self.pins.stored[other].layout].append(other)
                own = self.pins.stored[weight].layout
                usual = max(by_layout, key=lambda layout: len(by_layout[layout]), default=own)
                axes = {axis.name for axis in (*own.axes, *usual.axes)}
                if len(by_layout[usual]) > len(by_layout[own]) and names & axes:
                    found[weight] = by_layout[usual][0]
        return found

    def weights_behind(self, local: ShardedValue, split: Split) -> list[Value]:
        """Follow `split` back to the nearest call that has weights, and list its pinned ones."""
        maker = self.makers.get(local)
        while maker is not None:
            if weights := [at.value for at in maker.reads if at.value.kind == "param"]:
                return [weight for weight in weights if weight in self.pins.stored]
            carrying = (at for at in maker.reads if split in at.layout.dims)
            maker = next(filter(None, map(self.makers.get, carrying)), None)
        return []

    def _upstream(self, starts: list[ShardedValue], names: set[str]) -> Iterator[_Pinned]:
        queue, seen = deque(starts), set(starts)
        while queue:
            local = queue.popleft()
            if names.isdisjoint(axis.name for axis in local.layout.axes):
                continue
            maker = self.makers.get(local)
            if maker is None:
                yield self.pins.stored.get(local.value), local.value
            elif isinstance(maker, Reshard) and maker.cause.pin:
                yield Pin(local.layout, *maker.cause.pin), local.value
            else:
                queue += [each for each in maker.reads if each not in seen]
                seen.update(maker.reads)
