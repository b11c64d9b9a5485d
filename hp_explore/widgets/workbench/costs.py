"""The page of charts: the step as a timeline, memory, and bytes sent."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from hp_explore.cost import Cost
from hp_explore.views.html.markup import Child, badge, button, chart, do, join, note, tag, waiting
from hp_explore.views.html.words import bytes_text, seconds_text
from hp_explore.views.layout.layout_summary import parts_html
from hp_explore.views.program.steps import axes_used
from hp_explore.views.workbench import charts, measured_timeline
from hp_explore.views.workbench.comparison import time_parts
from hp_explore.views.workbench.module_index import Module, ModuleIndex, modules_of
from hp_explore.views.workbench.timeline import timeline_html
from hp_explore.views.workbench.timeline_bars import layer_bars, step_bars
from hp_explore.widgets.jobs import Progress
from hp_explore.widgets.panes.running import RunResult
from hp_explore.widgets.registry import action, drawn
from hp_explore.widgets.session import Session
from hp_explore.widgets.workbench.common import card, cost_of, estimated, is_quick, page, sent_text

if TYPE_CHECKING:
    from hp_explore.targets import Run


@page("Cost")
def costs(session: Session) -> Child:
    cost = cost_of(session)
    if cost is None:
        return waiting("Estimating", key="cost")
    cards = (
        _timeline(session, cost),
        session.cached(_memory, session, cost),
        session.cached(_traffic, session, cost),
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
    """The middle one of the layers that repeat most: the first waits for its weights."""
    most = max(modules_of(session.program).by_name.values(), key=lambda module: len(module.repeats))
    return most.repeats[len(most.repeats) // 2] if len(most.repeats) > 1 else None


def _is_inside(modules: ModuleIndex, layer: Module, name: str) -> bool:
    return layer in set(modules.owner(name).lineage())


def _estimated_timeline(session: Session, cost: Cost, layer: Module | None) -> Child:
    modules = modules_of(session.program)

    def work(progress: Progress) -> Child:
        if layer:
            bars = layer_bars(
                cost, layer.name, functools.cache(functools.partial(_is_inside, modules, layer))
            )
        else:
            bars = step_bars(cost)
        return join(timeline_html(cost, bars, do("pick_module")))

    now = is_quick(session, session.plan.microbatches)
    found = estimated(session, f"timeline {layer is None}", work, now=now)
    if found is None:
        return waiting("Drawing the timeline", key="timeline")
    return tag("div", found, cls="hpx-wb-timeline", data_key="timeline")


def _measured_timeline(session: Session, cost: Cost, run: Run, layer: Module | None) -> Child:
    modules, mesh = modules_of(session.program), session.plan.mesh
    spans = measured_timeline.measured_spans(run.profile(cost.hardware).rows)
    if layer:
        spans = measured_timeline.end_to_end(
            [s for s in spans if _is_inside(modules, layer, s.module)]
        )
    figure = bool(spans) and measured_timeline.measured_figure(spans, mesh, by_module=bool(layer))
    model = ", on a scaled-down model" if run.is_twin else ""
    return (
        tag("span", f"Measured on {run.device}{model}", cls="hpx-heading"),
        chart(figure, "Measured timeline", do("pick_module"))
        if figure
        else note("Nothing here takes time."),
        measured_timeline.beside_html(spans, run.device, cost.hardware.name),
    )


def _timeline(session: Session, cost: Cost) -> Child:
    run, layer = session.results(RunResult).run, session.cached(_layer, session)
    narrow = layer is not None and session.view.one_layer
    shown = layer if narrow else None
    parts = [
        f"{seconds_text(seconds)} {name}" for name, seconds in time_parts(cost).items() if seconds
    ]
    total = tag("span", tag("b", seconds_text(cost.seconds)), f" = {' + '.join(parts)}")
    body = (
        drawn(lambda _: _estimated_timeline(session, cost, shown), session),
        session.cached(_measured_timeline, session, cost, run, shown)
        if run and run.timings
        else None,
    )
    views = layer is not None and tag(
        "div",
        button("Full step", do("set_view", one_layer=False), on=not narrow),
        button("One layer", do("set_view", one_layer=True), on=narrow),
        cls="hpx-segmented",
    )
    return card("Timeline of a step", body, more=(bool(parts) and total, views), wide=True)


@action
def pick_module(session: Session, value: str) -> None:
    session.focus = modules_of(session.program).owner(value).region
    session.page, session.collective = "", None
