"""Bytes on a device of each pipeline stage, by kind and by module."""

from collections.abc import Iterator

from hp_explore.cost.activations import Allocations, SharedMemory, activations_by_stage
from hp_explore.cost.step_costs import StepCosts

KINDS = ("params", "grads", "optimizer", "activations", "temporary")

MemoryUse = tuple[float, str, str]  # Bytes, their kind, and their module.
_NOTHING: MemoryUse = (0, "temporary", "")


def memory_by_stage(costs: StepCosts) -> list[list[MemoryUse]]:
    storage = SharedMemory(costs)
    return [
        [
            *_weights(costs, stage),
            *_activations(costs, stage, allocations),
            max(_gradients(costs, stage), default=_NOTHING),
            max(_gathered_weights(costs, stage, storage, allocations), default=_NOTHING),
        ]
        for stage, allocations in enumerate(activations_by_stage(costs, storage))
    ]


def in_flight(stages_left: int, microbatches: int) -> float:
    """The share of the batch that a stage holds: under 1F1B, a microbatch for each stage left."""
    return min(stages_left, microbatches) / microbatches


def _weights(costs: StepCosts, stage: int) -> Iterator[MemoryUse]:
    for weight in costs.weights:
        if stage in weight.stages:
            yield weight.params, "params", weight.module
            yield weight.grads, "grads", weight.module
            yield weight.optimizer, "optimizer", weight.module


def _activations(costs: StepCosts, stage: int, allocations: Allocations) -> Iterator[MemoryUse]:
    left = len(costs.stages) - stage if costs.settings.training else 1
    share, one = in_flight(left, costs.microbatches), 1 / costs.microbatches
    for size, step, _, recomputed in allocations.values():
        yield size * (one if recomputed else share), "activations", step.region.name if step else ""


def _gradients(costs: StepCosts, stage: int) -> Iterator[MemoryUse]:
    """Yield the bytes of each call's operand and result gradients, held while backward runs it."""
    sizes = {
        work.gradients: step
        for step, work in costs.differentiated.items()
        if (step.stage or 0) == stage
    }
    for size, step in sizes.items():
        yield size / costs.microbatches, "temporary", step.region.name


def _gathered_weights(
    costs: StepCosts, stage: int, storage: SharedMemory, saved: Allocations
) -> Iterator[MemoryUse]:
    """Yield the bytes of each gathered weight, and of each gradient before its reduce-scatter."""
    for weight in costs.weights:
        if 0 < weight.grads < weight.params and stage in weight.stages:
            yield weight.params, "temporary", weight.module
    for local, reshard in storage.gathered.items():
        if (reshard.stage or 0) == stage:
            copies = (local not in saved) + (costs.settings.training and local.grad is not None)
            yield copies * storage.size(local), "temporary", reshard.region.name
