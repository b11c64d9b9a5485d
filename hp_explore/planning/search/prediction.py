"""Predicts a standard plan's estimate from its layers' profile, about a thousand times as quickly.

It adds what a profile leaves out: the weights under ZeRO, the stages and the schedule. Predictions
only order the candidates. Every figure that a user sees comes from the full estimate.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hp_explore.cost.network import collective_seconds
from hp_explore.cost.settings import Settings
from hp_explore.cost.simulate import Simulation
from hp_explore.cost.step_costs import element_costs, gradient_itemsize
from hp_explore.cost.tasks import PIPELINE, WEIGHTS, Task, TrainingStep, When
from hp_explore.layout import Axis
from hp_explore.layout.split import ways
from hp_explore.plan.pipeline import round_size
from hp_explore.planning.search.profiles import (
    BACKWARDS,
    FORWARDS,
    HOST_BACKWARDS,
    HOST_FORWARDS,
    RECEIVED,
    SAVED,
    TEMPORARY,
    WEIGHT_GRADIENTS,
    Figures,
    Profile,
    WeightKind,
)
from hp_explore.planning.standard.record import StandardPlan
from hp_explore.schedule.orders import BACKWARD, FORWARD, WEIGHT_GRADIENT, Schedule

# The rows of `weight_figures`: bytes, and then seconds.
KEPT, GATHERED, UNREDUCED = range(3)
GATHER, REDUCE_EACH, REDUCE_LAST, ACCUMULATE, UPDATE = range(3, 8)


def weight_figures(standard: StandardPlan, profile: Profile, settings: Settings) -> Figures:
    """Give what the weights of each unit take under the plan's ZeRO stage."""
    figures = np.zeros((UPDATE + 1, profile.figures.shape[1]))
    for kind, elements in profile.weights.items():
        if not kind.is_tied or standard.pipeline:
            sizes, places = np.unique(elements, return_inverse=True)
            columns = [_weight_column(standard, settings, kind, size) for size in sizes.tolist()]
            figures += np.array(columns).T[:, places]
    return figures


