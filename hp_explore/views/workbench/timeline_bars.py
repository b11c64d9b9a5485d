"""Which bars a timeline has. Their number is bounded, and a caption says what is left out."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from hp_explore.cost import Cost, Event
from hp_explore.cost.tasks import COMPUTE
from hp_explore.errors import PlanError
from hp_explore.graph.gc_pause import collector_paused
from hp_explore.plan.layer_numbers import around_layer
from hp_explore.schedule.orders import BACKWARD, FORWARD, WEIGHT_GRADIENT
from hp_explore.views.html.words import counted, seconds_text

UPDATE, RECOMPUTED, HOST = "update", "recomputed", "waiting for the host"
Window = tuple[float, float]

MOST_PASSES = 400_000  # Of all stages. Each is simulated, whether or not it is drawn.
_MOST_STAGES = 16
_MOST_CALLS = 80_000
_MOST_BARS = 6_000  # Of calls, and again of collectives.
_PASSES_IN_A_WINDOW = 24, 256  # The least and the most, on one stage.
_PASSES_ALWAYS_DRAWN = 200


class Bar(NamedTuple):
    stage: int
    stream: str
    kind: str  # What it is coloured by: a kind of work, or a collective's stream.
    start: float
    end: float
    name: str
    module: str = ""
    microbatch: int | None = None
    virtual_stage: int = 0


class TimelineBars(NamedTuple):
    windows: list[Window]  # The parts of the step that are drawn, side by side.
    stages: list[int]
    bars: list[Bar]
    labelled: list[tuple[Bar, str]]  # Passes with their microbatches' numbers, or modules by name.
    captions: list[str]


def check_size(cost: Cost) -> None:
    step = cost.simulation.step
    if (passes := len(step.passes) * step.schedule.microbatches) > MOST_PASSES:
        raise PlanError(
            f"This step has {passes:,} forward and backward passes, and a timeline holds at most "
            f"{MOST_PASSES:,}. Use fewer microbatches to see it."
        )


@collector_paused()
def step_bars(cost: Cost) -> TimelineBars:
    """The full step or, with very many microbatches, its start and its end."""
    check_size(cost)
    step, schedule = cost.simulation.step, cost.simulation.schedule
    passes = len(step.passes) // schedule.ranks * schedule.microbatches
    least, most = _PASSES_IN_A_WINDOW
    in_window = min(max(least, 2 * schedule.stages), most)
    windows, captions = [(0.0, cost.seconds)], []
    if schedule.microbatches > 1:
        paler = ", and later virtual stages are paler" * (schedule.virtual_stages > 1)
        captions.append(f"Numbers are microbatches{paler}.")
    if passes > max(2 * in_window, _PASSES_ALWAYS_DRAWN):
        reach = cost.seconds * in_window / passes
        # The last window also has the reductions and the update, however long those take.
        scale, runs = cost.full_timeline.scale, cost.full_timeline.runs
        resumes = max(reach, scale * max(run.computed for run in runs) - reach)
        windows = [(0.0, reach), (resumes, cost.seconds)]
        captions.append(
            f"Of {counted(schedule.microbatches, 'microbatch', 'microbatches')}, only the start "
            f"and the end are drawn: {seconds_text(resumes - reach)} between them are left out."
        )
    stages = list(range(schedule.ranks))
    if len(stages) > _MOST_STAGES:
        stages = stages[: _MOST_STAGES // 2] + stages[-_MOST_STAGES // 2 :]
        captions.append(
            f"Stages {_MOST_STAGES // 2} to {stages[_MOST_STAGES // 2] - 1} are left out."
        )
    return _bars(cost, windows, stages, captions, by_module=False)


def layer_bars(cost: Cost, name: str, is_inside: Callable[[str], bool]) -> TimelineBars:
    """One layer's forward and backward for the last microbatch, with all that runs beside them."""
    check_size(cost)
    last = cost.simulation.schedule.microbatches - 1
    part = cost.full_timeline.only(lambda work, start, end: work.microbatch == last)
    own = [e for e in part.events(True) if e.stream == COMPUTE and is_inside(e.module)]
    windows = []
    is_apart = cost.simulation.schedule.splits_backward
    for kinds in ((FORWARD,), (RECOMPUTED, BACKWARD), (WEIGHT_GRADIENT,)):
        if events := [event for event in own if _kind(event, is_apart) in kinds]:
            ends = (event.start + event.seconds for event in events)
            windows.append((min(event.start for event in events), max(ends)))
    caption = f"The forward{' and the backward' * cost.training} of {name}"
    caption += f", for microbatch {last + 1:,}." if last else "."
    return _bars(cost, windows, sorted({e.stage for e in own}), [caption], by_module=True)


