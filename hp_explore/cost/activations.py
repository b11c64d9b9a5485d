"""The memory of one microbatch's activations: those saved for backward, or those alive at once."""

import itertools
from collections import defaultdict
from typing import NamedTuple

from hp_explore.cost.fusion import FusedKernel, fused_kernels
from hp_explore.cost.kv_cache import cached_tensors
from hp_explore.cost.step_costs import StepCosts
from hp_explore.inference.steps import Compute, Reshard, ShardedValue, Step
from hp_explore.schedule.recompute import Checkpoint


class Allocation(NamedTuple):
    size: float
    step: Step | None  # The first that needs it; None for an input that the caller holds.
    local: ShardedValue | None  # As that step sees it; None for what only its backward sees.


Allocations = dict[ShardedValue | Step, Allocation]


class Activations:
    """What each stage holds for a microbatch, and what backward has to make again."""

    def __init__(self, costs: StepCosts) -> None:
        self.costs = costs
        self.bases: dict[ShardedValue, ShardedValue] = {}  # Of views.
        self.by_stage: list[Allocations] = [{} for _ in range(costs.schedule.stages)]
        # Saved only while that checkpoint is recomputed.
        self.inside: dict[Checkpoint, Allocations] = defaultdict(dict)
        self.regathered: set[Reshard] = set()
        self.recomputed_kernels: set[FusedKernel] = set()
        self._weights = {weight.source.local for weight in costs.weights}
        self._gathers: dict[ShardedValue, Reshard] = {}
        self._find_views()
        self.kv_cache = cached_tensors(costs, self.base)  # It is counted apart, as weights are.
        if costs.settings.training:
            self._find_saved()
        else:
            self._find_alive()

    def base(self, local: ShardedValue) -> ShardedValue:
        return self.bases.get(local, local)

    def kernel_of(self, step: Step) -> FusedKernel | None:
        """Find the norm or activation that a step belongs to, if backward makes that again."""
        kernel = (call := step.recorded_call) and fused_kernels(self.costs.facts).get(call)
        return kernel if kernel in self.recomputed_kernels else None

    def _find_views(self) -> None:
        bases, calls, settings = self.bases, self.costs.calls, self.costs.settings
        for step in self.costs.steps:
            if isinstance(step, Compute) and step.results:
                for result, view in zip(step.results, calls[step].saved.views, strict=True):
                    if view is not None:
                        bases[result] = self.base(step.operands[view])
            elif isinstance(step, Reshard):
                base = self.base(step.source)
                if not step.forward or (base in self._weights and not step.communicates):
                    bases[step.target] = base
                elif base in self._weights:
                    if step.regather or not settings.training:
                        self._weights.add(step.target)
                elif settings.trainer.regathers_inputs and step.forward[0].kind == "all_gather":
                    self._gathers[step.target] = step

    def _find_saved(self) -> None:
        costs, recomputation = self.costs, self.costs.settings.recomputation
        made_in: dict[ShardedValue, Checkpoint] = {}
        for step in costs.steps if recomputation else costs.differentiated:
            if not isinstance(step, Compute | Reshard):
                continue
            held = self.by_stage[step.stage or 0]
            if checkpoint := recomputation.checkpoint_of(step):
                for local in step.reads:
                    if made_in.get(local) is not checkpoint:
                        self._save(local, step, held)
                made_in.update(dict.fromkeys(step.makes, checkpoint))
                held = self.inside[checkpoint]
            if isinstance(step, Compute) and (work := costs.differentiated.get(step)):
                tensors = step.operands + step.results
                for index in work.kept:
                    self._save(tensors[index], step, held)
                if work.internal:
                    held[step] = Allocation(work.internal, step, None)

    def _save(self, local: ShardedValue, step: Compute | Reshard, held: Allocations) -> None:
        base = self.base(local)
        if gather := self._gathers.get(base):
            self.regathered.add(gather)
            base = self.base(local := gather.source)
        if base in self._weights or base in self.kv_cache:
            return
        if base in held or base in self.by_stage[step.stage or 0]:
            return
        if self.costs.settings.recomputation.pointwise and (maker := base.value.producer):
            kernel = fused_kernels(self.costs.facts).get(maker)
            if kernel and kernel.saves_inputs and step.recorded_call not in kernel.calls:
                self.recomputed_kernels.add(kernel)
                return
        held[base] = Allocation(self.costs.size(base), step, local)

    def _find_alive(self) -> None:
        """Find each stage's fullest moment. The caller holds the inputs and gets the outputs."""
        steps, ranks, size = self.costs.steps, self.costs.ranks, self.costs.size
        inputs = [ranks.sources[value].local for value in ranks.program.inputs.values()]
        born = {local: (0, Allocation(size(local), None, local)) for local in inputs}
        last: dict[ShardedValue, int] = {}
        for index, step in enumerate(steps):
            for local in step.makes:
                if local not in self.bases and local not in self._weights:
                    born[local], last[local] = (index, Allocation(size(local), step, local)), index
            last.update(dict.fromkeys(map(self.base, step.reads), index))
        last.update(dict.fromkeys(map(self.base, (*inputs, *ranks.outputs)), len(steps)))
        given = set(ranks.program.kv_cache.before)
        born = {at: it for at, it in born.items() if not (at in self.kv_cache or at.value in given)}
        for stage, held in enumerate(self.by_stage):
            own = {local: birth for local, birth in born.items() if local.stage in (stage, None)}
            changes = [0.0] * (len(steps) + 2)
            for local, (index, allocation) in own.items():
                changes[index] += allocation.size
                changes[last[local] + 1] -= allocation.size
            totals = list(itertools.accumulate(changes))
            peak = totals.index(max(totals))
            held.update({at: it for at, (index, it) in own.items() if index <= peak <= last[at]})
