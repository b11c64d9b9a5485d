"""Copies one layer's finished steps for the layers of a run that inference skipped.

The last layer of a run is inferred straight after the first. If the two come out the same,
gradients included, that layer can follow itself, and so can any number of copies of it.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from typing import Any

from hp_explore.inference.repeats.detect import Layer, Part
from hp_explore.inference.repeats.runs import LayerRun
from hp_explore.inference.steps import (
    Cause,
    Compute,
    Enter,
    Leave,
    RankProgram,
    Reshard,
    ShardedValue,
    Source,
    Step,
)
from hp_explore.rules.per_rank import LocalCall


def unroll(ranks: RankProgram, runs: list[LayerRun]) -> bool:
    """Adds the skipped layers to `ranks`. Returns False if a run's ends came out differently."""
    steps, gaps = ranks.steps, []
    ends = {step.region: index + 1 for index, step in enumerate(steps) if isinstance(step, Leave)}
    for first, *rest in sorted(runs, key=lambda run: ends[run[0].region]):
        start, middle, end = ends[first.before], ends[first.region], ends[rest[-1].region]
        before = _Inferred(first, steps[start:middle], ranks.sources, first)
        last = _Inferred(rest[-1], steps[middle:end], ranks.sources, rest[0])
        if not last.follows_itself(before):
            return False
        gaps.append((slice(middle, end), before, last, rest))
    for place, before, last, layers in reversed(gaps):
        steps[place] = last.copies(before, layers)
    return True


def _fields(record: Step | ShardedValue) -> list[Any]:
    """All arguments of a record's constructor, so that a new one is compared and copied too."""
    return [getattr(record, name) for name in record.__match_args__]


def _are_values(field: Any) -> bool:
    return isinstance(field, tuple) and bool(field) and isinstance(field[0], ShardedValue)


class _Inferred:
    """One layer's steps. `stand_in` is the layer whose carried values they were given."""

    def __init__(
        self, layer: Layer, steps: list[Step], sources: dict[Any, Source], stand_in: Layer
    ) -> None:
        self.layer, self.steps, self.sources = layer, steps, sources
        self.places: dict[Part, int] = {stand_in.parts[at]: at for at in layer.carried}
        self.places.update({part: at for at, part in enumerate(layer.parts)})
        self.stored = [at for at in layer.own if layer.parts[at] in sources]
        self.made = [local for step in steps for local in step.makes]
        own = [*self.made, *(self.sources[layer.parts[at]].local for at in self.stored)]
        self.numbers = {local: number for number, local in enumerate(own)}
        self.carried: set[ShardedValue] = set()  # What it reads of the layer before.

    def follows_itself(self, before: "_Inferred") -> bool:
        if not all(map(_can_be_copied, self.steps + before.steps)):
            return False
        return self._outcome() == before._outcome() and self.carried <= set(before.made)

    def _outcome(self) -> list[Any]:
        """All that was decided, with places and numbers for what is the layer's own."""
        return [(type(r), *map(self._key, _fields(r))) for r in (*self.numbers, *self.steps)]

    def _key(self, field: Any) -> Any:
        if isinstance(field, Part):
            return self.places[field]
        if isinstance(field, ShardedValue):
            if field in self.numbers:
                return self.numbers[field]
            if self.places[field.value] not in self.layer.carried:
                return field
            self.carried.add(field)
            return [*map(self._key, _fields(field))]
        if isinstance(field, Cause) or _are_values(field):
            return [*map(self._key, field)]
        # A local call follows from the operator and the layouts.
        return None if isinstance(field, LocalCall) else field

    def copies(self, before: "_Inferred", layers: list[Layer]) -> list[Step]:
        """Steps for `layers`, of which this one is the last.

        A column has one thing's counterpart in each layer, so that `map` makes a step for all.
        """
        parts = list(zip(*[layer.parts for layer in layers], strict=True))
        values: dict[ShardedValue, Sequence[ShardedValue]] = {}

        def column(field: Any) -> Iterable[Any]:
            if isinstance(field, Part):
                return parts[self.places[field]]
            if isinstance(field, ShardedValue):
                return values.get(field) or repeat(field)  # All layers may share one.
            if isinstance(field, Cause):
                return map(Cause, *map(column, field))
            if _are_values(field):
                return zip(*map(column, field), strict=False)
            return repeat(field)

        for local in self.made:
            *others, last = map(ShardedValue, *map(column, _fields(local)))
            local.value = last.value  # Later steps already read this one.
            values[local] = [*others, local]
        for local in self.carried:
            number = before.numbers[local]
            values[local] = [before.made[number], *values[self.made[number]][:-1]]
        for place in self.stored:
            model = self.sources[parts[place][-1]]
            values[model.local] = [self.sources[value].local for value in parts[place]]
            for local in values[model.local]:
                local.grad = model.local.grad
                self.sources[local.value] = dataclasses.replace(model, local=local)
        columns = [map(type(step), *map(column, _fields(step))) for step in self.steps]
        return list(chain.from_iterable(zip(*columns, strict=True)))


def _can_be_copied(step: Step) -> bool:
    if isinstance(step, Compute):
        return step.part_of is None  # An expansion's calls are not the program's.
    return isinstance(step, Reshard | Enter | Leave)
