"""The estimated step as a plotly figure: a row for each stage and stream, and memory beneath."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from hp_explore.cost import Cost
from hp_explore.cost.tasks import ACTIVATIONS, COMPUTE, PIPELINE, STREAMS, WEIGHTS
from hp_explore.graph.gc_pause import collector_paused
from hp_explore.schedule.orders import BACKWARD, FORWARD, WEIGHT_GRADIENT
from hp_explore.views.html.markup import Child, chart, note
from hp_explore.views.html.palette import HUES, NEUTRAL, WRONG, ink_on, shaded
from hp_explore.views.html.words import bytes_text, seconds_text
from hp_explore.views.workbench.charts import Figure, figure, plain, unit_for
from hp_explore.views.workbench.timeline_bars import (
    HOST,
    RECOMPUTED,
    UPDATE,
    Bar,
    TimelineBars,
    Window,
)

Trace = dict[str, Any]

COLOURS = {
    FORWARD: HUES[0],
    RECOMPUTED: HUES[4],
    BACKWARD: HUES[2],
    WEIGHT_GRADIENT: HUES[1],
    UPDATE: NEUTRAL,
    HOST: HUES[6],
    ACTIVATIONS: HUES[7],
    WEIGHTS: HUES[5],
    PIPELINE: HUES[3],
}
_LEGEND = {ACTIVATIONS: "activation collectives", WEIGHTS: "weight collectives", PIPELINE: "sends"}
_PALEST = 0.62  # The shade of a rank's last virtual stage.
_MEMORY_HEIGHT, _MARGIN = 120, {"l": 8, "r": 24, "t": 36, "b": 30}
_ASSUMED_WIDTH, _DIGIT_WIDTH = 1000, 7  # The explorer's browser code uses the true width.
_MOST_MEMORY_POINTS = 1000
_MOST_HOVERED = 9000
_MOST_NAMED_STAGES = 4  # With more, rows are thinner, and the legend alone names the streams.


class _Row(NamedTuple):
    middle: float  # In pixels from the top.
    height: int


@collector_paused()
def timeline_html(cost: Cost, drawn: TimelineBars, pick: str | None = None) -> Child:
    """The chart and its caption. `pick` is the action for a click on a module's bar."""
    if not drawn.bars:
        return note("Nothing here takes time.")
    captions = (
        *drawn.captions,
        "Memory counts each pass at its fullest.",
        "Drag to zoom in, which shows more labels; double-click to zoom out.",
    )
    return chart(timeline_figure(cost, drawn), "Estimated timeline", pick), note(" ".join(captions))


def timeline_figure(cost: Cost, drawn: TimelineBars) -> Figure:
    rows, bottom = _rows(drawn)
    unit, suffix = unit_for(max(to - since for since, to in drawn.windows), seconds_text)
    levels, height = cost.memory_over_time(), bottom + 16 + _MEMORY_HEIGHT
    peak = max(size for stage in drawn.stages for _, size in levels[stage])
    capacity = cost.hardware.memory
    # A capacity far above the peak would flatten the curve. Then only the legend gives it.
    top = 1.1 * (max(peak, capacity) if capacity < 20 * peak else peak) or 1
    byte_unit, byte_suffix = unit_for(top, bytes_text)
    traces: list[Trace] = []
    axes: dict[str, Any] = {}
    for number, window in enumerate(drawn.windows):
        panel = _Panel(cost, drawn, rows, window, unit)
        name, width = str(number + 1) if number else "", 1.03 / len(drawn.windows)
        own = [*panel.bars(), *panel.labels(), *panel.memory(levels, byte_unit), panel.hover()]
        traces += [trace | {"xaxis": f"x{name}"} for trace in own]
        axes[f"xaxis{name}"] = {
            "domain": [number * width, min(1, (number + 1) * width - 0.03)],
            "range": [window[0] / unit, window[1] / unit],
            "minallowed": window[0] / unit,
            "maxallowed": window[1] / unit,
            "anchor": "y2",
            "ticksuffix": suffix,
            "exponentformat": "none",
            "ticks": "outside",
            "showgrid": False,
            "showline": True,
            "zeroline": False,
        }
    # The legend need not repeat the names of the rows.
    _name_once(traces, {*_LEGEND.values()} if len(drawn.stages) <= _MOST_NAMED_STAGES else set())
    labels = _row_labels(rows, cost.simulation.schedule.ranks > 1)
    return figure(
        traces,
        height=height + _MARGIN["t"] + _MARGIN["b"],
        margin=_MARGIN,
        hovermode="closest",
        hoverdistance=60,
        uirevision=str(drawn.windows),
        yaxis={
            "domain": [1 - bottom / height, 1],
            "range": [bottom, 0],
            "tickmode": "array",
            "tickvals": list(labels),
            "ticktext": list(labels.values()),
            "showgrid": False,
            "zeroline": False,
            "fixedrange": True,
        },
        yaxis2={
            "domain": [0, _MEMORY_HEIGHT / height],
            "range": [0, top / byte_unit],
            "title": {"text": "memory", "font": {"size": 12}, "standoff": 6},
            "ticksuffix": f"{byte_suffix} ",
            "nticks": 5,
            "fixedrange": True,
        },
        **axes,
    )


