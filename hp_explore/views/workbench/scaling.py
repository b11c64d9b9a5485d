"""Step time and MFU against the number of devices. It is SVG, so a saved notebook keeps it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from hp_explore.views.html.markup import Child, join, note, table, tag
from hp_explore.views.html.palette import HUES
from hp_explore.views.html.words import seconds_text

_WIDTH, _HEIGHT = 440, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 40, 400, 40, 180
_MUTED, _LINE = "fill:var(--hpx-muted)", "stroke:var(--hpx-line)"


def scaling_html(found: Any, beside: Callable[[int], Child] | None = None) -> Child:
    """Draw the result of `hp.scaling`. `beside` gives a last cell for each row."""
    header, *rows = found.table()
    if beside:
        header, rows = (*header, ""), [(*row, beside(n)) for n, row in enumerate(rows)]
    devices = [row.devices for row in found]
    seconds, shares = [row.cost.seconds for row in found], [row.cost.mfu for row in found]
    ideal = [math.log(seconds[0] * devices[0] / count) for count in devices]
    times = [*map(math.log, seconds)]
    plots = (
        _plot(
            "Step time, beside perfect scaling", devices, times, map(seconds_text, seconds), ideal
        ),
        _plot("MFU", devices, shares, (f"{share:.0%}" for share in shares), low=0),
    )
    return join(
        [tag("p", tag("b", text)) for text in found.notes],
        tag("p", found.headline),
        len(devices) > 1 and tag("div", plots, cls="hpx-beside"),
        table(header, rows),
        note("The global batch is the same in every row. ", found[0].cost.accuracy),
    )


def _plot(
    title: str,
    devices: Sequence[int],
    values: Sequence[float],
    labels: Any,
    ideal: Sequence[float] = (),
    low: float | None = None,
) -> Child:
    """Devices are on a logarithmic scale. Each point bears its figure, in place of an axis."""
    most, least = max([*values, *ideal]), min([*values, *ideal]) if low is None else low
    span = math.log(devices[-1] / devices[0])
    xs = [_LEFT + (_RIGHT - _LEFT) * math.log(count / devices[0]) / span for count in devices]

    def heights(series: Sequence[float]) -> list[float]:
        return [_BOTTOM - (_BOTTOM - _TOP) * (y - least) / (most - least or 1) for y in series]

    def line(series: Sequence[float], **look: Any) -> Child:
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, heights(series), strict=False))
        return tag("polyline", points=points, fill="none", **look)

    def text(words: str, x: float, y: float, style: str = "fill:currentColor") -> Child:
        return tag("text", words, x=x, y=y, text_anchor="middle", style=style)

    marks: list[Child] = [tag("text", title, x=8, y=14, style=f"{_MUTED};font-weight:600")]
    last = -math.inf
    for count, x, y, label in zip(devices, xs, heights(values), labels, strict=True):
        marks.append(tag("line", x1=x, x2=x, y1=y, y2=_BOTTOM + 4, style=_LINE))
        marks.append(
            tag("circle", tag("title", f"{count:,}: {label}"), cx=x, cy=y, r=4, fill=HUES[0])
        )
        if x - last > 36:  # The table has those for which there is no room.
            marks += [text(label, x + 6, y - 9), text(f"{count:,}", x, _BOTTOM + 18, _MUTED)]
            last = x
    return tag(
        "svg",
        tag("line", x1=_LEFT - 16, x2=_RIGHT + 16, y1=_BOTTOM + 4, y2=_BOTTOM + 4, style=_LINE),
        bool(ideal) and line(ideal, stroke_dasharray="4 4", style="stroke:var(--hpx-muted)"),
        line(values, stroke=HUES[0], stroke_width=2),
        marks,
        text("devices", (_LEFT + _RIGHT) / 2, _HEIGHT - 4, _MUTED),
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        width=_WIDTH,
        style="max-width:100%;height:auto;font-size:12px",
        role="img",
        aria_label=f"{title}, against the number of devices",
    )
