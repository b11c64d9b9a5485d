"""Bytes on a device of each pipeline stage, by kind and by module."""

from collections.abc import Iterator

from hp_explore.cost.activations import Blocks, SharedMemory, activations_by_stage
from hp_explore.cost.step_costs import StepCosts

KINDS = ("params", "grads", "optimizer", "activations", "temporary")

Holding = tuple[float, str, str]  # Bytes, their kind, and their module.


def memory_by_stage(ledger: StepCosts) -> list[list[Holding]]:
    storage = SharedMemory(ledger)
    return [
        [
            *_weights(ledger, stage),
            *_activations(ledger, stage, blocks),
            max(_gradients(ledger, stage), default=(0, "temporary", "")),
            max(_whole_weights(ledger, stage, storage, blocks), default=(0, "temporary", "")),
        ]
        for stage, blocks in enumerate(activations_by_stage(ledger, storage))
    ]


def in_flight(stages_left: int, microbatches: int) -> float:
    """The share of the batch that a stage holds: under 1F1B, a microbatch for each stage left."""
    return min(stages_left, microbatches) / microbatches


def _weights(ledger: StepCosts, stage: int) -> Iterator[Holding]:
    for weight in ledger.weights:
        if stage in weight.stages:
            yield weight.params, "params", weight.module
            yield weight.grads, "grads", weight.module
            yield weight.optimizer, "optimizer", weight.module


def _activations(ledger: StepCosts, stage: int, blocks: Blocks) -> Iterator[Holding]:
    left = len(ledger.stages) - stage if ledger.settings.training else 1
    share, one = in_flight(left, ledger.microbatches), 1 / ledger.microbatches
    for size, step, _, recomputed in blocks.values():
        yield size * (one if recomputed else share), "activations", step.region.name if step else ""


def _gradients(ledger: StepCosts, stage: int) -> Iterator[Holding]:
    """Those of one call's operands and results, while backward is at that call."""
    sizes = {
        work.gradients: step
        for step, work in ledger.differentiated.items()
        if (step.stage or 0) == stage
    }
    for size, step in sizes.items():
        yield size / ledger.microbatches, "temporary", step.region.name


def _whole_weights(
    ledger: StepCosts, stage: int, storage: SharedMemory, kept: Blocks
) -> Iterator[Holding]:
    """A weight while it is gathered, and a weight's gradient before it is scattered."""
    for weight in ledger.weights:
        if 0 < weight.grads < weight.params and stage in weight.stages:
            yield weight.params, "temporary", weight.module
    for local, move in storage.gathered.items():
        if (move.stage or 0) == stage:
            copies = (local not in kept) + (ledger.settings.training and local.grad is not None)
            yield copies * storage.size(local), "temporary", move.region.name
