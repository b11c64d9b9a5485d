"""The tasks on weights: FSDP's gathers, the reduction of gradients in buckets, and the update."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence

from hp_explore.cost.messages import Messages
from hp_explore.cost.step_costs import StepCosts
from hp_explore.cost.tasks import WEIGHTS, Message, Task, When
from hp_explore.graph.program import Value
from hp_explore.inference.steps import Compute, Reshard, Step
from hp_explore.plan.layer_numbers import around_layer

ACCUMULATION = "add to the gradients"


def is_of_weight(step: Reshard) -> bool:
    return step.source.value.kind == "param"


def unit_of(weight: Value) -> object:
    """Identify the weights that FSDP gathers together: those of a layer, or else of a module."""
    found = around_layer(weight.name)
    return found[:2] if found else weight.name.rpartition(".")[0]


class WeightTasks:
    def __init__(self, costs: StepCosts, messages: Messages) -> None:
        self.costs, self.messages, self.trainer = costs, messages, costs.settings.trainer
        self.weights = {weight.source.local.value: weight for weight in costs.weights}
        self.reductions: list[list[Task]] = [[] for _ in range(costs.schedule.ranks)]
        self.gathers_once = self.trainer.keeps_gathered_weights and costs.schedule.ranks > 1
        self._accumulation: dict[int, float] = defaultdict(float)
        for weight in costs.weights:
            for stage in weight.stages:
                self._accumulation[stage] += weight.costs.accumulation

    def gathers(
        self,
        steps: Sequence[Compute | Reshard],
        phase: str,
        checkpoint_of: Callable[[Step], object] = lambda step: None,
    ) -> dict[Step, list[Task]]:
        """Give the tasks to run before each step: wait for its unit, and prefetch the next."""
        units: dict[object, list[Message]] = defaultdict(list)
        unit_by_weight = {}
        for step in steps if phase == "forward" or not self.gathers_once else ():
            if isinstance(step, Reshard) and is_of_weight(step):
                sent = [m for m in self.messages.of(step, phase) if not m.collective.of_gradient]
                if phase == "backward" and not sent and checkpoint_of(step):
                    sent = self.messages.of(step, "forward")
                if sent:
                    unit = unit_by_weight[step.source.value] = unit_of(step.source.value)
                    units[unit] += sent
        first_steps: dict[object, Step] = {}
        checkpoints: dict[object, Step] = {}
        for step in steps if units else ():
            # A recomputed module needs its weights from the start of its backward pass.
            start = checkpoints.setdefault(checkpoint_of(step) or step, step)
            for local in step.reads:
                if local.value in unit_by_weight:
                    first_steps.setdefault(unit_by_weight[local.value], start)
        when = When.FIRST if self.gathers_once else When.EVERY
        issues = [
            list(self.messages.tasks(units[unit], WEIGHTS, blocks=False, when=when))
            for unit in first_steps
        ]
        found: dict[Step, list[Task]] = defaultdict(list)
        ahead = int(self.trainer.prefetches_weights)
        for index, start in enumerate(first_steps.values()):
            found[start] += issues[index] if not (index and ahead) else []
            found[start].append(Task("wait", 0, waits_for=issues[index][-1], when=when))
            found[start] += issues[index + 1] if ahead and index + 1 < len(issues) else []
        return found

    def reductions_in(
        self, steps: Sequence[Compute | Reshard], stage: int
    ) -> dict[Step, list[Task]]:
        """Give the buckets that are full after each step's backward. The rest wait for the end."""
        ready: dict[Step, list[Value]] = defaultdict(list)
        sent: dict[Value, list[Message]] = {}
        for step in steps:
            for local in step.reads:
                if (value := local.value) in self.weights and value not in sent:
                    sent[value] = []
                    ready[step].append(value)
            if isinstance(step, Reshard) and is_of_weight(step):
                backward = self.messages.of(step, "backward")
                sent[step.source.value] += [m for m in backward if m.collective.of_gradient]
        order = [(step, value) for step in reversed(ready) for value in ready[step]]
        found: dict[Step, list[Task]] = defaultdict(list)
        buckets: dict[When, list[Message]] = defaultdict(list)
        for index, (first_use, value) in enumerate(order):
            for when, message in self._reductions_of(value, sent[value], stage):
                buckets[when].append(message)
            is_last = index + 1 == len(order)
            if not buckets or (not is_last and unit_of(order[index + 1][1]) == unit_of(value)):
                continue
            size = sum(message.bytes for bucket in buckets.values() for message in bucket)
            if is_last or size >= self.trainer.bucket_bytes:
                for when in sorted(buckets, key=lambda each: each.value):
                    found[first_use] += self._bucket(buckets.pop(when), when, stage)
        return found

    def _reductions_of(
        self, value: Value, at_uses: list[Message], stage: int
    ) -> list[tuple[When, Message]]:
        weight, ranks = self.weights[value], self.costs.schedule.ranks
        # Of a rank's stages that share a weight, the earliest is the last to add to its gradient.
        is_last_use = not any(s < stage and s % ranks == stage % ranks for s in weight.stages)
        stored = self.messages.of(weight.source, "backward") if is_last_use else []
        found = []
        for message in at_uses + [
            m for m in stored if m.collective.of_gradient and m.collective.hop
        ]:
            scatters = message.kind == "reduce_scatter"
            is_zero_1 = not (weight.costs.gathered or value in self.costs.pinned_gradients)
            if scatters and is_zero_1 and self.trainer.all_reduces_under_zero_1:
                message = Message(message.collective, "all_reduce", 2 * message.bytes)
            # A gradient that is kept sharded must be scattered after each microbatch.
            found.append(
                (When.EVERY if scatters and weight.costs.unreduced else When.LAST, message)
            )
        return found

    def _bucket(self, messages: list[Message], when: When, stage: int) -> list[Task]:
        overlaps = self.trainer.overlaps_gradients
        tasks = list(self.messages.tasks(messages, WEIGHTS, blocks=not overlaps, when=when))
        if overlaps or when is When.EVERY:
            return tasks
        rank = stage % self.costs.schedule.ranks
        self.reductions[rank] += [dataclasses.replace(task, when=When.EVERY) for task in tasks]
        return []

    def accumulation(self, stage: int) -> list[Task]:
        seconds = self._accumulation[stage]
        return [Task(ACCUMULATION, seconds)] if seconds else []

    def updates(self) -> list[list[Task]]:
        """Give each rank's tasks once all have their gradients, which clipping has to wait for."""
        count = self.costs.schedule.ranks
        shared: list[list[Task]] = [[] for _ in range(count)]
        gathers: list[list[Message]] = [[] for _ in range(count)]
        seconds = [0.0] * count
        for weight in self.costs.weights if self.costs.settings.training else ():
            sent = self.messages.of(weight.source, "backward")
            across_stages = list(
                self.messages.tasks((m for m in sent if not m.collective.hop), WEIGHTS)
            )
            for rank in {stage % count for stage in weight.stages}:
                shared[rank] += across_stages
                gathers[rank] += [m for m in sent if not m.collective.of_gradient]
                seconds[rank] += weight.costs.update
        return [
            [
                *shared[rank],
                *([Task("update", seconds[rank])] if seconds[rank] else []),
                *self.messages.tasks(gathers[rank], WEIGHTS),
            ]
            for rank in range(count)
        ]
