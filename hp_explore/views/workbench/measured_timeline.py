"""What a run measured, as a timeline and beside its estimate."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from markupsafe import Markup

from hp_explore.layout import Mesh
from hp_explore.views.html.markup import table
from hp_explore.views.html.words import counted, seconds_text
from hp_explore.views.workbench.charts import Figure, axis_colour, figure, plain, unit_for
from hp_explore.views.workbench.timeline import COLOURS

if TYPE_CHECKING:
    from hp_explore.targets.job import Timing

_LANE_HEIGHT = 30


class TimeSpan(NamedTuple):
    """An interval of a run's time. Without `axes` it is computation."""

    name: str
    phase: str
    axes: str
    module: str
    start: float
    seconds: float
    estimate: float = 0  # Where `seconds` were measured.

    @property
    def heading(self) -> str:
        return f"{self.name} over {self.axes}" if self.axes else f"{self.phase} compute"


def measured_spans(timings: Sequence["Timing"]) -> list[TimeSpan]:
    """A run's timings, end to end. Where only a pass was timed, compute is what is left of it."""
    by_call = {timing.phase for timing in timings if timing.kind == "call"}
    spans = []
    for timing in timings:
        seconds, estimate = timing.seconds, timing.estimate or 0
        if timing.kind == "pass":
            if timing.phase in by_call:
                continue
            within = [each for each in timings if each.axes and each.phase == timing.phase]
            seconds = max(0, seconds - sum(each.seconds for each in within))
            estimate = max(0, estimate - sum(each.estimate or 0 for each in within))
        name = timing.kind.replace("_", "-") if timing.axes else timing.name
        axes = ", ".join(timing.axes)
        spans.append(TimeSpan(name, timing.phase, axes, timing.module, 0, seconds, estimate))
    return end_to_end(sorted(spans, key=lambda span: span.phase != "forward"))


def end_to_end(spans: Sequence[TimeSpan]) -> list[TimeSpan]:
    starts = itertools.accumulate((span.seconds for span in spans), initial=0.0)
    return [span._replace(start=start) for span, start in zip(spans, starts, strict=False)]


def _merged(spans: Sequence[TimeSpan], by_module: bool) -> Iterator[TimeSpan]:
    """The spans with consecutive calls merged into one, since a model has too many to draw."""

    def kind(span: TimeSpan) -> object:
        return span if span.axes else (span.phase, by_module and span.module)

    for _, group in itertools.groupby(spans, kind):
        run = list(group)
        longest = max(run, key=lambda span: span.seconds)
        name = longest.name + (f" and {counted(len(run) - 1, 'other call')}" if run[1:] else "")
        yield longest._replace(name=name, start=run[0].start, seconds=sum(s.seconds for s in run))


def measured_figure(spans: Sequence[TimeSpan], mesh: Mesh, *, by_module: bool = False) -> Figure:
    """A lane for computation and one for each axis."""
    end = max(span.start + span.seconds for span in spans)
    unit, suffix = unit_for(end, seconds_text)

    def at(span: TimeSpan, share: float) -> float:
        return round((span.start + share * span.seconds) / unit, 5)

    def lane(span: TimeSpan) -> str:
        return span.axes or "compute"

    kinds: dict[tuple[str, str], list[TimeSpan]] = defaultdict(list)
    for span in _merged(spans, by_module):
        kinds[span.axes, "" if span.axes else span.phase].append(span)
    ordered = sorted(kinds, key=lambda kind: kind[0])
    lanes = list(dict.fromkeys(lane(span) for kind in ordered for span in kinds[kind]))
    # Thick lines, since plotly would widen each of a thousand thin bars to a whole pixel.
    lines = [
        {
            "type": "scatter",
            "mode": "lines",
            "name": phase or f"collectives over {plain(axes)}",
            "line": {
                "color": COLOURS[phase] if phase else axis_colour(mesh, axes),
                "width": _LANE_HEIGHT - 8,
                "simplify": False,
            },
            "x": [x for span in kinds[axes, phase] for x in (at(span, 0), at(span, 1), None)],
            "y": [lanes.index(lane(span)) for span in kinds[axes, phase] for _ in range(3)],
            "hoverinfo": "skip",
        }
        for axes, phase in ordered
    ]
    bars = [span for kind in ordered for span in kinds[kind]]
    middles = {
        "type": "scatter",
        "mode": "none",
        "showlegend": False,
        "x": [at(span, 0.5) for span in bars],
        "y": [lanes.index(lane(span)) for span in bars],
        "customdata": [span.module for span in bars],
        "hovertext": [
            f"{plain(span.name)}, {span.phase}: {seconds_text(span.seconds)}"
            f"<br>{plain(span.module)}"
            for span in bars
        ],
        "hoverinfo": "text",
    }
    return figure(
        [*lines, middles],
        height=84 + _LANE_HEIGHT * max(len(lanes), 2),
        hovermode="closest",
        hoverdistance=200,
        uirevision=f"{len(spans)} {end}",
        xaxis={"ticksuffix": suffix, "range": [0, 1.005 * end / unit]},
        yaxis={
            "tickvals": list(range(len(lanes))),
            "ticktext": [f"{plain(name)} " for name in lanes],
            "range": [len(lanes) - 0.5, -0.5],
            "showgrid": False,
            "zeroline": False,
            "fixedrange": True,
        },
    )


def beside_html(measured: Sequence[TimeSpan], device: str, hardware: str) -> Markup:
    """Each kind of work, with its estimate for the very sizes that ran."""
    kinds: dict[str, list[TimeSpan]] = defaultdict(list)
    for span in measured:
        kinds[span.heading].append(span)
    rows = [
        (
            heading,
            seconds_text(sum(span.seconds for span in spans)),
            seconds_text(sum(span.estimate for span in spans)),
        )
        for heading, spans in kinds.items()
    ]
    return table(("", f"measured on {device}", f"estimated for {hardware}"), rows)
