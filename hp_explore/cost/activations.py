"""The blocks of memory that hold activations: those that backward keeps, or those alive at once."""

import itertools
from collections import defaultdict
from typing import NamedTuple

from hp_explore.cost.roofline import shard_bytes
from hp_explore.cost.step_costs import StepCosts
from hp_explore.graph.program import Region
from hp_explore.inference.steps import (
    Compute,
    Enter,
    Leave,
    Reshard,
    ShardedValue,
    Step,
)


class Allocation(NamedTuple):
    size: int
    step: Step | None  # The first that needs it; None for an input that the caller holds.
    local: ShardedValue | None  # As that step sees it; None for what only its backward sees.
    recomputed: bool = False  # It exists for one microbatch at a time.


Blocks = dict[ShardedValue | Step, Allocation]


class SharedMemory:
    """Which locals share memory, and how much each takes."""

    def __init__(self, ledger: StepCosts) -> None:
        self.bases: dict[ShardedValue, ShardedValue] = {}  # Of views.
        self.gathered: dict[
            ShardedValue, Reshard
        ] = {}  # Weights in another layout than the stored one.
        self._sizes: dict[ShardedValue, int] = {}
        bases, calls, sizes = self.bases, ledger.calls, self._sizes
        stored = {weight.source.local for weight in ledger.weights}
        for step in ledger.steps:
            if type(step) is Compute and step.results:
                work, index = calls[step], len(step.operands)
                for result, view in zip(step.results, work.behaviour.views, strict=True):
                    if view is None:
                        sizes[result] = work.sizes[index]
                    else:
                        bases[result] = bases.get(step.operands[view], step.operands[view])
                    index += 1
            elif type(step) is Reshard:
                base = bases.get(step.source, step.source)
                weight = base in stored or base in self.gathered
                if weight and step.communicates:
                    self.gathered[step.target] = step
                elif weight or not step.forward:
                    bases[step.target] = base
        training = ledger.settings.training
        let_go = {local for local, move in self.gathered.items() if move.regather or not training}
        self.not_activations = stored | let_go

    def size(self, local: ShardedValue) -> int:
        return self._sizes.get(local) or shard_bytes(local.value.type, local.layout)


def activations_by_stage(ledger: StepCosts, storage: SharedMemory) -> list[Blocks]:
    return _kept(ledger, storage) if ledger.settings.training else _alive(ledger, storage)


def _kept(ledger: StepCosts, storage: SharedMemory) -> list[Blocks]:
    """Of recomputed modules, that is their inputs and the inside of the largest one."""
    stages: list[Blocks] = [{} for _ in ledger.stages]
    insides: list[dict[Region, Blocks]] = [defaultdict(dict) for _ in ledger.stages]
    made_in: dict[ShardedValue, Region] = {}
    recomputed, bases, elsewhere = (
        ledger.settings.recomputed,
        storage.bases,
        storage.not_activations,
    )

    def keep(local: ShardedValue, step: Step, blocks: Blocks) -> None:
        base = bases.get(local, local)
        if base not in blocks and base not in elsewhere:
            blocks[base] = Allocation(storage.size(base), step, local)

    for step in ledger.steps if recomputed else ledger.differentiated:
        if not isinstance(step, Compute | Reshard):
            continue
        blocks = stages[step.stage or 0]
        if outer := recomputed.get(step.region):
            made_in.update(dict.fromkeys(step.makes, outer))
            for local in step.reads:
                if made_in.get(bases.get(local, local)) is not outer:
                    keep(local, step, blocks)
            blocks = insides[step.stage or 0][outer]
        if isinstance(step, Compute) and (work := ledger.differentiated.get(step)):
            for index in work.behaviour.kept:
                keep((step.operands + step.results)[index], step, blocks)
            if work.hidden:
                blocks[step] = Allocation(work.hidden, step, None)
    for outside, modules in zip(stages, insides, strict=True):
        extras = [{k: b for k, b in held.items() if k not in outside} for held in modules.values()]
        largest = max(extras, key=lambda held: sum(b.size for b in held.values()), default={})
        outside.update({key: block._replace(recomputed=True) for key, block in largest.items()})
    return stages


def _alive(ledger: StepCosts, storage: SharedMemory) -> list[Blocks]:
    """At the fullest moment of each stage. The caller holds the inputs and gets the outputs."""
    steps = [step for step in ledger.steps if not isinstance(step, Enter | Leave)]
    bases, ranks = storage.bases, ledger.ranks
    inputs = [ranks.sources[value].local for value in ranks.program.inputs.values()]
    born = {local: (0, Allocation(storage.size(local), None, local)) for local in inputs}
    last: dict[ShardedValue, int] = {}
    for index, step in enumerate(steps):
        for local in step.makes:
            if local not in bases and local not in storage.not_activations:
                born[local], last[local] = (
                    (index, Allocation(storage.size(local), step, local)),
                    index,
                )
        for local in step.reads:
            last[bases.get(local, local)] = index
    last.update({bases.get(local, local): len(steps) for local in (*inputs, *ranks.outputs)})
    stages: list[Blocks] = []
    for stage in ledger.stages:
        own = {local: birth for local, birth in born.items() if local.stage in (stage, None)}
        changes = [0] * (len(steps) + 2)
        for local, (index, block) in own.items():
            changes[index] += block.size
            changes[last[local] + 1] -= block.size
        totals = list(itertools.accumulate(changes))
        peak = totals.index(max(totals))
        stages.append(
            {at: block for at, (index, block) in own.items() if index <= peak <= last[at]}
        )
    return stages
