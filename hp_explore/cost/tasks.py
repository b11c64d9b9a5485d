"""Tasks: the kernels and collectives of a training step, each on its stream."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from hp_explore.inference.steps import Collective, Step
from hp_explore.schedule.orders import Schedule

# The streams: kernels, collectives on activations, those on weights and their gradients, and sends.
COMPUTE, ACTIVATIONS, WEIGHTS, PIPELINE = STREAMS = (
    "compute",
    "activations",
    "weights",
    "pipeline",
)


class When(enum.Enum):
    """For which microbatches a task runs."""

    EVERY = enum.auto()
    FIRST = enum.auto()
    LAST = enum.auto()


class Message(NamedTuple):
    """A listed collective as the trainer sends it, once."""

    collective: Collective
    kind: str
    bytes: float


@dataclass(eq=False, slots=True)
class Task:
    name: str
    seconds: float
    host_seconds: float = 0
    module: str = ""
    step: Step | None = None
    stream: str = COMPUTE
    messages: tuple[Message, ...] = ()  # Several, for a bucket.
    blocks: bool = True  # Whether the computation waits for it at once.
    waits_for: Task | None = None
    when: When = When.EVERY


@dataclass(eq=False)
class TrainingStep:
    """The task graph. Tasks run in order within a pass, and passes as `schedule` orders them."""

    schedule: Schedule
    passes: dict[tuple[str, int], list[Task]] = field(default_factory=dict)  # By kind and stage.
    reductions: list[list[Task]] = field(default_factory=list)  # By rank, after its last pass.
    updates: list[list[Task]] = field(default_factory=list)  # By rank, once all have reduced.

    def with_counts(self) -> Iterable[tuple[Task, int]]:
        """Yield each task with the number of times that it runs in a step."""
        for tasks in self.passes.values():
            for task in tasks:
                yield task, self.schedule.microbatches if task.when is When.EVERY else 1
        # Stages that share a weight share its all-reduce.
        once = (task for tasks in (*self.reductions, *self.updates) for task in tasks)
        yield from ((task, 1) for task in dict.fromkeys(once))
