"""The order in which each pipeline rank runs its passes, under each schedule. Loads no torch."""

import functools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from hp_explore.plan import Plan
from hp_explore.plan.pipeline import round_size

FORWARD, BACKWARD, WEIGHT_GRADIENT = "forward", "backward", "weight gradient"


class Pass(NamedTuple):
    """One stage's work on one microbatch. Stages are numbered along the model."""

    kind: str
    stage: int
    microbatch: int


Sender = tuple[str, int, int] | None  # Equal to a `Pass`, and quicker to make.


@dataclass(frozen=True)
class Schedule:
    """Stage `s` runs on rank `s % ranks`. A plan without a pipeline has one rank and one stage."""

    name: str
    ranks: int
    virtual_stages: int  # On each rank.
    microbatches: int
    round: int  # How many microbatches pass through one of a rank's stages before it takes another.
    training: bool = True

    @property
    def stages(self) -> int:
        return self.ranks * self.virtual_stages

    @property
    def splits_backward(self) -> bool:
        """Whether weight gradients are passes of their own, which can wait and fill the bubble."""
        return self.name == "zero_bubble"

    def stages_of(self, rank: int) -> range:
        return range(rank, self.stages, self.ranks)

    def order(self, rank: int) -> Iterator[Pass]:
        """Yield the rank's passes: forwards to warm up, then a forward for each backward.

        Under zero-bubble, rank `r` also puts off each weight gradient for `r` backward passes,
        which is ZB-H1 of Qi et al. 2023.
        """
        forwards, backwards = self._passes(FORWARD, rank), self._passes(BACKWARD, rank)
        if not self.training:
            yield from forwards
            return
        warmup = self.warmup(rank)
        yield from forwards[:warmup]
        postponed: deque[Pass] = deque()
        for index, backward in enumerate(backwards, warmup):
            yield from forwards[index : index + 1]
            yield backward
            if self.splits_backward:
                postponed.append(backward._replace(kind=WEIGHT_GRADIENT))
                if len(postponed) > rank:
                    yield postponed.popleft()
        yield from postponed

    def in_sequence(self) -> Iterator[tuple[int, Pass, Sender]]:
        """Yield each pass with its rank, and with the earlier pass that sends it its input."""
        queues = [list(self.order(rank))[::-1] for rank in range(self.ranks)]
        senders = {FORWARD: -1, BACKWARD: 1, WEIGHT_GRADIENT: self.stages}  # Stages away.
        stages, done = range(self.stages), set[Sender]([None])
        while any(queues):
            before = len(done)
            for rank, queue in enumerate(queues):
                while queue:
                    kind, stage, microbatch = queue[-1]
                    stage += senders[kind]
                    if (
                        sender := (kind, stage, microbatch) if stage in stages else None
                    ) not in done:
                        break
                    done.add(queue[-1])
                    yield rank, queue.pop(), sender
            assert len(done) > before, f"{self} deadlocks"

    def _passes(self, kind: str, rank: int) -> list[Pass]:
        stages = self.stages_of(rank)[:: 1 if kind == FORWARD else -1]
        return [
            Pass(kind, stage, microbatch)
            for first in range(0, self.microbatches, self.round)
            for stage in stages
            for microbatch in range(first, min(first + self.round, self.microbatches))
        ]

    def warmup(self, rank: int) -> int:
        """Count the forward passes that a rank runs before its steady state."""
        if self.name == "gpipe":
            return self.microbatches * self.virtual_stages
        later_ranks = (self.ranks - 1 - rank) * (2 if self.name == "interleaved" else 1)
        return (self.virtual_stages - 1) * self.round + later_ranks


@functools.lru_cache(maxsize=16)
def sequence_of(schedule: Schedule) -> tuple[tuple[int, Pass, Sender], ...]:
    """`Schedule.in_sequence`, kept: a search runs the same schedule with many times."""
    return tuple(schedule.in_sequence())


def schedule_of(plan: Plan, training: bool = True) -> Schedule:
    if (pipeline := plan.pipeline) is None:
        return Schedule("1f1b", 1, 1, plan.microbatches, 1, training)
    ranks = plan.mesh.shape[pipeline.axis]
    virtual = (len(pipeline.starts) + 1) // ranks
    size = round_size(plan.microbatches, ranks) if virtual > 1 else ranks
    return Schedule(pipeline.schedule, ranks, virtual, plan.microbatches, size, training)


def equal_stages_bubble(ranks: int, microbatches: int) -> float:
    """Give the bubble of 1F1B on equal stages, as a share of a stage's work."""
    return (ranks - 1) / microbatches
