"""The cost of each call and each weight, from which the tasks and the memory are built."""

import functools
from typing import NamedTuple

import torch

from hp_explore.cost.attended import SDPA, attended_shares
from hp_explore.cost.fusion import FusedKernel, fused_kernels, loss_calls
from hp_explore.cost.roofline import Fused, Work, shard_elements, work_of
from hp_explore.cost.saved_tensors import saved_by_call
from hp_explore.cost.settings import Settings
from hp_explore.graph.analysis_cache import cached_analysis
from hp_explore.graph.program import Call, Program, TensorType, Value
from hp_explore.inference.analysis.dimension_names import dimension_names
from hp_explore.inference.analysis.input_dims import input_sizes
from hp_explore.inference.analysis.pins import resolve_pins
from hp_explore.inference.analysis.program_facts import ProgramFacts, facts_of
from hp_explore.inference.collectives import list_collectives
from hp_explore.inference.steps import (
    Compute,
    RankProgram,
    Reshard,
    ShardedValue,
    Source,
    all_steps,
)
from hp_explore.layout import Layout
from hp_explore.layout.split import ways
from hp_explore.plan.precision import ITEMSIZES
from hp_explore.rules import rule_for
from hp_explore.schedule.orders import schedule_of


class WeightLayouts(NamedTuple):
    stored: Layout
    used: Layout  # Larger than `stored` under FSDP.
    accumulated: Layout | None  # Of its gradient, between microbatches.
    state: Layout | None  # Of the optimizer's.


class WeightCosts(NamedTuple):
    """The bytes that a parameter or buffer takes on a device, and the seconds spent on it."""

    params: int
    grads: int = 0
    optimizer: int = 0
    gathered: int = 0  # While FSDP has it unsharded,
    unreduced: int = 0  # and its gradient before the reduce-scatter.
    accumulation: float = 0  # For each microbatch.
    update: float = 0


class Weight(NamedTuple):
    source: Source
    stages: tuple[int, ...]
    costs: WeightCosts

    @property
    def module(self) -> str:
        return self.source.local.value.name.rpartition(".")[0]


class StepCosts:
    def __init__(self, ranks: RankProgram, settings: Settings) -> None:
        self.ranks, self.facts = ranks, facts_of(ranks.program)
        self.settings = settings = settings.under(ranks.program, ranks.plan)
        self.collectives = list_collectives(ranks)
        self.pinned_gradients = resolve_pins(self.facts, ranks.plan).grads
        self.schedule = schedule_of(ranks.plan, settings.training)
        self.steps = list(all_steps(ranks.steps))
        self.unbatched = unbatched_values(self.facts)
        self.loss_calls = loss_calls(self.facts)
        self.attended = attended_shares(self.facts)
        self.calls = self._calls()
        self.differentiated = {
            step: work
            for step, work in (self.calls.items() if settings.training else ())
            if any(result.grad for result in step.results)
        }
        self.weights = self._weights()

    def size(self, local: ShardedValue) -> float:
        """Give a value's bytes on a device, for one microbatch."""
        tensor = local.value.type
        size = shard_elements(tensor.shape, local.layout) * tensor.dtype.itemsize
        return size if local.value in self.unbatched else size / self.schedule.microbatches

    @functools.cached_property
    def logits_without_loss(self) -> ShardedValue | None:
        """The logits of a language model that was traced without its loss."""
        outputs, program = self.ranks.outputs, self.ranks.program
        if not self.settings.training or not all(each.value.type.ndim for each in outputs):
            return None
        names = dimension_names(program) if program.params else {}
        found = (each for each in outputs if "vocabulary" in names.get(each.value, ()))
        return next((each for each in found if each.grad), None)

    @property
    def implied_loss(self) -> ShardedValue | None:
        """The logits, if a cross-entropy over them counts although the trace has none."""
        return self.logits_without_loss if self.ranks.program.from_config else None

    @functools.cached_property
    def heads(self) -> set[Call | None]:
        """The products that make the logits."""
        logits = [value for call in self.loss_calls for value in call.operands]
        logits += [self.implied_loss.value] if self.implied_loss else []
        return {value.producer for value in logits} - self.loss_calls

    @functools.cached_property
    def kernels(self) -> dict[Call, FusedKernel]:
        """The calls that this trainer fuses."""
        trainer = self.settings.trainer
        if not (trainer.fuses_pointwise or trainer.fuses_loss):
            return {}
        fuses = {True: trainer.fuses_loss, False: trainer.fuses_pointwise}
        kernels = fused_kernels(self.facts).items()
        return {call: kernel for call, kernel in kernels if fuses[call in self.loss_calls]}

    def _calls(self) -> dict[Compute, Work]:
        saved, unbatched = saved_by_call(self.ranks.program), self.unbatched
        known: dict[object, Work] = {}
        calls = {}
        for step in self.steps:
            if not isinstance(step, Compute) or not step.results:
                continue
            tensors = step.operands + step.results
            fixed = tuple([at for at, each in enumerate(tensors) if each.value in unbatched])
            fused = self._fused(step, tensors) if self.kernels else None
            attended = self._attended(step.call)
            # Calls that inference solved alike share their `local`.
            key = (saved[step.call], step.local, step.split, fixed, fused, attended)
            if (work := known.get(key)) is None:
                rule, layouts = rule_for(step.call.op), tuple(each.layout for each in tensors)
                rest = ways(step.split), self.settings.device, self.schedule.microbatches
                work = known[key] = work_of(rule, key[0], layouts, *rest, fixed, fused, attended)
            calls[step] = work
        return calls

    def _attended(self, call: Call) -> float:
        """torch's kernels skip nothing under a mask. A trainer with its own passes a window."""
        is_dense = call.op.name == SDPA and len(call.operands) > 3
        return (
            1 if is_dense and not self.settings.trainer.makes_masks else self.attended.get(call, 1)
        )

    def _fused(self, step: Compute, tensors: tuple[ShardedValue, ...]) -> Fused | None:
        call = step.recorded_call
        kernel = self.kernels.get(call)
        if kernel is None or not (step.part_of or kernel.calls[1:]):
            return None
        count = len(step.operands)
        in_memory = [
            at
            for at, each in enumerate(tensors)
            if (
                kernel.inputs.get(each.value) is call
                if at < count
                else each.value in kernel.outputs
            )
        ]
        is_last = call is kernel.calls[-1] and step.results[0].value in call.results
        return Fused(tuple(in_memory), kernel.saves_inputs, is_last)

    def _weights(self) -> list[Weight]:
        sources, schedule = self.ranks.sources, self.schedule
        pinned = self.pinned_gradients
        used = {
            step.source.value: step.target.layout
            for step in self.steps
            if isinstance(step, Reshard) and step.source.value.is_stored and step.communicates
        }
        # A pipeline adds up all its microbatches' gradients before it reduces them.
        reduces_once = schedule.ranks > 1 and schedule.microbatches > 1
        costs_of = functools.cache(functools.partial(weight_costs, self.settings))
        weights = []
        for value, source in sources.items():
            if value.kind == "input":
                continue
            stored = source.local.layout
            unreduced = used.get(value, stored)
            kept = (
                unreduced if reduces_once else pinned[value].layout if value in pinned else stored
            )
            layouts = WeightLayouts(stored, unreduced, source.grad and kept, source.optimizer)
            costs = costs_of(value.type, layouts, schedule.microbatches > 1)
            if (
                source.reduction
                and costs.grads
                and (extra := self.settings.trainer.bucket_copy_bytes)
            ):
                costs = costs._replace(
                    grads=costs.grads + extra * shard_elements(value.type.shape, stored)
                )
            weights.append(Weight(source, source.stages or tuple(range(schedule.ranks)), costs))
        return weights


