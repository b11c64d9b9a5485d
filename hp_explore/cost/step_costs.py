"""The cost of each call, collective and weight, from which memory and time are added up."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from hp_explore.cost.network import alpha_beta
from hp_explore.cost.roofline import Work, shard_bytes, work_of
from hp_explore.cost.saved_tensors import saved_by_call
from hp_explore.cost.settings import Settings
from hp_explore.graph.program import TensorType, Value
from hp_explore.inference.collectives import list_collectives
from hp_explore.inference.steps import Collective, Compute, RankProgram, Send, Source, all_steps
from hp_explore.layout import Layout
from hp_explore.layout.split import ways
from hp_explore.rules import rule_for


class TimedCollective(NamedTuple):
    collective: Collective
    stages: Sequence[int]
    bytes: int  # In the entire step: for all microbatches, and again where it is recomputed.
    seconds: float
    again: float  # Seconds that recomputing it adds to the backward pass.


class Weight(NamedTuple):
    """The bytes that a parameter or buffer takes on a device of each of its stages."""

    source: Source
    module: str
    stages: Sequence[int]
    params: int
    grads: int
    optimizer: int
    seconds: float  # Of its optimizer update.


class StepCosts:
    def __init__(self, ranks: RankProgram, settings: Settings) -> None:
        self.ranks, self.settings = ranks, settings
        self.steps = list(all_steps(ranks.steps))
        self.stages = range(ranks.pipeline.size if ranks.pipeline else 1)
        self.microbatches = ranks.plan.pipeline.microbatches if ranks.plan.pipeline else 1
        self.calls = self._calls()
        self.differentiated = {
            step: work
            for step, work in (self.calls.items() if settings.training else ())
            if any(result.grad for result in step.results)
        }
        self.collectives = list_collectives(ranks)
        self._alpha_betas: dict[object, tuple[float, float]] = {}
        self._weight_costs = functools.cache(functools.partial(weight_costs, settings))
        self.timed_collectives = [
            self._timed(collective)
            for collective in self.collectives
            if settings.training or collective.phase == "forward"
        ]
        self.weights = [
            self._weight(source) for value, source in ranks.sources.items() if value.kind != "input"
        ]

    def _calls(self) -> dict[Compute, Work]:
        saved, hardware = saved_by_call(self.ranks.program), self.settings.hardware
        known: dict[object, Work] = {}
        calls = {}
        for step in self.steps:
            if type(step) is Compute and step.results:
                # Calls that inference solved alike share their `local`.
                key = (saved[step.call], step.local, step.split)
                work = known.get(key)
                if work is None:
                    layouts = tuple([local.layout for local in step.operands + step.results])
                    weights = weights_among(step.call.operands)
                    rule, shards = rule_for(key[0].op), ways(step.split)
                    work = known[key] = work_of(
                        rule, key[0], layouts, shards, hardware, self.microbatches, weights
                    )
                calls[step] = work
        return calls

    def _timed(self, collective: Collective) -> TimedCollective:
        step, hop, ranks = collective.step, collective.hop, self.ranks
        # By names, since the key of `alpha_beta`'s own cache is slow to hash for each collective.
        if (kind := (collective.kind, collective.axes)) not in self._alpha_betas:
            axes = hop.axes if hop else (ranks.pipeline,)
            self._alpha_betas[kind] = alpha_beta(kind[0], axes, ranks.mesh, self.settings.hardware)
        start, per_byte = self._alpha_betas[kind]
        sent, forward = collective.bytes, collective.phase == "forward"
        if step is None or isinstance(step, Source):
            stages = (step and step.stages) or self.stages
            return TimedCollective(collective, stages, sent, start + sent * per_byte, 0)
        if step.source.value.kind == "param":
            sent *= self.microbatches
        seconds = start * self.microbatches + sent * per_byte
        if isinstance(step, Send):
            sender = step.source if forward else step.target
            return TimedCollective(collective, (sender.stage or 0,), sent, seconds, 0)
        # A weight that backward gathers anyway serves the recomputation too.
        again = forward and step.region in self.settings.recomputed and not step.regather
        return TimedCollective(
            collective, (step.stage or 0,), sent * (1 + again), seconds, seconds * again
        )

    def _weight(self, source: Source) -> Weight:
        value, layout = source.local.value, source.local.layout
        costs = self._weight_costs(value.type, layout, source.grad, source.optimizer)
        return Weight(source, value.name.rpartition(".")[0], source.stages or self.stages, *costs)


def weights_among(operands: Sequence[Value]) -> tuple[int, ...]:
    return tuple([index for index, value in enumerate(operands) if value.kind == "param"])


def weight_costs(
    settings: Settings, tensor: TensorType, held: Layout, grad: Layout | None, state: Layout | None
) -> tuple[int, int, int, float]:
    """Return the bytes of a weight, its gradient and its optimizer state, and the update's time."""
    params = shard_bytes(tensor, held)
    if not settings.training or grad is None or state is None:
        return params, 0, 0, 0
    updated = shard_bytes(tensor, state)
    state_bytes = updated // tensor.dtype.itemsize * settings.state_bytes(tensor.dtype)
    # The optimizer reads a gradient, and reads and writes the weight and its state.
    seconds = (3 * updated + 2 * state_bytes) / settings.hardware.memory_bandwidth
    return params, shard_bytes(tensor, grad), state_bytes, seconds