def _rows(drawn: TimelineBars) -> tuple[dict[tuple[int, str], _Row], int]:
    """Place a row for each stage and each stream that any stage uses, and give their height."""
    used, count = {bar.stream for bar in drawn.bars}, len(drawn.stages)
    compute, other, apart, between = (
        (40, 24, 4, 0)
        if count == 1
        else (28, 10, 3, 10)
        if count <= _MOST_NAMED_STAGES
        else (20 if count <= 8 else 16, 3, 1, 5)
    )
    rows, top = {}, 2
    for stage in drawn.stages:
        for stream in filter(used.__contains__, STREAMS):
            height = compute if stream == COMPUTE else other
            rows[stage, stream] = _Row(top + height / 2, height)
            top += height + apart
        top += between
    return rows, top


def _row_labels(rows: dict[tuple[int, str], _Row], is_pipeline: bool) -> dict[float, str]:
    labels = {}
    for (stage, stream), row in rows.items():
        if stream == COMPUTE:
            labels[row.middle] = f"<b>stage {stage}</b> " if is_pipeline else "<b>compute</b> "
        elif row.height >= 10:
            name, size = "sends" if stream == PIPELINE else stream, min(row.height, 12)
            labels[row.middle] = f'<span style="font-size:{size}px">{name}</span> '
    return labels


def _name_once(traces: Sequence[Trace], named: set[str | None]) -> None:
    for trace in traces:
        trace["showlegend"] = "name" in trace and trace["name"] not in named
        named.add(trace.get("name"))


