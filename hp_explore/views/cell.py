"""Values as a notebook cell's result: HTML that needs no kernel and no script.

A mesh, a layout and a plan draw themselves without torch.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from hp_explore.layout import Layout, Mesh
from hp_explore.plan import Plan
from hp_explore.plan.plan import pinned_layouts
from hp_explore.views.html.markup import Child, join, note, table, tag
from hp_explore.views.html.step_words import step_phrases
from hp_explore.views.html.words import counted
from hp_explore.views.layout.layout_summary import facts_html, layout_html
from hp_explore.views.layout.mesh import mesh_svg
from hp_explore.views.layout.pieces import nominal_shape
from hp_explore.views.layout.tensor_map import tensor_map_svg

if TYPE_CHECKING:
    from hp_explore.views.program.index import Focus, ProgramIndex

_MOST_CARDS = 6  # On each side of the arrow.
_MOST_PINS = 40
_MOST_PINS_DRAWN = 4


@functools.cache
def style_sheet(*names: str) -> str:
    """The rules for what stands inside `<div class="hpx">`: all, or only the named parts."""
    folder = Path(__file__).parent / "style"
    parts = ("base", *(names or ("cards", "steps", "code")))
    return "".join((folder / f"{name}.css").read_text(encoding="utf-8") for name in parts)


def mimebundle(value: Any) -> dict[str, str]:
    """A value's HTML for a notebook; empty if it has no picture, and so shows as its `repr`."""
    if isinstance(value, Mesh):
        body = (
            _title(tag("b", str(value)), counted(value.size, "device")),
            _map(mesh_svg(value, across=True)),
        )
        return {"text/html": framed(body, "cards")}
    if isinstance(value, Layout):
        return {"text/html": framed(_layout(value), "cards")}
    if isinstance(value, Plan):
        return {"text/html": framed(_plan(value), "cards")}
    if hasattr(value, "fewest"):
        from hp_explore.views.workbench.scaling import scaling_html

        return {"text/html": framed(scaling_html(value), "cards")}
    if hasattr(value, "summary"):
        from hp_explore.views.program.verdict import verdict_html

        return {"text/html": framed(verdict_html(value), "steps")}
    if hasattr(value, "_rank_program"):
        from hp_explore.views.program.index import ProgramIndex

        index = ProgramIndex(value._rank_program)
        return {"text/html": still_html(index, index.program.root)}
    return {}


def still_html(
    index: ProgramIndex, focus: Focus, phase: str = "forward", notes: Child = None, **marks: Any
) -> str:
    """The static picture of a plan, under `notes`. `marks` are attributes of its frame."""
    body = tag("div", overview_html(index, focus, phase), cls="hpx-still")
    return framed((notes, body), "cards", "steps", **marks)


def overview_html(index: ProgramIndex, focus: Focus, phase: str = "forward") -> Markup:
    """The mesh, the tensors around `focus`, and what the ranks do there."""
    from hp_explore.graph.program import Call
    from hp_explore.graph.wording import module_words
    from hp_explore.views.program.cards import card_html, equation_html
    from hp_explore.views.program.steps import lines_html, lines_of, traffic_html
    from hp_explore.views.program.tensors import tensors_around

    sides = tensors_around(index, focus, phase)
    cards = [[card_html(tensor) for tensor in side[:_MOST_CARDS]] for side in sides]
    hidden = sum(map(len, sides)) - sum(map(len, cards))
    lines = lines_of(index, focus, phase)
    part = focus.op.name if isinstance(focus, Call) else focus.name and module_words(focus.name)
    title = _title(
        tag("b", index.program.name),
        part and f"{part},",
        f"on {index.mesh}",
        traffic_html(index, lines),
    )
    return join(
        title,
        tag(
            "div",
            _map(mesh_svg(index.mesh)),
            equation_html(focus, cards[0], cards[1], phase),
            cls="hpx-beside",
        ),
        hidden > 0 and note(f"And {counted(hidden, 'more tensor')}."),
        lines_html(index, lines),
    )


def framed(body: Child, *styles: str, **attributes: Any) -> str:
    style = tag("style", Markup(style_sheet(*styles)))
    return str(tag("div", style, body, cls="hpx hpx-cell", **attributes))


def _title(name: Child, *details: Child) -> Markup:
    muted = [tag("span", detail, cls="hpx-muted") for detail in details if detail]
    return tag("header", name, muted, cls="hpx-row")


def _map(picture: Markup) -> Markup:
    return tag("div", picture, cls="hpx-map")


def _layout(layout: Layout) -> Child:
    width = 260 if max(nominal_shape(layout), default=1) <= 4 else 600
    body = tag(
        "div", _map(tensor_map_svg(layout, width=width)), facts_html(layout), cls="hpx-beside"
    )
    return _title(layout_html(layout), f"on {layout.mesh}"), body


def _plan(plan: Plan) -> Child:
    pins = list(pinned_layouts(plan))
    drawn = len(pins) <= _MOST_PINS_DRAWN
    rows: list[list[Child]] = [
        [
            str(section),
            tag("code", " ".join(map(str, keys))),
            layout_html(layout),
            drawn and _map(tensor_map_svg(layout, width=150)),
        ]
        for (section, *keys), layout in pins[:_MOST_PINS]
    ]
    if pipeline := plan.pipeline:
        starts = tag("code", ", ".join(pipeline.starts))
        rows.append(["pipeline", starts, f"stages on {pipeline.axis}", None])
    if phrases := step_phrases(plan):
        rows.append(["step", ", ".join(phrases), None, None])
    for rule in plan.source_rules:
        targets = tag("code", ", ".join(rule.targets.values()))
        rows.append(["source rule", tag("code", ", ".join(rule.match)), targets, None])
    for name, signature in plan.rules.items():
        rows.append(["rule", tag("code", name), tag("code", signature), None])
    listed = table(("section", "name", "layout", ""), rows) if rows else note("Nothing is pinned.")
    more = len(pins) > _MOST_PINS and note(f"And {counted(len(pins) - _MOST_PINS, 'more pin')}.")
    body = tag("div", _map(mesh_svg(plan.mesh)), tag("div", listed, more), cls="hpx-beside")
    return _title(tag("b", "Plan"), f"on {plan.mesh},", counted(len(pins), "pin")), body
