"""A step as a timeline: estimated, and after a run measured too."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from markupsafe import Markup

from hp_explore.cost import Event
from hp_explore.layout import Mesh
from hp_explore.targets.job import Timing
from hp_explore.views.markup import table
from hp_explore.views.palette import HUES, NEUTRAL
from hp_explore.views.words import counted, seconds_text
from hp_explore.views.workbench.charts import Figure, axis_colour, figure, plain, unit_for

_PHASE_COLOURS = {"forward": HUES[4], "backward": HUES[0], "optimizer": NEUTRAL}


class Span(NamedTuple):
    """A stretch of a stage's time. Without `axes` it is computation."""

    name: str
    phase: str
    axes: str
    module: str
    stage: int
    start: float
    seconds: float

    @property
    def heading(self) -> str:
        return (
            f"{self.name.partition(' ')[0]} over {self.axes}"
            if self.axes
            else f"{self.phase} compute"
        )


def estimated_spans(events: Iterable[Event]) -> list[Span]:
    return [
        Span(
            event.kind.replace("_", "-") if event.collective else event.name,
            event.phase,
            ", ".join(event.collective.axes) if event.collective else "",
            event.module,
            event.stage,
            event.start,
            event.seconds,
        )
        for event in events
    ]


def measured_spans(timings: Sequence[Timing]) -> list[Span]:
    """One after the other. A pass that was timed as a whole stands for its calls, if none was."""
    by_call = {timing.phase for timing in timings if timing.kind == "call"}
    spans = []
    for timing in timings:
        seconds = timing.seconds
        if timing.kind == "pass":
            if timing.phase in by_call:
                continue
            seconds -= sum(t.seconds for t in timings if t.axes and t.phase == timing.phase)
        name = timing.kind.replace("_", "-") if timing.axes else timing.name
        spans.append(
            Span(name, timing.phase, ", ".join(timing.axes), timing.module, 0, 0, max(seconds, 0))
        )
    return end_to_end(sorted(spans, key=lambda span: span.phase != "forward"))


def end_to_end(spans: Sequence[Span]) -> list[Span]:
    starts = itertools.accumulate((span.seconds for span in spans), initial=0.0)
    return [span._replace(start=start, stage=0) for span, start in zip(spans, starts, strict=False)]


def _merged(spans: Sequence[Span], by_module: bool) -> Iterator[Span]:
    """Calls that follow each other are one bar: a model has too many to draw."""

    def kind(span: Span) -> object:
        return span if span.axes else (span.stage, span.phase, by_module and span.module)

    for _, group in itertools.groupby(sorted(spans, key=lambda span: span.stage), kind):
        run = list(group)
        longest = max(run, key=lambda span: span.seconds)
        name = longest.name + (f" and {counted(len(run) - 1, 'other call')}" if run[1:] else "")
        yield longest._replace(name=name, start=run[0].start, seconds=sum(s.seconds for s in run))


def timeline_figure(spans: Sequence[Span], mesh: Mesh, *, by_module: bool = False) -> Figure:
    """A lane for computation and one for each axis; in a pipeline, one for each stage."""
    staged = any(span.stage for span in spans)
    unit, suffix = unit_for(max(span.start + span.seconds for span in spans), seconds_text)

    def lane(span: Span) -> str:
        return f"stage {span.stage}" if staged else span.axes or "compute"

    kinds: dict[tuple[str, str], list[Span]] = defaultdict(list)
    for span in _merged(spans, by_module):
        kinds[span.axes, "" if span.axes else span.phase].append(span)
    ordered = sorted(kinds, key=lambda kind: kind[0])
    lanes = list(dict.fromkeys(lane(span) for kind in ordered for span in kinds[kind]))
    traces = []
    for axes, phase in ordered:
        bars = kinds[axes, phase]
        traces.append(
            {
                "type": "bar",
                "orientation": "h",
                "name": phase or f"collectives over {plain(axes)}",
                "marker": {"color": _PHASE_COLOURS[phase] if phase else axis_colour(mesh, axes)},
                "y": [lanes.index(lane(span)) for span in bars],
                "base": [round(span.start / unit, 5) for span in bars],
                "x": [round(span.seconds / unit, 5) for span in bars],
                "customdata": [span.module for span in bars],
                "hovertext": [
                    f"{plain(span.name)}, {span.phase}: {seconds_text(span.seconds)}<br>{plain(span.module)}"
                    for span in bars
                ],
                "hoverinfo": "text",
            }
        )
    return figure(
        traces,
        height=78 + max(22, 34 - len(lanes)) * max(len(lanes), 2),
        barmode="overlay",
        bargap=0.25,
        hovermode="closest",
        uirevision=f"{len(spans)} {spans[-1].start}",
        xaxis={"ticksuffix": suffix},
        yaxis={
            "tickvals": list(range(len(lanes))),
            "ticktext": [f"{plain(name)} " for name in lanes],
            "range": [len(lanes) - 0.5, -0.5],
            "showgrid": False,
            "zeroline": False,
            "fixedrange": True,
        },
    )


def beside_html(
    estimated: Sequence[Span], measured: Sequence[Span], titles: Sequence[str]
) -> Markup:
    """Seconds by kind of work, in both."""
    sides: list[dict[str, float]] = [defaultdict(float), defaultdict(float)]
    for totals, spans in zip(sides, (estimated, measured), strict=True):
        for span in spans:
            totals[span.heading] += span.seconds
    rows = [
        (heading, *(seconds_text(side[heading]) if heading in side else "–" for side in sides))
        for heading in Counter(sides[0]) | Counter(sides[1])
    ]
    return table(("", *titles), rows)
