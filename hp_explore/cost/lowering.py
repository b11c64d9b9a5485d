"""Lowering turns the per-rank program into the task graph of one training step."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from hp_explore.cost.activations import Activations
from hp_explore.cost.loss import implied_loss_costs
from hp_explore.cost.messages import Messages
from hp_explore.cost.step_costs import StepCosts
from hp_explore.cost.tasks import PIPELINE, Message, Task, TrainingStep
from hp_explore.cost.weight_tasks import WeightTasks, is_of_weight
from hp_explore.inference.steps import Compute, Exchange, Reshard, Send, ShardedValue, Step
from hp_explore.schedule.orders import BACKWARD, FORWARD, WEIGHT_GRADIENT

Work = Compute | Reshard


def lower(costs: StepCosts, activations: Activations, messages: Messages) -> TrainingStep:
    schedule, trainer = costs.schedule, costs.settings.trainer
    by_stage: list[list[Work]] = [[] for _ in range(schedule.stages)]
    sends: dict[tuple[str, int], list[Message]] = defaultdict(list)
    for step in costs.steps:
        if isinstance(step, Send):
            if not trainer.makes_masks or step.target.grad or _is_data(step.source, costs):
                sends[FORWARD, step.source.stage or 0] += messages.of(step, "forward")
                sends[BACKWARD, step.target.stage or 0] += messages.of(step, "backward")
        elif isinstance(step, Reshard) or (step in costs.calls and isinstance(step, Compute)):
            by_stage[step.stage or 0].append(step)
    weights = WeightTasks(costs, messages)
    lowered = TrainingStep(schedule)
    for stage, steps in enumerate(by_stage):
        passes = _Stage(costs, activations, messages, weights, stage, steps).passes()
        for kind, tasks in passes.items():
            tasks += messages.tasks(sends[kind, stage], PIPELINE, blocks=not trainer.overlaps_sends)
            lowered.passes[kind, stage] = tasks
    for value in costs.ranks.program.inputs.values() if schedule.training else ():
        source = costs.ranks.sources[value]
        reducing = messages.blocking(messages.of(source, "backward"))
        lowered.passes[BACKWARD, min(source.stages, default=0)] += reducing
    lowered.reductions, lowered.updates = weights.reductions, weights.updates()
    return lowered


def _is_data(local: ShardedValue, costs: StepCosts) -> bool:
    return local.value in costs.facts.from_inputs


class _Stage:
    """The passes of one stage, for one microbatch."""

    def __init__(
        self,
        costs: StepCosts,
        activations: Activations,
        messages: Messages,
        weights: WeightTasks,
        stage: int,
        steps: list[Work],
    ) -> None:
        self.costs, self.activations, self.messages = costs, activations, messages
        self.weights, self.stage, self.steps = weights, stage, steps
        self.trainer = costs.settings.trainer
        self.loss = implied_loss_costs(costs) if stage == costs.schedule.stages - 1 else None
        self.forwards = {step: self._forward_of(step) for step in steps}

    def passes(self) -> dict[str, list[Task]]:
        gathers = self.weights.gathers(self.steps, "forward")
        forward = [t for step in self.steps for t in (*gathers.get(step, ()), *self.forwards[step])]
        if self.loss and self.loss.forward:
            forward.append(Task("loss", self.loss.forward, self.trainer.call_seconds))
        if not self.costs.settings.training:
            return {FORWARD: forward}
        backward, weight_gradients = self._backward()
        if not self.costs.schedule.splits_backward:
            return {FORWARD: forward, BACKWARD: backward}
        return {FORWARD: forward, BACKWARD: backward, WEIGHT_GRADIENT: weight_gradients}

    def _kernel(self, step: Compute, seconds: float, note: str = "") -> list[Task]:
        if not seconds:
            return []
        host = self.trainer.call_seconds * self.costs.calls[step].launches
        return [Task(step.call.op.name + note, seconds, host, step.region.name, step)]

    def _forward_of(self, step: Work) -> list[Task]:
        if isinstance(step, Reshard):
            sent = () if is_of_weight(step) else self.messages.of(step, "forward")
            return self.messages.blocking(sent)
        call = step.recorded_call
        is_mask = not (
            call.results[0].type.requires_grad or call.results[0] in self.costs.facts.from_inputs
        )
        if is_mask and self.trainer.makes_masks:
            return []
        return self._with_shifts(step, self.costs.calls[step].forward, "forward")

    def _with_shifts(self, step: Compute, seconds: float, phase: str) -> list[Task]:
        """A call's kernel, and what it sends to its neighbours before or beside that."""
        if not isinstance(step, Exchange):
            return self._kernel(step, seconds)
        sent = self.messages.blocking(self.messages.of(step, phase))
        if not step.communication.overlaps:
            kernel = self._kernel(step, seconds)
            return sent + kernel if phase == "forward" else kernel + sent
        # A block's operands go out before its kernel, and their gradients after it.
        early = [task for task in sent if not task.messages[0].collective.of_gradient]
        late = [task for task in sent if task not in early]
        tasks, blocks = [], len(early) + 1
        for block in range(blocks):
            (part,) = self._kernel(step, seconds / blocks)
            part.waits_for = early[block - 1] if block else None
            tasks += [*early[block : block + 1], part, *late[block : block + 1]]
        for task in sent:
            task.blocks = task is tasks[-1]
        return tasks

    def _backward(self) -> tuple[list[Task], list[Task]]:
        """Give the backward pass, and the weight gradients if the schedule runs those apart."""
        costs, tasks = self.costs, list[Task]()
        apart = [] if costs.schedule.splits_backward else tasks
        if self.loss and self.loss.backward:
            tasks.append(Task("loss", self.loss.backward, self.trainer.call_seconds))
        again = self._recomputed()
        gathers = self.weights.gathers(self.steps[::-1], "backward", self._checkpoint)
        reductions = self.weights.reductions_in(self.steps, self.stage)
        reduced_inputs = self._reduced_inputs()
        postponed: dict[Reshard, list[Task]] = defaultdict(list)
        regathers: dict[Reshard, Task] = {}
        for step in reversed(self.steps):
            tasks += gathers.get(step, ())
            if again:
                tasks += again.pop(self._checkpoint(step), ())
            if isinstance(step, Reshard) and not is_of_weight(step):
                tasks += self._reduce_input(step, postponed.pop(step, []), regathers.get(step))
            elif isinstance(step, Compute) and (work := costs.differentiated.get(step)):
                weight_gradient, reshard = [], None
                if work.weight_gradient:
                    weight_gradient = self._kernel(step, work.weight_gradient, ", weight gradient")
                    reshard = next(filter(None, map(reduced_inputs.get, step.operands)), None)
                if reshard in self.activations.regathered and reshard and reshard not in regathers:
                    tasks += _again(self.forwards[reshard], blocks=False)
                    regathers[reshard] = tasks[-1]
                tasks += self._with_shifts(step, work.input_gradient, "backward")
                (postponed[reshard] if reshard and apart is tasks else apart).extend(
                    weight_gradient
                )
            apart += reductions.get(step, ())
        apart += self.weights.accumulation(self.stage)
        return tasks, apart

    def _reduced_inputs(self) -> dict[ShardedValue, Reshard]:
        """Map the inputs of column-parallel products to the reshard that reduces their gradient."""
        found: dict[ShardedValue, Reshard] = {}
        for step in self.steps if self.trainer.overlaps_input_gradients else ():
            if isinstance(step, Reshard):
                if not is_of_weight(step) and any(hop.communicates for hop in step.backward):
                    found[step.target] = step
            elif step.results[0] in self.activations.bases and step.operands[0] in found:
                found[step.results[0]] = found[step.operands[0]]
        return found

    def _reduce_input(
        self, step: Reshard, weight_gradients: list[Task], regather: Task | None
    ) -> list[Task]:
        """Send an activation's gradient, beside the weight gradients that waited for this."""
        sent = self.messages.blocking(self.messages.of(step, "backward"))
        if not weight_gradients:
            return sent
        weight_gradients[0].waits_for = regather
        for task in sent:
            task.blocks = False
        return [*sent, *weight_gradients, Task("wait", 0, waits_for=sent[-1])]

    def _checkpoint(self, step: Step) -> object:
        kernel = self.activations.kernel_of(step) if self.activations.recomputed_kernels else None
        return self.costs.settings.recomputation.checkpoint_of(step) or kernel

    def _recomputed(self) -> dict[object, list[Task]]:
        inside: dict[object, list[Work]] = defaultdict(list)
        for step in self.steps if self.costs.settings.recomputation else ():
            if checkpoint := self._checkpoint(step):
                inside[checkpoint].append(step)
        return {
            checkpoint: [
                task for step in self._needed(steps) for task in _again(self.forwards[step])
            ]
            for checkpoint, steps in inside.items()
        }

    def _needed(self, steps: list[Work]) -> list[Work]:
        """Drop the steps after the last that makes a saved tensor, as torch's checkpoint does."""
        if not self.trainer.stops_recomputing_early or self.activations.recomputed_kernels:
            return steps
        for index in reversed(range(len(steps))):
            work = isinstance(step := steps[index], Compute) and self.costs.differentiated.get(step)
            if work and (work.kept or work.internal):
                saves_own = work.internal or max(work.kept) >= len(step.reads)
                return steps[: index + bool(saves_own)]
        return []


def _again(tasks: Iterable[Task], blocks: bool = True) -> list[Task]:
    copies: dict[Task | None, Task] = {}
    for task in tasks:
        name, waits_for = f"{task.name}, again", copies.get(task.waits_for)
        changes: dict[str, Any] = {"blocks": blocks and task.blocks, "waits_for": waits_for}
        copies[task] = dataclasses.replace(task, name=name, **changes)
    return list(copies.values())
