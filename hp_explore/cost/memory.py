"""The memory of each pipeline rank over a step: by kind, by module, and at its peak."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hp_explore.cost.activations import Activations, Allocation
from hp_explore.cost.kv_cache import cached_bytes
from hp_explore.cost.loss import implied_loss_costs
from hp_explore.cost.simulate import RankRun
from hp_explore.cost.step_costs import StepCosts
from hp_explore.cost.weight_tasks import unit_of
from hp_explore.inference.steps import Compute, Step
from hp_explore.schedule.orders import BACKWARD, FORWARD, WEIGHT_GRADIENT

KINDS = ("params", "grads", "optimizer", "activations", "temporary")


class Held(NamedTuple):
    size: float
    kind: str
    module: str


class Memory:
    def __init__(self, costs: StepCosts, activations: Activations) -> None:
        self.costs, self._activations = costs, activations
        stages = range(costs.schedule.stages)
        steps: list[list[Compute]] = [[] for _ in stages]
        for step in reversed(costs.differentiated):
            steps[step.stage or 0].append(step)
        parts = [
            PartMemory(activations, steps[at], [*held.values()], at == stages[-1])
            for at, held in enumerate(activations.by_stage)
        ]
        self._saved = [list(part.saved()) for part in parts]
        self._temporary = [part.temporary() for part in parts]
        self._saved_bytes = [_total(held) for held in self._saved]
        self._temporary_bytes = [_total(held) for held in self._temporary]
        self._weights = self._weights_by_rank()
        self.kinds = (*KINDS, "kv_cache") if activations.kv_cache else KINDS

    def at_peak(self, runs: list[RankRun]) -> tuple[int, list[Held]]:
        """Give the stage that runs at the fullest device's fullest moment, and what it holds."""
        peaks = [self._peak(rank, run) for rank, run in enumerate(runs)]
        rank = max(range(len(peaks)), key=lambda rank: peaks[rank][0])
        _, stage, counts = peaks[rank]
        saved = [
            it._replace(size=it.size * n) for at, n in counts.items() for it in self._saved[at]
        ]
        return stage, [*self._weights[rank], *saved, *self._temporary[stage]]

    def over_time(self, rank: int, run: RankRun) -> Iterator[tuple[float, float]]:
        """Yield seconds and bytes. A pass counts at its fullest from its start to its end."""
        weights = _total(self._weights[rank])
        yield 0, weights
        for (start, _, times), (during, after, _) in zip(
            run.passes, self._levels(run), strict=True
        ):
            yield start, weights + during
            yield start + times.seconds, weights + after

    def _levels(self, run: RankRun) -> Iterator[tuple[float, float, Counter[int]]]:
        """Yield the bytes during and after each pass, with the microbatches held by stage."""
        schedule, level, counts = self.costs.schedule, 0.0, Counter[int]()
        frees = WEIGHT_GRADIENT if schedule.splits_backward else BACKWARD
        for _, (kind, stage, _), _ in run.passes:
            if kind == FORWARD:
                level += self._saved_bytes[stage]
                counts[stage] += 1
            is_done = kind == frees or not schedule.training
            during = level + self._temporary_bytes[stage] * (kind != FORWARD or is_done)
            level -= self._saved_bytes[stage] * is_done
            yield during, level, counts
            counts[stage] -= is_done

    def _peak(self, rank: int, run: RankRun) -> tuple[float, int, dict[int, float]]:
        most, stage, held = -1.0, rank, dict[int, float]()
        for (_, work, _), (during, _, counts) in zip(run.passes, self._levels(run), strict=True):
            if during > most:
                most, stage, held = during, work.stage, dict(counts)
        schedule = self.costs.schedule
        if schedule.name == "gpipe" and schedule.training:  # It holds those not simulated too.
            held = dict.fromkeys(held, schedule.microbatches)
        size = sum(self._saved_bytes[at] * count for at, count in held.items())
        return _total(self._weights[rank]) + size + self._temporary_bytes[stage], stage, held

    def _weights_by_rank(self) -> list[list[Held]]:
        ranks, trainer = self.costs.schedule.ranks, self.costs.settings.trainer
        keeps_gathered = trainer.keeps_gathered_weights and ranks > 1
        found: list[list[Held]] = [[] for _ in range(ranks)]
        gathered: list[Counter[object]] = [Counter() for _ in range(ranks)]
        unreduced: list[Counter[object]] = [Counter() for _ in range(ranks)]
        for local, module in self._activations.kv_cache.items():
            for rank in range(ranks) if local.stage is None else [local.stage % ranks]:
                found[rank].append(Held(cached_bytes(local), "kv_cache", module))
        cached = set(self.costs.ranks.program.kv_cache.before)
        for weight in self.costs.weights:
            if weight.source.local.value in cached:
                continue
            costs, module = weight.costs, weight.module
            for rank in {stage % ranks for stage in weight.stages}:
                found[rank] += [
                    Held(costs.params + costs.gathered * keeps_gathered, "params", module),
                    Held(costs.grads, "grads", module),
                    Held(costs.optimizer, "optimizer", module),
                ]
                if costs.gathered or costs.unreduced:
                    unit = unit_of(weight.source.local.value)
                    gathered[rank][unit] += costs.gathered * (not keeps_gathered)
                    unreduced[rank][unit] += costs.unreduced
        for rank, held in enumerate(found):
            # FSDP holds the layer that runs, the one that it prefetches, and an unreduced gradient.
            units = gathered[rank].most_common(1 + trainer.prefetches_weights)
            held += [
                Held(size, "temporary", "") for _, size in units + unreduced[rank].most_common(1)
            ]
        return found


