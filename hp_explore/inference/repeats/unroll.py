"""Copies of one layer's finished steps, for the layers of a stretch that were passed over.

The last layer of a stretch is inferred straight after the first. If the two come out the same,
gradients included, that layer can follow itself, and so can any number of copies of it.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

from hp_explore.graph.program import Region, Value
from hp_explore.inference.repeats.detect import Layer, Part
from hp_explore.inference.repeats.runs import Stretch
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

Column = Sequence[Any]


class Sketch:
    """`ranks` lacks the layers that were passed over."""

    def __init__(self, ranks: RankProgram, stretches: list[Stretch]) -> None:
        self.ranks, steps = ranks, ranks.steps
        ends = {step.region: index + 1 for index, step in enumerate(steps) if type(step) is Leave}
        self._gaps: list[_Gap] = []
        for first, *rest in sorted(stretches, key=lambda each: ends[each[0].region]):
            start, middle, end = ends[first.before], ends[first.region], ends[rest[-1].region]
            before = _Inferred(first, steps[start:middle], ranks.sources, first)
            model = _Inferred(rest[-1], steps[middle:end], ranks.sources, rest[0])
            self._gaps.append(_Gap(slice(middle, end), before, model, rest))

    @functools.cached_property
    def is_sound(self) -> bool:
        """Whether each stretch's ends have come out the same. If not, nothing here holds."""
        return all(gap.model.follows_itself(gap.before) for gap in self._gaps)

    def is_final(self, region: Region) -> bool:
        """Whether the module's steps are all there, as they will be in the end."""
        missing = {layer.region for gap in self._gaps for layer in gap.layers}
        around = {outer for gap in self._gaps for outer in _lineage(gap.layers[0].region)}
        return region not in around and missing.isdisjoint(_lineage(region))

    def stamped(self) -> RankProgram:
        """With every layer in it."""
        assert self.is_sound
        steps, done = [], 0
        for place, before, model, layers in self._gaps:
            steps += self.ranks.steps[done : place.start] + model.copies(before, layers)
            done = place.stop
        return dataclasses.replace(self.ranks, steps=steps + self.ranks.steps[done:])


class _Gap(NamedTuple):
    """`layers` belong at `place`, where only the steps of the last, `model`, stand."""

    place: slice
    before: "_Inferred"
    model: "_Inferred"
    layers: list[Layer]


def _lineage(region: Region | None) -> Iterator[Region]:
    while region is not None:
        yield region
        region = region.parent


