"""The page of charts: memory, bytes sent, and the step as a timeline."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hp_explore.cost import Cost
from hp_explore.views.html.markup import Child, badge, button, chart, do, note, tag, waiting
from hp_explore.views.html.words import bytes_text, seconds_text
from hp_explore.views.layout.layout_summary import parts_html
from hp_explore.views.program.steps import axes_used
from hp_explore.views.workbench import charts, timeline
from hp_explore.views.workbench.comparison import time_parts
from hp_explore.views.workbench.module_index import Module, modules_of
from hp_explore.widgets.panes.running import RunResult
from hp_explore.widgets.registry import action
from hp_explore.widgets.session import Session
from hp_explore.widgets.workbench.common import card, cost_of, page, sent_text

if TYPE_CHECKING:
    from hp_explore.targets import Run


@page("Cost")
def costs(session: Session) -> Child:
    cost = cost_of(session)
    if cost is None:
        return waiting("Estimating", key="cost")
    run, one_layer = session.results(RunResult).run, session.view.one_layer
    cards = (
        session.cached(_memory, session, cost),
        session.cached(_traffic, session, cost),
        session.cached(_timeline, session, cost, run, one_layer),
    )
    return tag("div", cards, cls="hpx-wb-cards", data_key="cost")


def _memory(session: Session, cost: Cost) -> Child:
    room = cost.hardware.memory - cost.total_memory
    verdict = f"fits, {bytes_text(room)} to spare" if cost.fits else f"{bytes_text(-room)} too much"
    by_module = charts.memory_by_module_figure(modules_of(session.program), cost)
    return card(
        "Memory on the fullest device",
        chart(
            charts.memory_figure({cost.hardware.name: cost}), "Memory by kind against the capacity"
        ),
        chart(by_module, "Memory by module", do("pick_module")),
        more=badge(verdict, "good" if cost.fits else "bad"),
    )


def _traffic(session: Session, cost: Cost) -> Child:
    title = f"Bytes {sent_text(session.plan)}"
    if not cost.bytes_by("axis"):
        return card(title, note("Nothing: this plan needs no communication."))
    by_module = charts.bytes_by_module_figure(modules_of(session.program), session.plan.mesh, cost)
    return card(
        title,
        chart(charts.bytes_by_axis_figure(cost), "Bytes by axis"),
        chart(by_module, "Bytes by module", do("pick_module")),
        parts_html(axes_used(session.index.collectives)),
    )


def _layer(session: Session) -> Module | None:
    """The first of the layers that repeat most."""
    most = max(modules_of(session.program).by_name.values(), key=lambda module: len(module.repeats))
    return most if len(most.repeats) > 1 else None


def _timeline(session: Session, cost: Cost, run: Run | None, one_layer: bool) -> Child:
    modules, mesh, layer = modules_of(session.program), session.plan.mesh, _layer(session)
    narrow = layer is not None and one_layer

    def in_view(spans: list[timeline.TimeSpan]) -> list[timeline.TimeSpan]:
        return (
            timeline.end_to_end(
                [s for s in spans if layer in set(modules.owner(s.module).lineage())]
            )
            if narrow
            else spans
        )

    def drawn(spans: list[timeline.TimeSpan], label: str) -> Child:
        figure = bool(spans) and timeline.timeline_figure(spans, mesh, by_module=narrow)
        return (
            chart(figure, label, do("pick_module")) if figure else note("Nothing here takes time.")
        )

    estimate = in_view(timeline.estimated_spans(cost.timeline()))
    times = time_parts(cost)
    sums = " + ".join(
        f"{seconds_text(seconds)} {name}" for name, seconds in times.items() if seconds
    )
    body = [
        drawn(estimate, "Estimated timeline"),
        note(
            f"The full step, estimated for {cost.hardware.name}: {sums}. ",
            session.plan.pipeline is not None and "Microbatches are drawn together. ",
            "Drag to zoom; click for the module.",
        ),
    ]
    if run and run.timings:
        measured = in_view(timeline.measured_spans(run.profile(cost.hardware).rows))
        model = ", on a scaled-down model" if run.is_twin else ""
        body += [
            tag("span", f"Measured on {run.device}{model}", cls="hpx-heading"),
            drawn(measured, "Measured timeline"),
            timeline.beside_html(measured, run.device, cost.hardware.name),
        ]
    views = layer is not None and tag(
        "div",
        button("Full step", do("set_view", one_layer=False), on=not narrow),
        button(layer.label, do("set_view", one_layer=True), on=narrow),
        cls="hpx-segmented",
    )
    return card("Timeline of a step", body, more=views, wide=True)


@action
def pick_module(session: Session, value: str) -> None:
    session.focus = modules_of(session.program).owner(value).region
    session.page, session.collective = "", None
