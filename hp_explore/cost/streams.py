"""The simulation of one pass: the host issues its tasks in order, and the streams run them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from hp_explore.cost.tasks import COMPUTE, PIPELINE, Task, When


@dataclass(eq=False, slots=True)
class PassTimes:
    """Times from the start of a pass."""

    seconds: float = 0  # Until the rank can start another.
    communication: float = 0  # The part of that in which collectives hold up the computation.
    host: float = 0  # The part in which the device waits for the host to issue its next task.
    sent: float = 0  # When the neighbouring stage has the result.
    spans: list[tuple[float, Task]] = field(default_factory=list)
    # Reductions that go on after the pass has ended, each with when its gradients are ready.
    deferred: list[tuple[float, Task]] = field(default_factory=list)

    @property
    def compute(self) -> float:
        return self.seconds - self.communication


def run_pass(
    tasks: Sequence[Task],
    interference: float,
    is_first: bool = True,
    is_last: bool = True,
    with_host: bool = True,
) -> PassTimes:
    """Simulate a pass for a microbatch. The host starts level with the device, and runs ahead."""
    times = PassTimes()
    skipped = {When.FIRST: not is_first, When.LAST: not is_last}
    now = issued = slowed = 0.0
    free: dict[str, float] = defaultdict(float)
    ends: dict[Task, float] = {}
    for task in tasks:
        if task.when is not When.EVERY and skipped[task.when]:
            continue
        if task.waits_for and (end := ends.get(task.waits_for, 0)) > now:
            times.communication += end - now
            now = end
        if issued > now and task.seconds:
            times.host += issued - now
            times.spans.append((now, Task("waiting for the host", issued - now)))
            now = issued
        issued += task.host_seconds * with_host
        if task.stream == COMPUTE:
            times.spans.append((now, task))
            now += task.seconds
            continue
        if task.when is When.LAST:
            times.deferred.append((now, task))
        else:
            times.spans.append((start := max(now, free[task.stream]), task))
            free[task.stream] = ends[task] = start + task.seconds
        if task.blocks:
            times.communication += free[task.stream] - now
            now = free[task.stream]
        elif task.when is When.LAST:  # It slows what follows, but not the send.
            slowed += interference * task.seconds
        elif task.stream != PIPELINE:
            times.communication += interference * task.seconds
            now += interference * task.seconds
    sent = free.pop(PIPELINE, 0)
    times.seconds = max([now + slowed, *free.values()])
    times.communication += times.seconds - now
    times.sent = max(sent, now)
    return times
