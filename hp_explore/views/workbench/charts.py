"""Memory and bytes as plotly figures, written as plain data."""

import html
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from hp_explore.cost import Cost
from hp_explore.layout import Mesh
from hp_explore.views.html.palette import HUES, WRONG
from hp_explore.views.html.words import bytes_text
from hp_explore.views.workbench.module_index import ModuleIndex

Figure = dict[str, Any]
# Bars by their label, each with its parts by theirs.
Stacks = Mapping[str, Mapping[str, float]]

MEMORY_KINDS = {
    "params": ("parameters", HUES[0]),
    "grads": ("gradients", HUES[4]),
    "optimizer": ("optimizer", HUES[2]),
    "activations": ("activations", HUES[1]),
    "kv_cache": ("KV cache", HUES[7]),
    "temporary": ("temporary", HUES[3]),
}
_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "permute", "send")
_AXIS_HUES = (HUES[7], HUES[5], HUES[2], HUES[3], HUES[4], HUES[1])
_MOST_BARS = 9
_LONGEST_LABEL = 24


def plain(text: str) -> str:
    """The text escaped, since plotly reads tags in every text."""
    return html.escape(text, quote=False)


def axis_colour(mesh: Mesh, axes: str) -> str:
    """The colour of one axis, a part of one, or several with commas between."""
    names, name = list(mesh.shape), axes.replace("/", "%").partition("%")[0]
    place = names.index(name) if name in names else len(names) + axes.count(",") - 1
    return _AXIS_HUES[place % len(_AXIS_HUES)]