def _bars(
    cost: Cost, windows: list[Window], stages: list[int], captions: list[str], by_module: bool
) -> TimelineBars:
    ranks = cost.simulation.schedule.ranks

    def is_shown(stage: int, start: float, end: float) -> bool:
        return stage in stages and any(start < to and end > since for since, to in windows)

    def shown(events: Iterable[Event]) -> list[Event]:
        return [
            each for each in events if is_shown(each.stage, each.start, each.start + each.seconds)
        ]

    part = cost.full_timeline.only(lambda work, *times: is_shown(work.stage % ranks, *times))
    summed = shown(part.events(False))
    calls = shown(part.events(True)) if part.call_count <= _MOST_CALLS else []
    passes = [_bar(event) for event in summed if event.stream == COMPUTE]
    work = list(_merged(calls, by_module)) if by_module or ranks == 1 else []
    if work and len(work) <= _MOST_BARS:
        captions.append("A gap in the computation is time lost to a collective.")
    else:
        work = passes
        captions.append(
            "A pass includes the collectives that it waits for"
            + (", and a gap between passes is the bubble." if ranks > 1 else ".")
        )
    sent = [event for event in calls if event.stream != COMPUTE]
    if not calls or len(sent) > _MOST_BARS:
        sent = [event for event in summed if event.stream != COMPUTE]
        captions += ["The collectives of a pass are added up into one bar."] * bool(sent)
    if by_module:
        labelled = [(bar, bar.module.rpartition(".")[2]) for bar in work]
    else:
        numbered = passes if cost.simulation.schedule.microbatches > 1 else []
        labelled = [
            (bar, str(bar.microbatch + 1)) for bar in numbered if bar.microbatch is not None
        ]
    return TimelineBars(windows, stages, [*work, *map(_bar, sent)], labelled, captions)


def _kind(event: Event, tells_gradients_apart: bool) -> str:
    if event.stream != COMPUTE:
        return event.stream
    if event.name in (HOST, WEIGHT_GRADIENT):
        return event.name
    if event.name.endswith(", again"):
        return RECOMPUTED
    if tells_gradients_apart and event.name.endswith(WEIGHT_GRADIENT):
        return WEIGHT_GRADIENT
    return UPDATE if event.phase == "optimizer" else event.phase


def _bar(event: Event, by_module: bool = False) -> Bar:
    return Bar(
        event.stage,
        event.stream,
        _kind(event, by_module),
        event.start,
        event.start + event.seconds,
        event.name.replace("_", "-", 2) if event.collective else event.name,
        event.module,
        event.microbatch,
        event.virtual_stage,
    )


def _merged(events: Sequence[Event], by_module: bool) -> Iterator[Bar]:
    """The calls, with those of one layer or module as one bar where nothing comes between them."""
    bars = [_bar(event, by_module) for event in events if event.stream == COMPUTE]
    gaps = (b.start - a.end > 1e-9 for a, b in itertools.pairwise([*bars[:1], *bars]))

    def key(numbered: tuple[Bar, int]) -> object:
        bar, gaps_before = numbered
        owner = bar.module if by_module else (around_layer(bar.module) or ())[:2]
        return bar.stage, bar.kind, bar.microbatch, owner, gaps_before

    for _, group in itertools.groupby(zip(bars, itertools.accumulate(gaps), strict=True), key):
        run = [bar for bar, _ in group]
        longest = max(run, key=lambda bar: bar.end - bar.start)
        others = f" and {counted(len(run) - 1, 'other call')}" if run[1:] else ""
        yield longest._replace(name=longest.name + others, start=run[0].start, end=run[-1].end)
