"""Every layout of a small program that needs no communication, one click to take it."""

import itertools
import math
from dataclasses import dataclass

from hp_explore.inference.zero_comm_layouts import FreeLayouts, free_layouts
from hp_explore.plan import Plan
from hp_explore.rules.registry import registered
from hp_explore.views.html.markup import Child, button, classes, do, note, tag, waiting
from hp_explore.views.html.words import bytes_text, counted
from hp_explore.views.layout.layout_summary import layout_html
from hp_explore.views.program.tensors import result_name
from hp_explore.widgets.jobs import Progress
from hp_explore.widgets.plan_edits import with_rules_of
from hp_explore.widgets.registry import action, tab
from hp_explore.widgets.session import Session

_AT_A_TIME = 200


@dataclass
class _Listing:
    """The last list. It outlasts edits of the plan, so that taking an entry keeps the others."""

    most: int = _AT_A_TIME
    made_for: object = None
    found: list[FreeLayouts] | None = None


@tab("Free layouts", order=30, when=lambda session: session.is_small)
def free(session: Session) -> Child:
    program, mesh = session.program, session.plan.mesh
    listing = session.state(_Listing)
    most, found = listing.most, listing.found
    key = (program, mesh, most, registered())
    if found is None or listing.made_for != key:

        def work(progress: Progress) -> list[FreeLayouts]:
            listed: list[FreeLayouts] = []
            for entry in itertools.islice(free_layouts(program, mesh), most + 1):
                progress(None, counted(len(listed), "layout"))
                listed.append(entry)
            return listed

        is_quick = len(program.calls) == 1 and len(mesh.shape) <= 2
        found = session.derived(f"free {most}", work, label="Listing layouts", now=is_quick)
        if found is None:
            return waiting()
        listing.made_for, listing.found = key, found
    count = f"The first {most:,} layouts" if len(found) > most else counted(len(found), "layout")
    params = " Parameters stay replicated." * bool(program.params)
    return tag(
        "div",
        note(f"{count} of the inputs that need no communication.{params} Click one to take it."),
        tag("div", _table(session, found[:most]), cls="hpx-scroll"),
        len(found) > most and button("List more", do("list_more_free", most=most + _AT_A_TIME)),
    )


def _table(session: Session, found: list[FreeLayouts]) -> Child:
    program, sources = session.program, session.index.rank_program.sources
    now = tuple(sources[value].local.layout for value in program.inputs.values())
    values = (*program.inputs.values(), *program.outputs.values())
    results = [result_name(name, len(program.outputs)) for name in program.outputs]
    head = tag("tr", [tag("th", name) for name in (*program.inputs, "", *results, "on a device")])
    rows = []
    for inputs, outputs in found:
        held = zip(values, (*inputs, *outputs), strict=True)
        size = sum(
            math.prod(layout.local_shape(v.type.shape)) * v.type.dtype.itemsize
            for v, layout in held
        )
        cells = (*map(layout_html, inputs), "→", *map(layout_html, outputs), bytes_text(size))
        rows.append(
            tag(
                "tr",
                [tag("td", cell) for cell in cells],
                cls=classes("hpx-choice", chosen=inputs == now),
                data_do=do("take_layouts", inputs=list(map(str, inputs))),
                tabindex=0,
                aria_current=inputs == now and "true",
            )
        )
    return tag("table", tag("thead", head), tag("tbody", rows), cls="hpx-table")


@action
def take_layouts(session: Session, inputs: list[str]) -> None:
    session.replace(with_rules_of(session.plan, Plan(session.plan.mesh, inputs)))


@action
def list_more_free(session: Session, most: int) -> None:
    session.state(_Listing).most = most