def figure(traces: Iterable[Mapping[str, Any]], height: int, **layout: Any) -> Figure:
    legend = {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"}
    shared = {
        "height": height,
        "margin": {"l": 8, "r": 20, "t": 30, "b": 30},
        "legend": legend | {"traceorder": "normal", "itemclick": False, "itemdoubleclick": False},
        "showlegend": True,
    }
    return {"data": list(traces), "layout": shared | layout}


def unit_for(largest: float, text: Callable[[float], str]) -> tuple[float, str]:
    """The unit in which `text` would print `largest`, and how much one of it is."""
    name = text(largest).split()[-1]
    sizes = {"µs": 1e-6, "ms": 1e-3, "kB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12, "PB": 1e15}
    return sizes.get(name, 1.0), f" {name}"


def _stacked(
    stacks: Stacks,
    parts: Mapping[str, tuple[str, str]],
    picks: Mapping[str, str] | None = None,
    reach: float = 0,
) -> Figure:
    """Bars of bytes, each with its total at the end. `parts` have a title and a colour."""
    totals = [sum(stack.values()) for stack in stacks.values()]
    reach = max(reach, *totals, 1)
    unit, suffix = unit_for(reach, bytes_text)
    rows = list(range(len(stacks)))
    traces: list[dict[str, Any]] = [
        {
            "type": "bar",
            "orientation": "h",
            "name": plain(title),
            "marker": {"color": colour},
            "y": rows,
            "x": [stack.get(part, 0) / unit for stack in stacks.values()],
            "hovertext": [
                f"{plain(label)}<br>{plain(title)}: {bytes_text(stack.get(part, 0))}"
                for label, stack in stacks.items()
            ],
            "hoverinfo": "text",
        }
        | ({"customdata": [picks[label] for label in stacks]} if picks else {})
        for part, (title, colour) in parts.items()
        if any(stack.get(part) for stack in stacks.values())
    ]
    at_end = {"xanchor": "left", "xshift": 3, "showarrow": False}
    ends = [
        {"x": t / unit, "y": row, "text": bytes_text(t)} | at_end for row, t in enumerate(totals)
    ]
    return figure(
        traces,
        height=76 + 27 * max(len(stacks), 2),
        barmode="stack",
        bargap=0.3,
        annotations=ends,
        xaxis={
            "ticksuffix": suffix,
            "range": [0, 1.22 * reach / unit],
            "fixedrange": True,
            "nticks": 6,
            "showgrid": False,
            "showline": True,
            "ticks": "outside",
        },
        yaxis={
            "tickvals": rows,
            "ticktext": [plain(_shortened(label)) + " " for label in stacks],
            "range": [len(rows) - 0.5, -0.5],
            "showgrid": False,
            "zeroline": False,
            "fixedrange": True,
        },
    )


def _shortened(label: str) -> str:
    """As many of a name's last parts as fit, or else its last letters."""
    if len(label) <= _LONGEST_LABEL:
        return label
    parts = label[-_LONGEST_LABEL - 1 :].partition(".")[2]
    return parts if len(parts) > _LONGEST_LABEL // 3 else f"…{label[1 - _LONGEST_LABEL :]}"


def mark_limit(chart: Figure, at: float, label: str) -> None:
    line = {"color": WRONG, "dash": "dash", "width": 2}
    chart["layout"]["shapes"] = [
        {"type": "line", "x0": at, "x1": at, "yref": "paper", "y0": 0, "y1": 1, "line": line}
        | {"showlegend": True, "name": plain(label), "opacity": 1}
    ]


def memory_figure(costs: Mapping[str, Cost]) -> Figure:
    """Each plan's memory by kind, against what a device has."""
    hardware = next(iter(costs.values())).hardware
    stacks = {name: cost.memory for name, cost in costs.items()}
    reach = max(hardware.memory, *(cost.total_memory for cost in costs.values()))
    chart = _stacked(stacks, MEMORY_KINDS, reach=reach)
    mark_limit(
        chart,
        hardware.memory / unit_for(reach, bytes_text)[0],
        f"capacity, {bytes_text(hardware.memory)}",
    )
    return chart


def _by_module(
    modules: ModuleIndex,
    amounts: Iterable[tuple[str, str, float]],
    parts: Mapping[str, tuple[str, str]],
) -> Figure:
    """The largest modules, repeats together. A bar's `customdata` is the name of its module."""
    stacks: dict[str, Counter[str]] = defaultdict(Counter)
    picks: dict[str, str] = {}
    for name, part, amount in amounts:
        module = modules.owner(name)
        label = modules.folded_name(module.name) or module.label
        stacks[label][part] += round(amount)
        picks.setdefault(label, module.name)
    ranked = sorted(stacks, key=lambda label: -stacks[label].total())
    kept = ranked if len(ranked) <= _MOST_BARS + 1 else ranked[:_MOST_BARS]
    bars = {label: stacks[label] for label in kept}
    if rest := ranked[len(kept) :]:
        bars[f"{len(rest)} others"] = sum((stacks[label] for label in rest), Counter())
    return _stacked(bars, parts, {label: picks.get(label, "") for label in bars})


def memory_by_module_figure(modules: ModuleIndex, cost: Cost) -> Figure:
    held = cost.memory_by_module().items()
    amounts = [(name, kind, size) for name, kinds in held for kind, size in kinds.items() if size]
    chart = _by_module(modules, amounts, MEMORY_KINDS)
    # It stands under `memory_figure`, whose legend serves both.
    chart["layout"] |= {"showlegend": False, "margin": chart["layout"]["margin"] | {"t": 4}}
    return chart


def bytes_by_module_figure(modules: ModuleIndex, mesh: Mesh, cost: Cost) -> Figure:
    parts = {axes: (axes, axis_colour(mesh, axes)) for axes in cost.bytes_by("axis")}
    sent = cost.bytes_by("module", "axis").items()
    return _by_module(modules, [(name, axes, size) for (name, axes), size in sent], parts)


def bytes_by_axis_figure(cost: Cost) -> Figure:
    stacks: dict[str, dict[str, float]] = {axes: {} for axes in cost.bytes_by("axis")}
    for (axes, kind), size in cost.bytes_by("axis", "kind").items():
        stacks[axes][kind] = size
    parts = {kind: (kind.replace("_", "-"), HUES[n]) for n, kind in enumerate(_COLLECTIVES)}
    return _stacked(stacks, parts)