@cached_analysis
def unbatched_values(facts: ProgramFacts) -> set[Value]:
    """Find the values that do not shrink with the batch: weights, and what has no batch in it."""
    program: Program = facts.program
    leading = (value.type.shape[0] for value in program.inputs.values() if value.type.ndim)
    batch = (input_sizes(program)[0] if program.params else None) or next(leading, None)
    of_weights = set(program.params.values())
    found = {value for value in program.sources if value.is_stored}
    for call in facts.calls:
        if facts.from_inputs.isdisjoint(call.results):
            if not of_weights.isdisjoint(call.operands):
                of_weights.update(call.results)
            found.update(value for value in call.results if value.type.shape[:1] != (batch,))
    return found | of_weights


def gradient_itemsize(settings: Settings, dtype: torch.dtype) -> int:
    """Give the bytes for each element in which a weight's gradient is accumulated and reduced."""
    precision = settings.precision_for(dtype)
    return ITEMSIZES[precision.reduce] if precision else dtype.itemsize


def weight_costs(
    settings: Settings, tensor: TensorType, layouts: WeightLayouts, accumulates: bool
) -> WeightCosts:
    elements = (shard_elements(tensor.shape, layout) if layout else 0 for layout in layouts)
    return element_costs(settings, tensor.dtype, tuple(elements), accumulates)


def element_costs(
    settings: Settings, dtype: torch.dtype, elements: tuple[int, ...], accumulates: bool
) -> WeightCosts:
    """Price weights that have this many elements on a device in each of the `WeightLayouts`."""
    stored, used, accumulated, updated = elements
    width, device = dtype.itemsize, settings.device
    gathered = used * width * (used > stored)
    if not settings.training or not accumulated or not updated:
        return WeightCosts(stored * width, gathered=gathered)
    precision = settings.precision_for(dtype)
    master = ITEMSIZES[precision.stored] if precision else max(width, 4)
    reduced = gradient_itemsize(settings, dtype)
    if precision and gathered:  # FSDP stores the master weights alone, and gathers casts of them.
        params, state = stored * master, updated * master * settings.moments
        grads = accumulated * (master if accumulated < used else reduced)
    else:
        params, grads = stored * width, accumulated * reduced
        state = updated * master * (settings.moments + (master > width))
    adds = (accumulates or reduced > width) and not settings.trainer.fuses_accumulation
    # The optimizer reads a gradient, and reads and writes the weight and its state.
    traffic = updated * (reduced + 2 * params / stored) + 2 * state
    return WeightCosts(
        params,
        grads,
        state,
        gathered,
        used * reduced * (used > accumulated),
        device.memory_seconds(accumulated * width + 2 * grads) * adds,
        device.memory_seconds(traffic * settings.trainer.optimizer_passes),
    )
