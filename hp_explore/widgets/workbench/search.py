"""The page that searches for plans, and plots their time against their memory."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from hp_explore.cost import estimate
from hp_explore.errors import PlanError
from hp_explore.inference import partition
from hp_explore.layout import Mesh
from hp_explore.plan import Plan
from hp_explore.views.html.markup import Child, badge, button, chart, do, note, table, tag
from hp_explore.views.html.words import bytes_text, seconds_text
from hp_explore.views.workbench.frontier import Point, frontier_figure
from hp_explore.widgets.error_messages import ErrorMessage
from hp_explore.widgets.jobs import Progress
from hp_explore.widgets.plan_edits import with_rules_of
from hp_explore.widgets.registry import action
from hp_explore.widgets.session import Session
from hp_explore.widgets.step_edits import with_step_of
from hp_explore.widgets.workbench.common import (
    busy_note,
    card,
    cost_if_any,
    effective_plan,
    labelled,
    mesh_text,
    open_and_keep,
    options_of,
    page,
)
from hp_explore.widgets.workbench.estimate_options import positive_number


class SearchResults(NamedTuple):
    """What a search gave, without the estimates' per-rank programs, which are large."""

    plans: list[Plan]
    points: list[Point]
    limit: float
    remark: str


class FailedSearch(NamedTuple):
    problem: ErrorMessage
    closest: Plan | None


@dataclass
class SearchState:
    """The form as it was sent, and what came of it for which program and options."""

    devices: str = ""
    memory: str = ""
    seconds: str = "30"
    keep_pins: bool = False
    about: tuple[object, ...] | None = None
    outcome: SearchResults | FailedSearch | None = None


def _about(session: Session) -> tuple[object, ...]:
    """What a search's results hold for. Every plan that it finds keeps this step."""
    plan = effective_plan(session)
    return session.program, options_of(session), plan.recompute, plan.precision, plan.loss_chunks


def _outcome(session: Session) -> SearchResults | FailedSearch | None:
    state = session.state(SearchState)
    return state.outcome if state.about == _about(session) else None


@page("Search")
def search(session: Session) -> Child:
    outcome = _outcome(session)
    if "search" in session.jobs.running:
        body = busy_note("Searching")
    elif isinstance(outcome, SearchResults):
        body = _results(session, outcome)
    elif outcome:
        closest = outcome.closest is not None and button(
            "Open the closest plan", do("open_closest")
        )
        body = outcome.problem.html(), tag("div", closest)
    elif session.state(SearchState).outcome:
        body = note(
            "The last search was for other sizes, rules, hardware or another kind of step. "
            "Search again, or undo that change to see its plans."
        )
    else:
        body = note(
            "Search chooses every layout for the shortest estimated step that fits. "
            "Give a number of devices, and it chooses the mesh too."
        )
    return tag("div", _form(session), body, cls="hpx-wb-cards", data_key="search")


def _form(session: Session) -> Child:
    state, capacity = session.state(SearchState), options_of(session).hardware.memory

    def box(name: str, empty: str = "") -> Child:
        typed = getattr(state, name)
        return tag("input", name=name, value=typed, placeholder=empty, inputmode="decimal")

    pins = tag("input", type="checkbox", name="keep_pins", checked=state.keep_pins)
    return tag(
        "form",
        labelled("Devices", box("devices", "this mesh")),
        labelled("Memory, GB", box("memory", f"{capacity / 1e9:g}")),
        labelled("Time limit, s", box("seconds")),
        labelled("Keep my pins", pins),
        tag("button", "Find plans", type="submit", cls="primary"),
        autocomplete="off",
        data_do=do("start_search"),
        data_place="search",
        data_key="form",
        cls="hpx-wb-search wide",
    )


