"""Activation memory: the tensors that autograd saves, or in inference those live at the peak."""

import itertools
from collections import defaultdict
from typing import NamedTuple

from hp_explore.cost.roofline import shard_bytes
from hp_explore.cost.step_costs import StepCosts
from hp_explore.graph.program import Region
from hp_explore.inference.steps import Compute, Enter, Leave, Reshard, ShardedValue, Step


class Allocation(NamedTuple):
    size: int
    step: Step | None  # The first step that needs it; None for an input that the caller holds.
    local: ShardedValue | None  # As that step sees it; None for its internal saved tensors.
    recomputed: bool = False  # It exists for one microbatch at a time.


Allocations = dict[ShardedValue | Step, Allocation]


class SharedMemory:
    """Records which sharded values are views of others, and the bytes of each."""

    def __init__(self, costs: StepCosts) -> None:
        self.bases: dict[ShardedValue, ShardedValue] = {}  # Of views.
        self.gathered: dict[ShardedValue, Reshard] = {}  # Weights, as under FSDP.
        self._sizes: dict[ShardedValue, int] = {}
        bases, calls, sizes = self.bases, costs.calls, self._sizes
        stored = {weight.source.local for weight in costs.weights}
        for step in costs.steps:
            if type(step) is Compute and step.results:
                work = calls[step]
                for index, view in enumerate(work.saved.views):
                    if view is None:
                        sizes[step.results[index]] = work.sizes[len(step.operands) + index]
                    else:
                        bases[step.results[index]] = self.base(step.operands[view])
            elif type(step) is Reshard:
                base = self.base(step.source)
                weight = base in stored or base in self.gathered
                if weight and step.communicates:
                    self.gathered[step.target] = step
                elif weight or not step.forward:
                    bases[step.target] = base
        training = costs.settings.training
        freed = {local for local, step in self.gathered.items() if step.regather or not training}
        self.not_activations = stored | freed

    def base(self, local: ShardedValue) -> ShardedValue:
        return self.bases.get(local, local)

    def size(self, local: ShardedValue) -> int:
        return self._sizes.get(local) or shard_bytes(local.value.type, local.layout)


def activations_by_stage(costs: StepCosts, storage: SharedMemory) -> list[Allocations]:
    return _saved(costs, storage) if costs.settings.training else _live(costs, storage)


def _saved(costs: StepCosts, storage: SharedMemory) -> list[Allocations]:
    """List what autograd saves. Recomputed modules save their inputs; the largest adds its own."""
    stages: list[Allocations] = [{} for _ in costs.stages]
    inner: list[dict[Region, Allocations]] = [defaultdict(dict) for _ in costs.stages]
    made_in: dict[ShardedValue, Region] = {}
    recomputed = costs.settings.recomputed

    def save(local: ShardedValue, step: Step, allocations: Allocations) -> None:
        base = storage.base(local)
        if base not in allocations and base not in storage.not_activations:
            allocations[base] = Allocation(storage.size(base), step, local)

    for step in costs.steps if recomputed else costs.differentiated:
        if not isinstance(step, Compute | Reshard):
            continue
        allocations = stages[step.stage or 0]
        if outer := recomputed.get(step.region):
            made_in.update(dict.fromkeys(step.makes, outer))
            for local in step.reads:
                if made_in.get(storage.base(local)) is not outer:
                    save(local, step, allocations)
            allocations = inner[step.stage or 0][outer]
        if isinstance(step, Compute) and (work := costs.differentiated.get(step)):
            for index in work.saved.indices:
                save((step.operands + step.results)[index], step, allocations)
            if work.internal:
                allocations[step] = Allocation(work.internal, step, None)
    for outside, modules in zip(stages, inner, strict=True):
        extras = [{k: b for k, b in held.items() if k not in outside} for held in modules.values()]
        largest = max(extras, key=lambda held: sum(b.size for b in held.values()), default={})
        outside.update({key: each._replace(recomputed=True) for key, each in largest.items()})
    return stages


def _live(costs: StepCosts, storage: SharedMemory) -> list[Allocations]:
    """List the tensors that are live at each stage's peak. Inputs and outputs stay to the end."""
    steps = [step for step in costs.steps if not isinstance(step, Enter | Leave)]
    ranks = costs.ranks
    inputs = [ranks.sources[value].local for value in ranks.program.inputs.values()]
    allocated = {local: (0, Allocation(storage.size(local), None, local)) for local in inputs}
    last: dict[ShardedValue, int] = {}
    for index, step in enumerate(steps):
        for local in step.makes:
            if local not in storage.bases and local not in storage.not_activations:
                allocated[local] = index, Allocation(storage.size(local), step, local)
                last[local] = index
        for local in step.reads:
            last[storage.base(local)] = index
    last.update({storage.base(local): len(steps) for local in (*inputs, *ranks.outputs)})
    stages: list[Allocations] = []
    for stage in costs.stages:
        own = {local: entry for local, entry in allocated.items() if local.stage in (stage, None)}
        changes = [0] * (len(steps) + 2)
        for local, (index, allocation) in own.items():
            changes[index] += allocation.size
            changes[last[local] + 1] -= allocation.size
        totals = list(itertools.accumulate(changes))
        peak = totals.index(max(totals))
        stages.append({at: each for at, (index, each) in own.items() if index <= peak <= last[at]})
    return stages
