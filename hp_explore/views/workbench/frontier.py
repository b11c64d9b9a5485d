"""The plans that a search found, as a plotly figure of time against memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hp_explore.views.html.palette import HUES, NEUTRAL
from hp_explore.views.html.words import bytes_text, seconds_text
from hp_explore.views.workbench.charts import Figure, figure, mark_limit, plain, unit_for

_FAR = 3


class Point(NamedTuple):
    label: str
    seconds: float
    memory: int
    number: int = 0  # Its row in the table.


def frontier_figure(found: Sequence[Point], limit: float, current: Point | None) -> Figure:
    """The plot of `found`, which has the quickest first. A point's `customdata` is its index."""
    per_x, x_unit = unit_for(max(each.memory for each in found), bytes_text)
    per_y, y_unit = unit_for(max(each.seconds for each in found), seconds_text)

    def point(each: Point, **more: Any) -> dict[str, Any]:
        figures = f"{seconds_text(each.seconds)}, {bytes_text(each.memory)}"
        place = {"x": [each.memory / per_x], "y": [each.seconds / per_y], "cliponaxis": False}
        tip = {"hovertext": [f"{plain(each.label)}<br>{figures}"], "hoverinfo": "text"}
        return {"type": "scatter", "name": plain(each.label)} | place | tip | more

    # A trace for each, so that a point hides the number under it; the best lies on top.
    traces = [
        point(
            found[n],
            mode="markers+text",
            text=[str(found[n].number)],
            textfont={"color": "#fff", "size": 11},
            marker={
                "size": 21,
                "color": HUES[0 if n else 2],
                "line": {"color": "#fff", "width": 1},
            },
            customdata=[n],
            showlegend=n < 2,
            name="others found" if n else "quickest",
            legendrank=n,
        )
        for n in reversed(range(len(found)))
    ]
    # What lies far outside the results would squeeze them into a corner.
    reach = _FAR * max(each.memory for each in found)
    if current and current.memory <= reach and current.seconds <= _FAR * found[-1].seconds:
        ring = {"size": 31, "symbol": "circle-open", "color": NEUTRAL, "line": {"width": 2}}
        traces.insert(0, point(current, mode="markers", marker=ring))
    xs, ys = ([trace[axis][0] for trace in traces] for axis in "xy")
    chart = figure(
        traces,
        height=340,
        hovermode="closest",
        uirevision=str(xs),
        xaxis=_axis(
            "memory on the fullest device", x_unit, xs + [limit / per_x] * (limit <= reach)
        ),
        yaxis=_axis("estimated step", y_unit, ys),
    )
    if limit <= reach:
        mark_limit(chart, limit / per_x, f"limit, {bytes_text(limit)}")
    return chart


def _axis(title: str, unit: str, shown: Sequence[float]) -> dict[str, Any]:
    margin = max(0.12 * (max(shown) - min(shown)), 0.02 * max(shown))
    return {
        "title": {"text": title, "font": {"size": 12}, "standoff": 10},
        "ticksuffix": unit,
        "ticks": "outside",
        "range": [max(min(shown) - margin, 0), max(shown) + margin],
    }
