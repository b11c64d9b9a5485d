"""Bytes on a device of each pipeline stage, by kind and by module."""

import itertools
from collections import defaultdict

from hp_explore.cost.ledger import Ledger
from hp_explore.cost.work import shard_bytes
from hp_explore.graph.program import Region
from hp_explore.inference.steps import Compute, Enter, Leave, Local, Move, makes, reads

KINDS = ("params", "grads", "optimizer", "activations", "temporary")

Holding = tuple[str, str, float]  # The module, the kind, and its bytes.
Blocks = dict[object, tuple[str, float]]  # Each block of memory: its module and its bytes.


def holdings_by_stage(ledger: Ledger) -> list[list[Holding]]:
    storage, training = _Storage(ledger), ledger.settings.training
    activations = _kept(ledger, storage) if training else _live(ledger, storage)
    passing = _passing(ledger, storage, activations)
    stages: list[list[Holding]] = []
    for stage in ledger.stages:
        held: list[Holding] = [(name, "temporary", size) for size, name in passing[stage].values()]
        # Under 1F1B, a stage starts one microbatch for each stage from itself to the last.
        at_once = min(ledger.microbatches, len(ledger.stages) - stage) if training else 1
        for block, (name, size) in activations[stage].items():
            copies = 1 if isinstance(block, Region) else at_once
            held.append((name, "activations", size * copies / ledger.microbatches))
        stages.append(held)
    for weight in ledger.weights:
        name = _module_of(weight.source.local)
        for stage in weight.stages:
            stages[stage] += [
                (name, "params", weight.params),
                (name, "grads", weight.grads),
                (name, "optimizer", weight.optimizer),
            ]
    return stages


def _module_of(weight: Local) -> str:
    return weight.value.name.rpartition(".")[0]


class _Storage:
    """Which locals share memory, and how much each takes."""

    def __init__(self, ledger: Ledger) -> None:
        self.bases: dict[Local, Local] = {}  # Of views.
        self.stored = {weight.source.local for weight in ledger.weights}
        self.gathered: dict[Local, Move] = {}
        self._sizes: dict[Local, int] = {}
        bases, calls = self.bases, ledger.calls
        for step in ledger.steps:
            if type(step) is Compute and step.results:
                work = calls[step].work
                made = zip(step.results, work.behaviour.views, strict=True)
                for index, (result, view) in enumerate(made, len(step.operands)):
                    if view is None:
                        self._sizes[result] = work.sizes[index]
                    else:
                        bases[result] = bases.get(step.operands[view], step.operands[view])
            elif type(step) is Move:
                base = bases.get(step.source, step.source)
                weight = base in self.stored or base in self.gathered
                if weight and any(hop.communicates for hop in step.forward):
                    self.gathered[step.target] = step
                elif weight or not step.forward:
                    bases[step.target] = base
        self.uncounted = self.stored | {
            local
            for local, move in self.gathered.items()
            if move.regather or not ledger.settings.training
        }

    def size(self, local: Local) -> int:
        return self._sizes.get(local) or shard_bytes(local.value.type, local.layout)


def _kept(ledger: Ledger, storage: _Storage) -> list[Blocks]:
    """What backward keeps. Of recomputed modules: their inputs, and the largest one's insides."""
    stages: list[Blocks] = [{} for _ in ledger.stages]
    insides: dict[tuple[Region, int], Blocks] = defaultdict(dict)
    made_in: dict[Local, Region] = {}
    recomputed, bases, uncounted = ledger.settings.recomputed, storage.bases, storage.uncounted

    def keep(local: Local, blocks: Blocks, name: str) -> None:
        base = bases.get(local, local)
        if base not in blocks and base not in uncounted:
            blocks[base] = (name, storage.size(base))

    for step in ledger.steps:
        if not isinstance(step, Compute | Move):
            continue
        blocks = stages[step.stage or 0]
        if outer := recomputed.get(step.region):
            made_in.update(dict.fromkeys(makes(step), outer))
            for local in reads(step):
                if made_in.get(bases.get(local, local)) is not outer:
                    keep(local, blocks, outer.name)
            blocks = insides[outer, step.stage or 0]
        if isinstance(step, Compute) and ledger.runs_backward(step):
            work, name = ledger.calls[step].work, step.region.name
            for index in work.behaviour.kept:
                keep((step.operands + step.results)[index], blocks, name)
            if work.hidden:
                blocks[step] = (name, work.hidden)
    largest: dict[int, tuple[float, Region]] = {}
    for (outer, stage), blocks in insides.items():
        size = sum(size for block, (_, size) in blocks.items() if block not in stages[stage])
        if stage not in largest or size > largest[stage][0]:
            largest[stage] = (size, outer)
    for stage, (size, outer) in largest.items():
        stages[stage][outer] = (outer.name, size)
    return stages


def _live(ledger: Ledger, storage: _Storage) -> list[Blocks]:
    """Without backward: the values that exist together at the fullest moment of each stage."""
    steps = [step for step in ledger.steps if not isinstance(step, Enter | Leave)]
    bases, ranks = storage.bases, ledger.ranks
    born = {ranks.sources[value].local: (0, "") for value in ranks.program.inputs.values()}
    last = dict.fromkeys(born, len(steps))
    for index, step in enumerate(steps):
        for local in makes(step):
            if local not in bases and local not in storage.uncounted:
                born[local], last[local] = (index, step.region.name), index
        for local in reads(step):
            base = bases.get(local, local)
            last[base] = max(index, last.get(base, 0))
    last.update({bases.get(local, local): len(steps) for local in ranks.outputs})
    stages: list[Blocks] = []
    for stage in ledger.stages:
        own = {local: at for local, at in born.items() if local.stage in (stage, None)}
        changes = [0] * (len(steps) + 2)
        for local, (index, _) in own.items():
            changes[index] += storage.size(local)
            changes[last[local] + 1] -= storage.size(local)
        totals = list(itertools.accumulate(changes))
        peak = totals.index(max(totals))
        stages.append(
            {
                local: (name, storage.size(local))
                for local, (index, name) in own.items()
                if index <= peak <= last[local]
            }
        )
    return stages


def _passing(
    ledger: Ledger, storage: _Storage, activations: list[Blocks]
) -> list[dict[str, tuple[float, str]]]:
    """The largest gradients of one call, and the largest weight that is briefly held whole."""
    stages: list[dict[str, tuple[float, str]]] = [{} for _ in ledger.stages]

    def note(stage: int, what: str, size: float, name: str) -> None:
        if size > stages[stage].get(what, (0,))[0]:
            stages[stage][what] = (size, name)

    if ledger.settings.training:
        # Calls that share a price differ only in their names.
        for stage_and_size, step in {
            (step.stage or 0, priced.gradients): step
            for step, priced in ledger.calls.items()
            if step.results[0].grad
        }.items():
            stage, size = stage_and_size
            note(stage, "gradients", size / ledger.microbatches, step.region.name)
    for weight in ledger.weights:
        if 0 < weight.grads < weight.params:
            for stage in weight.stages:
                note(stage, "weight", weight.params, _module_of(weight.source.local))
    for local, move in storage.gathered.items():
        stage = move.stage or 0
        copies = (local not in activations[stage]) + (ledger.settings.training and bool(local.grad))
        note(stage, "weight", copies * storage.size(local), move.region.name)
    return stages