def _results(session: Session, found: SearchResults) -> Child:
    def opening(index: int) -> Child:
        if with_rules_of(session.plan, found.plans[index]) == session.plan:
            return badge("on screen", "good")
        go, label = do("open_found", value=index), f"Open plan {index + 1}"
        return button("Open", go, cls=None if index else "primary", aria_label=label)

    one_mesh = all(plan.mesh == session.plan.mesh for plan in found.plans)
    rows = [
        (
            index + 1,
            (point.label, not one_mesh and tag("small", mesh_text(plan.mesh))),
            seconds_text(point.seconds),
            bytes_text(point.memory),
            opening(index),
        )
        for index, (plan, point) in enumerate(zip(found.plans, found.points, strict=True))
    ]
    cost = cost_if_any(session)
    current = Point("on screen", cost.seconds, cost.total_memory) if cost else None
    figure = frontier_figure(found.points, found.limit, current)
    plot = chart(figure, "Search results", do("open_found"))
    listed = tag("div", table(("", "plan", "step", "memory", ""), rows), cls="hpx-wb-found")
    return (
        card("Time against memory", plot, note("Click a point to open its plan.")),
        card("Best first", listed, note(found.remark)),
    )


@action
def start_search(
    session: Session, devices: str, memory: str, seconds: str, keep_pins: bool
) -> None:
    state, program, traced = session.state(SearchState), session.program, session.traced
    state.devices, state.memory, state.seconds = devices, memory, seconds
    state.keep_pins, chosen = keep_pins, options_of(session)
    where: Mesh | int = session.plan.mesh
    if devices.strip():
        where = positive_number(devices, "Devices", integer=True)
        if keep_pins:
            raise PlanError("Pins name this mesh's axes. Leave Devices empty, or do not keep them.")
    limit = positive_number(memory, "Memory") * 1e9 if memory.strip() else chosen.hardware.memory
    options: dict[str, Any] = chosen._asdict()
    step = effective_plan(session)
    options["recompute"] = step.recompute
    options["time_limit"] = positive_number(seconds, "The time limit")
    options["pins"] = session.plan if keep_pins else None

    about = _about(session)

    def work(progress: Progress) -> SearchResults:
        from hp_explore.planning.search import search

        plans = search(program, where, memory=limit, progress=progress, **options)
        found, points = [with_step_of(step, plan) for plan in plans], []
        for plan, label, cost in zip(found, plans.labels, plans.costs, strict=True):
            priced = cost.costs.ranks.plan
            if (priced.precision, priced.loss_chunks) != (plan.precision, plan.loss_chunks):
                cost = estimate(partition(traced, with_rules_of(step, plan)), **chosen._asdict())
            points.append(Point(label, cost.seconds, cost.total_memory))
        return SearchResults(found, points, limit, _remark(plans.gap, plans.timed_out))

    def settle(outcome: SearchResults | FailedSearch) -> None:
        state.about, state.outcome = about, outcome

    session.jobs.start(
        "search",
        work,
        settle,
        label="Searching",
        failed=lambda error: settle(FailedSearch(ErrorMessage.of(error), _closest(error, step))),
        follows_plan=keep_pins,
        exclusive=False,
    )


def _closest(error: Exception, step: Plan) -> Plan | None:
    closest = getattr(error, "closest", None)
    return closest and with_step_of(step, closest)


def _remark(gap: float | None, timed_out: bool) -> str:
    stopped = "The time limit stopped the search. " if timed_out else ""
    if gap is None:
        return f"{stopped}It proved no bound on what a better plan could save."
    return f"{stopped}Remaining gap to the search's lower bound: {gap:.1%}."


@action
def open_found(session: Session, value: int) -> None:
    if isinstance(found := _outcome(session), SearchResults) and value < len(found.plans):
        open_and_keep(session, found.plans[value], f"search {value + 1}")


@action
def open_closest(session: Session) -> None:
    if isinstance(failure := _outcome(session), FailedSearch) and failure.closest:
        open_and_keep(session, failure.closest, "closest to fitting")
