"""The page of charts: memory, bytes sent, and the step as a timeline."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hp_explore.cost import Cost
from hp_explore.views.html.markup import Child, button, chart, do, note, tag
from hp_explore.views.html.words import bytes_text, seconds_text
from hp_explore.views.workbench import charts, timeline
from hp_explore.views.workbench.charts import Figure
from hp_explore.views.workbench.comparison import time_parts
from hp_explore.views.workbench.module_index import Module, outline_of
from hp_explore.widgets.panes.running import RunResult
from hp_explore.widgets.registry import action
from hp_explore.widgets.session import Session
from hp_explore.widgets.workbench.common import card, cost_of, page, sent_text, waiting_page

if TYPE_CHECKING:
    from hp_explore.targets import Run


def plotted(figure: Figure, label: str, action: str | None = None) -> Child:
    return chart(figure, action=action, height=figure["layout"]["height"], label=label)


@page("Cost")
def costs(session: Session) -> Child:
    cost = cost_of(session)
    if cost is None:
        return waiting_page("cost")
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
    by_module = charts.memory_by_module_figure(outline_of(session.program), cost)
    return card(
        "Memory on the fullest device",
        plotted(
            charts.memory_figure({cost.hardware.name: cost}), "Memory by kind against the capacity"
        ),
        plotted(by_module, "Memory by module", do("pick_module")),
        more=tag("span", verdict, cls=f"hpx-badge {'good' if cost.fits else 'bad'}"),
    )


def _traffic(session: Session, cost: Cost) -> Child:
    title = f"Bytes {sent_text(session.plan)}"
    if not cost.bytes_by("axis"):
        return card(title, note("Nothing: this plan needs no communication."))
    by_module = charts.bytes_by_module_figure(outline_of(session.program), session.plan.mesh, cost)
    return card(
        title,
        plotted(charts.bytes_by_axis_figure(cost), "Bytes by axis"),
        plotted(by_module, "Bytes by module", do("pick_module")),
    )


def _layer(session: Session) -> Module | None:
    """The first of the layers that repeat most."""
    most = max(outline_of(session.program).modules.values(), key=lambda module: len(module.repeats))
    return most if len(most.repeats) > 1 else None


def _timeline(session: Session, cost: Cost, run: Run | None, one_layer: bool) -> Child:
    outline, mesh, layer = outline_of(session.program), session.plan.mesh, _layer(session)
    narrow = layer is not None and one_layer

    def in_view(spans: list[timeline.TimeSpan]) -> list[timeline.TimeSpan]:
        return (
            timeline.end_to_end(
                [s for s in spans if layer in set(outline.owner(s.module).lineage())]
            )
            if narrow
            else spans
        )

    def drawn(spans: list[timeline.TimeSpan], label: str) -> Child:
        figure = bool(spans) and timeline.timeline_figure(spans, mesh, by_module=narrow)
        return (
            plotted(figure, label, do("pick_module"))
            if figure
            else note("Nothing here takes time.")
        )

    estimate = in_view(timeline.estimated_spans(cost.timeline()))
    times = time_parts(cost)
    sums = " + ".join(
        f"{seconds_text(seconds)} {name}" for name, seconds in times.items() if seconds
    )
    body = [
        drawn(estimate, "Estimated timeline"),
        note(
            f"The whole step, estimated for {cost.hardware.name}: {sums}. ",
            session.plan.pipeline is not None and "Microbatches are drawn together. ",
            "Drag to zoom; click for the module.",
        ),
    ]
    if run and run.timings:
        measured = in_view(timeline.measured_spans(run.profile(cost.hardware).rows))
        twin = ", on a scaled-down twin" if run.is_twin else ""
        body += [
            tag("span", f"Measured on {run.device}{twin}", cls="hpx-heading"),
            drawn(measured, "Measured timeline"),
            timeline.beside_html(measured, run.device, cost.hardware.name),
        ]
    views = layer is not None and tag(
        "div",
        button("Whole step", do("view_one_layer", on=False), on=not narrow),
        button(layer.label, do("view_one_layer", on=True), on=narrow),
        cls="hpx-segmented",
    )
    return card("Timeline of a step", body, more=views, wide=True)


@action
def view_one_layer(session: Session, on: bool) -> None:
    session.view.one_layer = on


@action
def pick_module(session: Session, value: str) -> None:
    session.focus = outline_of(session.program).owner(value).region
    session.page, session.collective = "", None
