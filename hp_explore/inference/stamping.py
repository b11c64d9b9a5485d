"""Copies of one layer's finished steps, for the layers of a stretch that were passed over.

The last layer of a stretch is inferred straight after the first. If the two come out the same,
gradients included, that layer can follow itself, and so can any number of copies of it.
"""

import operator
from collections.abc import Callable
from typing import Any

from hp_explore.graph.program import Value
from hp_explore.inference.layers import Layer, Part
from hp_explore.inference.steps import (
    Cause,
    Compute,
    Enter,
    Leave,
    Local,
    Move,
    Source,
    Step,
    makes,
)
from hp_explore.inference.stretches import Stretch

Locals = tuple[Local, ...]
Copier = Callable[[tuple[Any, ...], Locals], Step]


def stamp(
    steps: list[Step], sources: dict[Value, Source], stretches: list[Stretch]
) -> list[Step] | None:
    """`steps` with every layer in them; None if a stretch's ends have not come out the same."""
    ends = {step.region: index + 1 for index, step in enumerate(steps) if type(step) is Leave}
    whole: list[Step] = []
    done = 0
    for first, second, *rest in sorted(stretches, key=lambda each: ends[each[0].region]):
        last = rest[-1]
        start, middle, end = ends[first.before], ends[first.region], ends[last.region]
        before = _Inferred(first, steps[start:middle], sources, first)
        model = _Inferred(last, steps[middle:end], sources, second)
        if not model.follows_itself(before):
            return None
        whole += steps[done:middle] + model.copies(before, [second, *rest])
        done = end
    return whole + steps[done:]


class _Inferred:
    """One layer's steps. `stand_in` is the layer whose carried values they were given."""

    def __init__(
        self, layer: Layer, steps: list[Step], sources: dict[Value, Source], stand_in: Layer
    ) -> None:
        self.layer, self.steps, self.sources = layer, steps, sources
        self.places: dict[Part, int] = {stand_in.parts[at]: at for at in layer.carried}
        self.places.update(zip(layer.parts, range(len(layer.parts)), strict=True))
        self.stored = [at for at in layer.own if layer.parts[at] in sources]
        self.made = [local for step in steps for local in makes(step)]
        own = [*self.made, *(source.local for source in self._sources_of(layer))]
        self.numbers = dict(zip(own, range(len(own)), strict=True))
        self.carried: dict[Local, None] = {}
        self.shared: dict[Local, None] = {}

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
            elif type(step) is Move:
                cause = step.cause
                outcome += self._read(step.source), step.forward, step.backward, step.regather
                outcome += cause.text, cause.remedy, cause.pin
                outcome += [part and places[part] for part in (cause.call, cause.subject)]
            elif type(step) is Enter or type(step) is Leave:
                outcome.append(step.layouts)
        return outcome

    def _held(self, local: Local) -> tuple[Any, ...]:
        return self.places[local.value], local.layout, local.grad, local.stage

    def _read(self, local: Local) -> Any:
        if local in self.numbers:
            return self.numbers[local]
        if self.places[local.value] in self.layer.carried:
            self.carried[local] = None
            return self._held(local)
        self.shared[local] = None
        return local

    def copies(self, before: "_Inferred", layers: list[Layer]) -> list[Step]:
        """Steps for `layers`, of which this one is the last."""
        table = [*self.numbers, *self.carried, *self.shared]
        numbers = dict(zip(table, range(len(table)), strict=True))
        copiers = [_copier(step, self.places, numbers) for step in self.steps]
        held = list(map(self._held, self.made))
        carried = [before.numbers[local] for local in self.carried]
        models, made = self._sources_of(self.layer), before.made
        steps: list[Step] = []
        for layer in layers:
            parts: tuple[Any, ...] = layer.parts
            taken, sources = [made[number] for number in carried], self._sources_of(layer)
            if layer is self.layer:  # Later steps already read these.
                made = self.made
                for local, (at, *_) in zip(made, held, strict=True):
                    local.value = parts[at]
            else:
                made = [Local(parts[at], layout, stage, grad) for at, layout, grad, stage in held]
                for source, model in zip(sources, models, strict=True):
                    _treat_like(source, model)
            locals_ = (*made, *[source.local for source in sources], *taken, *self.shared)
            steps += [copy(parts, locals_) for copy in copiers]
        return steps


def _can_be_copied(step: Step) -> bool:
    """An expansion's calls and values are not the program's, so they have no counterparts."""
    return step.part_of is None if type(step) is Compute else type(step) in (Move, Enter, Leave)


def _treat_like(source: Source, model: Source) -> None:
    source.local.grad, source.stages, source.grad = model.local.grad, model.stages, model.grad
    source.reduction, source.optimizer = model.reduction, model.optimizer
    source.update = model.update


def _copier(step: Step, places: dict[Part, int], numbers: dict[Local, int]) -> Copier:
    region = places[step.region]
    if type(step) is Compute:
        call, local = places[step.call], step.local
        operands, results = _picker(step.operands, numbers), _picker(step.results, numbers)
        why, split, passed, idle = step.why, step.split, step.passed, step.idle
        has_rule, stage = step.has_rule, step.stage
        return lambda parts, locals_: Compute(
            parts[call],
            local,
            operands(locals_),
            results(locals_),
            parts[region],
            why,
            split,
            passed,
            idle,
            has_rule,
            None,
            stage,
        )
    if type(step) is Move:
        source, target, cause = numbers[step.source], numbers[step.target], step.cause
        culprit, subject = (
            None if at is None else places[at] for at in (cause.call, cause.subject)
        )
        return lambda parts, locals_: Move(
            locals_[source],
            locals_[target],
            step.forward,
            parts[region],
            Cause(
                cause.text,
                cause.remedy,
                cause.pin,
                None if culprit is None else parts[culprit],
                None if subject is None else parts[subject],
            ),
            step.backward,
            step.regather,
            step.stage,
        )
    assert type(step) is Enter or type(step) is Leave
    marker, layouts = type(step), step.layouts
    return lambda parts, locals_: marker(parts[region], layouts)


def _picker(wanted: Locals, numbers: dict[Local, int]) -> Callable[[Locals], Locals]:
    found = [numbers[local] for local in wanted]
    if len(found) > 1:
        return operator.itemgetter(*found)
    return operator.itemgetter(slice(found[0], found[0] + 1) if found else slice(0))