class _Panel:
    """The traces of one window of time."""

    def __init__(
        self,
        cost: Cost,
        drawn: TimelineBars,
        rows: dict[tuple[int, str], _Row],
        window: Window,
        unit: float,
    ) -> None:
        self.cost, self.rows, self.window, self.unit = cost, rows, window, unit
        self.schedule, self.stages = cost.simulation.schedule, drawn.stages
        self.own = list(filter(self._is_inside, drawn.bars))
        self.labelled = [(bar, text) for bar, text in drawn.labelled if self._is_inside(bar)]
        self.pixel = (window[1] - window[0]) * len(drawn.windows) / _ASSUMED_WIDTH

    def _is_inside(self, bar: Bar) -> bool:
        return bar.start < self.window[1] and bar.end > self.window[0]

    def _x(self, seconds: float) -> float:
        return round(min(max(seconds, self.window[0]), self.window[1]) / self.unit, 6)

    def _y(self, bar: Bar) -> float:
        return self.rows[bar.stage, bar.stream].middle

    def _colour(self, kind: str, virtual_stage: int) -> str:
        share = virtual_stage / max(self.schedule.virtual_stages - 1, 1)
        return shaded(COLOURS[kind], _PALEST * share)

    def bars(self) -> Iterator[Trace]:
        """Thick lines, since plotly would widen each of a thousand thin bars to a whole pixel."""
        alike: dict[tuple[str, int], list[Bar]] = defaultdict(list)
        for bar in self.own:
            alike[bar.kind, bar.virtual_stage * (bar.stream == COMPUTE)].append(bar)
        for (kind, virtual_stage), bars in sorted(alike.items(), key=lambda item: item[0][1]):
            height = self.rows[bars[0].stage, bars[0].stream].height
            colour = self._colour(kind, virtual_stage)
            yield {
                "type": "scatter",
                "mode": "lines",
                "name": _LEGEND.get(kind, kind),
                "legendrank": list(COLOURS).index(kind) + 1,
                "line": {"color": colour, "width": height, "simplify": False},
                "x": [x for bar in bars for x in (self._x(bar.start), self._x(bar.end), None)],
                "y": [y for bar in bars for y in (self._y(bar), self._y(bar), None)],
                "hoverinfo": "skip",
            }

    def labels(self) -> Iterator[Trace]:
        """The borders of the labelled bars, and their labels where those have room."""
        half = self.rows[self.stages[0], COMPUTE].height / 2
        wide = [bar for bar, _ in self.labelled if bar.end - bar.start > 3 * self.pixel]
        yield {
            "type": "scatter",
            "mode": "lines",
            "line": {"color": "rgba(0,0,0,0.45)", "width": 1},
            "x": [x for bar in wide for x in (self._x(bar.start), self._x(bar.start), None)],
            "y": [y for bar in wide for y in (self._y(bar) - half, self._y(bar) + half, None)],
            "hoverinfo": "skip",
        }
        by_ink: dict[str, list[list[Any]]] = defaultdict(list)
        for bar, text in self.labelled:
            label = [self._x(bar.start), self._x(bar.end), self._y(bar), plain(text)]
            by_ink[ink_on(self._colour(bar.kind, bar.virtual_stage))].append(label)
        digit = _DIGIT_WIDTH * self.pixel / self.unit
        for ink, labels in by_ink.items():
            fitting = [each for each in labels if each[1] - each[0] >= digit * len(each[3])]
            yield {
                "type": "scatter",
                "mode": "text",
                "x": [(start + end) / 2 for start, end, _, _ in fitting],
                "y": [y for _, _, y, _ in fitting],
                "text": [text for _, _, _, text in fitting],
                "textfont": {"color": ink, "size": 11},
                "meta": {"labels": labels},
                "hoverinfo": "skip",
            }

    def hover(self) -> Trace:
        bars = self.own[:_MOST_HOVERED]  # The computation comes first.
        return {
            "type": "scatter",
            "mode": "none",
            "x": [round((self._x(bar.start) + self._x(bar.end)) / 2, 6) for bar in bars],
            "y": [self._y(bar) for bar in bars],
            "customdata": [bar.module or None for bar in bars],
            "hovertext": [self._description(bar) for bar in bars],
            "hoverinfo": "text",
        }

    def _description(self, bar: Bar) -> str:
        where = [plain(bar.module)] if bar.module else []
        if bar.microbatch is not None and self.schedule.microbatches > 1:
            where.append(f"microbatch {bar.microbatch + 1}")
        if bar.microbatch is not None and self.schedule.virtual_stages > 1:
            where.append(f"virtual stage {bar.virtual_stage}")
        return f"{plain(bar.name)}: {seconds_text(bar.end - bar.start)}<br>{', '.join(where)}"

    def memory(self, levels: list[list[tuple[float, float]]], unit: float) -> Iterator[Trace]:
        """A line for each stage, with the fullest filled in, and the device's capacity."""
        fullest = max(self.stages, key=lambda stage: max(size for _, size in levels[stage]))
        shared = {"type": "scatter", "mode": "lines", "yaxis": "y2"}
        for stage in sorted(self.stages, key=lambda stage: stage == fullest):
            points = _thinned(levels[stage], self.window)
            whose = f" of stage {stage}" if self.schedule.ranks > 1 else ""
            line = {"color": NEUTRAL, "width": 1, "shape": "hv"}
            style: Trace = {"name": "other stages", "line": line, "opacity": 0.7}
            if stage == fullest:
                style = {"name": f"memory{whose}", "line": line | {"width": 2}, "fill": "tozeroy"}
                style["fillcolor"] = "rgba(135,148,166,0.25)"
            yield (
                shared
                | style
                | {
                    "x": [self._x(at) for at, _ in points],
                    "y": [round(size / unit, 4) for _, size in points],
                    "hovertemplate": f"memory{whose}: %{{y}}<extra></extra>",
                }
            )
        capacity = self.cost.hardware.memory
        yield shared | {
            "name": f"capacity, {bytes_text(capacity)}",
            "line": {"color": WRONG, "dash": "dash", "width": 2},
            "x": [self._x(at) for at in self.window],
            "y": [capacity / unit] * 2,
            "hoverinfo": "skip",
        }


def _thinned(points: list[tuple[float, float]], window: Window) -> list[tuple[float, float]]:
    """The steps of a curve inside the window. Of very many, each group's highest stands for it."""
    since, to = window
    first, last = (bisect.bisect_right(points, at, key=lambda point: point[0]) for at in window)
    inside = [(since, points[max(first - 1, 0)][1]), *points[first:last]]
    ends = [at for at, _ in inside[1:]] + [to]
    # Between two passes that touch, the level lasts no time.
    lasting = [point for point, end in zip(inside, ends, strict=True) if end - point[0] > 1e-12]
    steps = [next(same) for _, same in itertools.groupby(lasting or inside, key=lambda p: p[1])]
    size = -(-len(steps) // _MOST_MEMORY_POINTS)
    groups = (steps[at : at + size] for at in range(0, len(steps), size))
    return [*((group[0][0], max(y for _, y in group)) for group in groups), (to, steps[-1][1])]