class _Inferred:
    """One layer's steps. `stand_in` is the layer whose carried values they were given."""

    def __init__(
        self, layer: Layer, steps: list[Step], sources: dict[Value, Source], stand_in: Layer
    ) -> None:
        self.layer, self.steps, self.sources = layer, steps, sources
        self.places: dict[Part, int] = {stand_in.parts[at]: at for at in layer.carried}
        self.places.update(zip(layer.parts, range(len(layer.parts)), strict=True))
        self.stored = [at for at in layer.own if layer.parts[at] in sources]
        self.made = [local for step in steps for local in step.makes]
        own = [*self.made, *(source.local for source in self._sources_of(layer))]
        self.numbers = dict(zip(own, range(len(own)), strict=True))
        self.carried: dict[ShardedValue, None] = {}
        self.shared: dict[ShardedValue, None] = {}

    def _sources_of(self, layer: Layer) -> list[Source]:
        parts: tuple[Any, ...] = layer.parts
        return [self.sources[parts[at]] for at in self.stored]

    def follows_itself(self, before: "_Inferred") -> bool:
        if not all(map(_can_be_copied, self.steps + before.steps)):
            return False
        return self._outcome() == before._outcome() and self.carried.keys() <= set(before.made)

    def _outcome(self) -> list[Any]:
        """All that was decided, with places and numbers for what is the layer's own."""
        places = self.places
        outcome: list[Any] = [self._held(local) for local in self.numbers]
        for step in self.steps:
            outcome += type(step), places[step.region]
            if type(step) is Compute:
                outcome += places[step.call], step.why, step.split, step.passed, step.stage
                outcome += map(self._read, step.operands)
            elif type(step) is Reshard:
                cause = step.cause
                outcome += self._read(step.source), step.forward, step.backward, step.regather
                outcome += cause.text, cause.remedy, cause.pin
                outcome += [part and places[part] for part in (cause.call, cause.subject)]
            elif type(step) is Enter or type(step) is Leave:
                outcome.append(step.layouts)
        return outcome

    def _held(self, local: ShardedValue) -> tuple[Any, ...]:
        return self.places[local.value], local.layout, local.grad, local.stage

    def _read(self, local: ShardedValue) -> Any:
        if local in self.numbers:
            return self.numbers[local]
        if self.places[local.value] in self.layer.carried:
            self.carried[local] = None
            return self._held(local)
        self.shared[local] = None
        return local

    def copies(self, before: "_Inferred", layers: list[Layer]) -> list[Step]:
        """Steps for `layers`, of which this one is the last.

        A column has one thing's counterpart in each layer, so that `map` makes a step for all.
        """
        parts: list[Column] = list(zip(*[layer.parts for layer in layers], strict=True))
        locals_: dict[ShardedValue, Column] = {
            local: [local] * len(layers) for local in self.shared
        }
        for local in self.made:
            values, same = parts[self.places[local.value]], (local.layout, local.stage, local.grad)
            local.value = values[-1]  # Later steps already read this one.
            locals_[local] = [*map(ShardedValue, values[:-1], *map(repeat, same)), local]
        for local in self.carried:
            number = before.numbers[local]
            locals_[local] = [before.made[number], *locals_[self.made[number]][:-1]]
        for place in self.stored:
            *others, model = sources = list(map(self.sources.__getitem__, parts[place]))
            locals_[model.local] = [source.local for source in sources]
            for source in others:
                _treat_like(source, model)

        def column(part: Part | None) -> Iterable[Any]:
            return repeat(None) if part is None else parts[self.places[part]]

        columns = [_copies(step, column, locals_) for step in self.steps]
        return list(chain.from_iterable(zip(*columns, strict=True)))


def _can_be_copied(step: Step) -> bool:
    """An expansion's calls and values are not the program's, so they have no counterparts."""
    return step.part_of is None if type(step) is Compute else type(step) in (Reshard, Enter, Leave)


def _treat_like(source: Source, model: Source) -> None:
    source.local.grad, source.stages, source.grad = model.local.grad, model.stages, model.grad
    source.reduction, source.optimizer = model.reduction, model.optimizer
    source.to_optimizer, source.cut, source.uncut = model.to_optimizer, model.cut, model.uncut


def _copies(
    step: Step, column: Callable[[Part | None], Iterable[Any]], locals_: dict[ShardedValue, Column]
) -> Iterator[Step]:
    def rows(each: Sequence[ShardedValue]) -> Iterable[Any]:
        return zip(*[locals_[local] for local in each], strict=True) if each else repeat(())

    regions = column(step.region)
    if type(step) is Compute:
        own = column(step.call), repeat(step.local), rows(step.operands), rows(step.results)
        same = step.reason, step.split, step.passed, step.idle, step.has_rule, None, step.stage
        return map(Compute, *own, regions, *map(repeat, same))
    if type(step) is Reshard:
        *said, culprit, subject = step.cause
        causes = map(Cause, *map(repeat, said), column(culprit), column(subject))
        ends, back = (locals_[step.source], locals_[step.target]), (step.backward, step.regather)
        rest = map(repeat, (*back, step.stage))
        return map(Reshard, *ends, repeat(step.forward), regions, causes, *rest)
    assert type(step) is Enter or type(step) is Leave
    return map(type(step), regions, repeat(step.layouts))