def _weight_column(
    standard: StandardPlan, settings: Settings, kind: WeightKind, used: int
) -> list[float]:
    column = [0.0] * (UPDATE + 1)
    if not used:
        return column
    mesh, zero, trainer = standard.mesh, standard.zero, settings.trainer
    names = {standard.data, standard.context, standard.expert} - {standard.tensor}
    names -= {standard.expert} if kind.is_expert else set()
    copies = tuple(mesh.axis(name) for name in mesh.shape if name in names)
    others = (mesh.axis(standard.replicate),) if standard.replicate else ()
    if not zero:
        copies, others = (), (*others, *copies)

    def sending(collective: str, axes: tuple[Axis, ...], size: float) -> float:
        sent = size * (1 - 1 / ways(axes)) * (2 if collective == "all_reduce" else 1)
        return collective_seconds(collective, axes, mesh, settings.hardware, sent) if axes else 0

    shard, is_trained = -(-used // ways(copies)), kind.is_trained and settings.training
    accumulates = standard.microbatches > 1
    kept_sharded = zero >= 2 and not (standard.pipeline and accumulates)
    elements = (shard if zero == 3 else used, used, (shard if kept_sharded else used), shard)
    costs = element_costs(
        settings, kind.dtype, elements if is_trained else (*elements[:2], 0, 0), accumulates
    )
    keeps = bool(trainer.keeps_gathered_weights and standard.pipeline)
    column[KEPT] = costs.params + costs.grads + costs.optimizer + costs.gathered * keeps
    column[GATHERED], column[UNREDUCED] = costs.gathered * (not keeps), costs.unreduced
    gather = sending("all_gather", copies, used * kind.dtype.itemsize)
    column[GATHER] = gather * (zero == 3)
    if is_trained:
        size = used * gradient_itemsize(settings, kind.dtype)
        whole = zero == 1 and trainer.all_reduces_under_zero_1
        scatter = sending("all_reduce" if whole else "reduce_scatter", copies, size)
        column[REDUCE_EACH if costs.unreduced else REDUCE_LAST] = scatter
        column[REDUCE_LAST] += sending("all_reduce", others, size / ways(copies))
        column[ACCUMULATE], column[UPDATE] = costs.accumulation, costs.update + gather * (zero < 3)
        column[KEPT] += trainer.bucket_copy_bytes * elements[0] * bool(copies or others)
    return column


class Prediction:
    """A plan whose stages start at the units `starts`, with `figures` for each unit."""

    def __init__(
        self,
        standard: StandardPlan,
        starts: Sequence[int],
        figures: Figures,
        weights: Figures,
        settings: Settings,
    ) -> None:
        self.standard, self.starts, self.settings = standard, (0, *starts), settings
        self.figures, self.weights = figures, weights
        ranks, virtual = standard.degree("pipeline"), standard.virtual_stages
        count, name = standard.microbatches, standard.schedule
        size = round_size(count, ranks) if virtual > 1 else ranks
        self.schedule = Schedule(name, ranks, virtual, count, size, settings.training)
        self._firsts = np.array(self.starts)
        self._gathers_once = settings.trainer.keeps_gathered_weights and ranks > 1

    def _by_stage(self, rows: Figures) -> Figures:
        return np.add.reduceat(rows, self._firsts, axis=-1)

    def _by_rank(self, stages: Figures) -> Figures:
        return stages.reshape(-1, self.schedule.ranks).sum(axis=0)

    @functools.cached_property
    def memory(self) -> float:
        schedule, weights, firsts = self.schedule, self.weights, self._firsts
        saved = self._by_stage(self.figures[SAVED])
        # Backward has freed what the later units of a stage saved.
        so_far = np.cumsum(self.figures[SAVED])
        peaks = np.maximum.reduceat(self.figures[TEMPORARY] + so_far, firsts)
        temporary = peaks - np.cumsum(saved)
        enough = min(schedule.microbatches, 3 * schedule.round)
        if schedule.name != "gpipe":
            schedule = dataclasses.replace(schedule, microbatches=enough)
        held, running = _held(schedule)
        shape = (-1, schedule.ranks)
        levels = np.einsum("rtv,vr->rt", held, saved.reshape(shape))
        levels += temporary.reshape(shape).T[:, running]
        buffers = np.maximum.reduceat(weights[GATHERED : UNREDUCED + 1], firsts, axis=1)
        gathered, unreduced = buffers.reshape(2, -1, schedule.ranks).max(axis=1)
        if schedule.ranks == 1 and len(firsts) == 1 and gathered[0]:
            gathered = np.sort(weights[GATHERED])[-2:].sum(keepdims=True) / 2
        fixed = self._by_rank(self._by_stage(weights[KEPT])) + 2 * gathered + unreduced
        return float((fixed + levels.max(axis=1)).max())

    @functools.cached_property
    def _passes(self) -> tuple[Figures, Figures, Figures]:
        """Seconds of each stage's forward pass, backward pass and weight gradients."""
        figures, weights, trainer = self.figures, self.weights, self.settings.trainer
        gather = weights[GATHER] * (not self._gathers_once)
        reduce, slowing = weights[REDUCE_EACH], trainer.interference
        first, last = self._firsts, np.append(self._firsts[1:], len(gather)) - 1
        # A unit runs while the next one's weights are gathered, and the last one's are reduced.
        after, before = np.append(gather[1:], 0), np.append(0, gather[:-1])
        reduced = np.append(reduce[1:], 0)
        after[last], before[first], reduced[last] = 0, 0, 0
        forward = np.maximum(figures[FORWARDS] + slowing * after, after)
        backward = np.maximum(figures[BACKWARDS] + slowing * (before + reduce), before + reduced)
        stages = self._by_stage(
            np.stack([forward, backward + weights[ACCUMULATE], *figures[WEIGHT_GRADIENTS:SAVED]])
        )
        forward = np.maximum(stages[FORWARDS], stages[HOST_FORWARDS]) + gather[first]
        backward = np.maximum(stages[BACKWARDS], stages[HOST_BACKWARDS])
        backward += gather[last] + (1 - slowing) * reduce[first]
        apart = stages[WEIGHT_GRADIENTS] + self._by_stage(weights[ACCUMULATE])
        apart *= self.schedule.splits_backward
        return forward, (backward - apart) * self.settings.training, apart

    @functools.cached_property
    def _sends(self) -> Figures:
        """Seconds in which each stage gets its input."""
        standard, sizes = self.standard, self.figures[RECEIVED, self._firsts]
        if not standard.pipeline:
            return 0 * sizes
        if self.settings.trainer.scatters_sends and not standard.sequence:
            sizes = sizes / standard.degree("tensor")
        where = (standard.mesh.axis(standard.pipeline),), standard.mesh, self.settings.hardware
        seconds = {size: collective_seconds("send", *where, size) for size in set(sizes.tolist())}
        return np.array([0, *map(seconds.__getitem__, sizes.tolist()[1:])])

    @functools.cached_property
    def least_seconds(self) -> float:
        """Give the time if no rank waits once it has started: exact without a pipeline."""
        schedule, weights, trainer = self.schedule, self.weights, self.settings.trainer
        (forward, backward, apart), ranks = self._passes, schedule.ranks
        once = self._by_stage(weights[REDUCE_LAST] + weights[GATHER] * self._gathers_once)
        slowing = trainer.interference if trainer.overlaps_gradients else 1
        busy = self._by_rank(schedule.microbatches * (forward + backward + apart) + slowing * once)
        way = (forward + backward * (not schedule.splits_backward))[:ranks]
        waiting = np.cumsum(way + (2 - schedule.splits_backward) * self._sends[:ranks]) - way
        # The first stage's last reductions outlast its backward pass.
        own = slice(0, self.starts[1] if ranks > 1 else None)
        reductions, passes = weights[REDUCE_LAST, own], self.figures[BACKWARDS, own]
        late = (np.cumsum(reductions) - np.cumsum(passes) + passes).max()
        late = max(0, late - slowing * reductions.sum()) * (not schedule.splits_backward)
        update = self._by_rank(self._by_stage(weights[UPDATE])).max()
        return float((busy + waiting).max() + late + update)

    def simulation(self) -> Simulation:
        """Run the schedule, with a task for each unit in place of one for each call."""
        schedule, weights, trainer = self.schedule, self.weights, self.settings.trainer
        step, sends = TrainingStep(schedule), [*self._sends.tolist(), 0]
        step.reductions = [[] for _ in range(schedule.ranks)]
        updates = self._by_rank(self._by_stage(weights[UPDATE])).tolist()
        step.updates = [[Task("update", seconds)] for seconds in updates]
        ends = (*self.starts[1:], weights.shape[1])

        def sending(seconds: float) -> Task:
            return Task("send", seconds, stream=PIPELINE, blocks=not trainer.overlaps_sends)

        for stage, times in enumerate(zip(*(row.tolist() for row in self._passes), strict=True)):
            forward, backward, apart = times
            units = slice(self.starts[stage], ends[stage])
            gathers = weights[GATHER, units] * self._gathers_once
            waited = gathers[0] + trainer.interference * gathers[1:].sum()
            first = Task("gather", float(max(waited, gathers.sum() - forward)), when=When.FIRST)
            step.passes[FORWARD, stage] = [first, Task("", forward), sending(sends[stage + 1])]
            if not schedule.training:
                continue
            tasks, shares = [], self.figures[BACKWARDS, units][::-1] + 1e-15
            shares *= (apart if schedule.splits_backward else backward) / shares.sum()
            reductions = weights[REDUCE_LAST, units][::-1].tolist()
            for share, last in zip(shares.tolist(), reductions, strict=True):
                tasks.append(Task("", share))
                if last and trainer.overlaps_gradients:
                    tasks.append(Task("", last, stream=WEIGHTS, blocks=False, when=When.LAST))
                elif last:
                    step.reductions[stage % schedule.ranks].append(Task("", last))
            if schedule.splits_backward:
                step.passes[WEIGHT_GRADIENT, stage], tasks = tasks, [Task("", backward)]
            step.passes[BACKWARD, stage] = [*tasks, sending(sends[stage])]
        return Simulation(step, trainer.interference)


@functools.lru_cache(maxsize=256)
def _held(schedule: Schedule) -> tuple[Figures, NDArray[np.int64]]:
    """Count the microbatches that each rank holds for each of its stages, in each backward pass.

    The second result says to which of a rank's stages each of those passes belongs.
    """
    virtual, count = schedule.virtual_stages, schedule.microbatches
    if not schedule.training:
        return np.zeros((schedule.ranks, virtual, virtual)), np.arange(virtual)
    if schedule.name == "gpipe":
        return np.full((schedule.ranks, 1, virtual), float(count)), np.array([virtual - 1])
    rounds = (min(schedule.round, count - first) for first in range(0, count, schedule.round))
    forwards = np.concatenate([np.repeat(np.arange(virtual), size) for size in rounds])
    started = np.cumsum(np.eye(virtual + 1)[np.append(virtual, forwards), :virtual], axis=0)
    index, ranks = np.arange(len(forwards)), np.arange(schedule.ranks)[:, None]
    warmups = np.array([[schedule.warmup(rank)] for rank in range(schedule.ranks)])
    freed = np.maximum(index - ranks * schedule.splits_backward, 0)
    held = started[np.minimum(warmups + index + 1, len(forwards))] - started[freed][..., ::-1]
    return held, virtual - 1 - forwards