class PartMemory(NamedTuple):
    """A stage, or another run of the program's steps, with what it saves for one microbatch."""

    activations: Activations
    steps: list[Compute]  # Those with a backward pass, the last first.
    allocations: list[Allocation]
    has_loss: bool

    def _share(self, step: Step | None) -> float:
        """A chunked loss has only one chunk of its logits at a time."""
        is_loss = step is not None and step.recorded_call in self.activations.costs.loss_calls
        return self._loss_share if is_loss else 1

    @property
    def _loss_share(self) -> float:
        return 1 / self.activations.costs.ranks.plan.loss_chunks

    def saved(self) -> Iterator[Held]:
        for size, step, _ in self.allocations:
            yield Held(size * self._share(step), "activations", step.region.name if step else "")
        if self.has_loss and (costs := self.activations.costs).implied_loss:
            yield Held(self._loss_share * implied_loss_costs(costs).saved, "activations", "")

    def temporary(self) -> list[Held]:
        """Find the most that backward holds beyond the saved activations, which it frees."""
        costs, activations = self.activations.costs, self.activations
        frees: dict[Step | None, float] = defaultdict(float)
        for size, step, _ in self.allocations:
            frees[step] += size * self._share(step)
        checkpoints = map(costs.settings.recomputation.checkpoint_of, self.steps)
        insides = {
            checkpoint: sum(each.size for each in activations.inside[checkpoint].values())
            for checkpoint in (dict.fromkeys(checkpoints) if activations.inside else ())
            if checkpoint
        }
        most, module, freed = 0.0, "", 0.0
        if self.has_loss:
            loss = implied_loss_costs(costs)
            most, freed = self._loss_share * loss.gradients, self._loss_share * loss.saved
        makes_logits = costs.heads if costs.ranks.plan.loss_chunks > 1 else ()
        for step in self.steps:
            share = self._loss_share if step.recorded_call in makes_logits else self._share(step)
            extra = costs.differentiated[step].gradients * share - freed
            if insides and (checkpoint := costs.settings.recomputation.checkpoint_of(step)):
                extra += insides[checkpoint]
            if extra > most:
                most, module = extra, step.region.name
            freed += frees.get(step, 0)
        inside = max(insides.values(), default=0)
        return [
            Held(inside, "activations", module),
            Held(max(0, most - inside), "temporary", module),
        ]


def _total(held: Iterable[Held]) -> float:
    return sum([each.size for each in held])
