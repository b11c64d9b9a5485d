"""Tasks for collectives: their bytes for one microbatch, their buckets, and their time."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from hp_explore.cost.network import collective_seconds
from hp_explore.cost.step_costs import StepCosts, gradient_itemsize
from hp_explore.cost.tasks import ACTIVATIONS, PIPELINE, Message, Task
from hp_explore.inference.collectives import sent_itemsize
from hp_explore.inference.steps import Collective, Send, Source, Step
from hp_explore.layout import Axis
from hp_explore.layout.split import ways, without


class Messages:
    def __init__(self, costs: StepCosts) -> None:
        self.costs, self.trainer = costs, costs.settings.trainer
        self._by_step: dict[tuple[object, str], list[Collective]] = defaultdict(list)
        for each in costs.collectives:
            self._by_step[each.step, each.phase].append(each)
        self._seconds = functools.cache(self._time)

    def of(self, step: Step | Source, phase: str) -> list[Message]:
        return [self._message(each) for each in self._by_step.get((step, phase), ())]

    def tasks(self, messages: Iterable[Message], stream: str, **options: Any) -> Iterator[Task]:
        """Yield one task for the messages of each kind over the same axes: they share a buffer."""
        buckets: dict[object, list[Message]] = defaultdict(list)
        for message in messages:
            buckets[message.kind, message.collective.axes].append(message)
        for bucket in buckets.values():
            first, kind, _ = bucket[0]
            seconds = self._seconds(kind, self._axes(first), sum(each.bytes for each in bucket))
            if stream == PIPELINE:
                seconds += sum(map(self._gather_after, bucket))
            name = f"{kind} over {', '.join(first.axes)}"
            step = None if isinstance(first.step, Source) else first.step
            host = self.trainer.collective_seconds
            yield Task(name, seconds, host, first.module, step, stream, tuple(bucket), **options)

    def blocking(self, messages: Iterable[Message]) -> list[Task]:
        return [task for message in messages for task in self.tasks([message], ACTIVATIONS)]

    def _axes(self, collective: Collective) -> tuple[Axis, ...]:
        if collective.hop:
            return collective.hop.axes
        assert self.costs.ranks.pipeline is not None
        return (self.costs.ranks.pipeline,)

    def _time(self, kind: str, axes: tuple[Axis, ...], sent: float) -> float:
        return collective_seconds(
            kind, axes, self.costs.ranks.mesh, self.costs.settings.hardware, sent
        )

    def _message(self, collective: Collective) -> Message:
        step, costs, sent = collective.step, self.costs, float(collective.bytes)
        assert step is not None
        value = (step.local if isinstance(step, Source) else step.source).value
        if value not in costs.unbatched:
            sent /= costs.schedule.microbatches
        elif collective.of_gradient and value.kind == "param":
            listed = sent_itemsize(costs.ranks.plan, value, of_gradient=True)
            sent *= gradient_itemsize(costs.settings, value.type.dtype) / listed
        return Message(collective, collective.kind, sent / ways(self._scattered_over(collective)))

    def _scattered_over(self, collective: Collective) -> tuple[Axis, ...]:
        """Give the axes whose ranks would all send the same tensor, and each send a part of it."""
        if not (self.trainer.scatters_sends and isinstance(step := collective.step, Send)):
            return ()
        mesh = self.costs.ranks.mesh
        axes = [mesh.axis(name) for name, size in mesh.shape.items() if size > 1]
        return without(axes, (*step.source.layout.axes, *self._axes(collective)))

    def _gather_after(self, message: Message) -> float:
        axes = self._scattered_over(message.collective)
        return self._seconds("all_gather", axes, message.bytes * (ways(axes) - 1)) if axes else 0
