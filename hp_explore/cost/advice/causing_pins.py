"""The pins behind a collective: where the axes that it runs over came into the program."""

from collections import defaultdict, deque

from hp_explore.graph.program import Call, Value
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
        """The call that needs the data moved, or whose split work leaves a gradient to add up."""
        step = collective.step
        if isinstance(step, Source) and collective.hop in step.reduction:
            return next((user.recorded_call for user in self.users(step.local)), None)
        return step.cause.call if isinstance(step, Reshard) else None

    def behind(self, collective: Collective) -> dict[Pin, Value]:
        """The pins, the nearest first, each with a value that it pins."""
        step, found = collective.step, dict[Pin, Value]()
        if not isinstance(step, Reshard | Source) or collective.hop is None:
            return found
        local = step.source if isinstance(step, Reshard) else step.local
        if isinstance(step, Reshard) and step.cause.pin:
            found[Pin(step.target.layout, *step.cause.pin)] = local.value
        if isinstance(step, Source) and collective.hop not in step.reduction:
            state = (self.pins.grads.get(local.value), self.pins.optimizer.get(local.value))
            return dict.fromkeys(filter(None, state), local.value)
        users = self.users(step.target if isinstance(step, Reshard) else local)
        maker = self.makers.get(local)
        near = [local, *(at for each in (*users, maker) if each for at in each.reads)]
        # An operand beside it counts even if it is whole: that may be just what does not fit.
        for each in near:
            if each.value.kind == "param" or each is local:
                self._note(self.pins.stored.get(each.value), each.value, found)
        self._trace(near, {axis.name for axis in collective.hop.axes}, found)
        return dict(list(found.items())[:_MOST_PINS])

    def weights_behind(self, local: ShardedValue, split: Split) -> list[Value]:
        """The pinned weights of the nearest call with any, back along the values cut by `split`."""
        maker = self.makers.get(local)
        while maker is not None:
            if weights := [at.value for at in maker.reads if at.value.kind == "param"]:
                return [weight for weight in weights if weight in self.pins.stored]
            carrying = (at for at in maker.reads if split in at.layout.dims)
            maker = next(filter(None, map(self.makers.get, carrying)), None)
        return []

    def _trace(self, starts: list[ShardedValue], names: set[str], found: dict[Pin, Value]) -> None:
        queue, seen = deque(starts), set(starts)
        while queue and len(found) < _MOST_PINS:
            local = queue.popleft()
            if names.isdisjoint(axis.name for axis in local.layout.axes):
                continue
            maker = self.makers.get(local)
            if maker is None:
                self._note(self.pins.stored.get(local.value), local.value, found)
            elif isinstance(maker, Reshard) and maker.cause.pin:
                self._note(Pin(local.layout, *maker.cause.pin), local.value, found)
            else:
                queue += [each for each in maker.reads if each not in seen]
                seen.update(maker.reads)

    @staticmethod
    def _note(pin: Pin | None, value: Value, found: dict[Pin, Value]) -> None:
        if pin:
            found.setdefault(pin, value)
