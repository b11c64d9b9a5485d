"""The page that searches for plans on given devices, or for the number of devices."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from hp_explore.errors import PlanError
from hp_explore.inference.analysis.input_dims import input_sizes
from hp_explore.layout import Mesh
from hp_explore.plan import Plan
from hp_explore.views.html.markup import Child, badge, button, chart, do, note, table, tag
from hp_explore.views.html.words import bytes_text, seconds_text
from hp_explore.views.workbench.frontier import Point, frontier_figure
from hp_explore.views.workbench.scaling import scaling_html
from hp_explore.widgets.error_messages import ErrorMessage
from hp_explore.widgets.jobs import Progress
from hp_explore.widgets.plan_edits import with_rules_of
from hp_explore.widgets.registry import action
from hp_explore.widgets.session import Session
from hp_explore.widgets.workbench.common import (
    busy_note,
    card,
    cost_if_any,
    labelled,
    mesh_text,
    open_and_keep,
    options_of,
    page,
)
from hp_explore.widgets.workbench.estimate_options import positive_number


class FailedSearch(NamedTuple):
    problem: ErrorMessage
    closest: Plan | None


@dataclass
class SearchState:
    """The forms as they were sent, and what came of them for which program and options."""

    devices: str = ""
    memory: str = ""
    seconds: str = "30"
    keep_pins: bool = False
    budget: str = ""
    about: tuple[object, ...] | None = None
    outcome: Any = None  # `Plans`, a `Scaling` or a `FailedSearch`.


def _about(session: Session) -> tuple[object, ...]:
    """What a search's results hold for."""
    plan = session.plan
    return session.program, options_of(session), plan.precision, plan.loss_chunks


def _outcome(session: Session) -> Any:
    state = session.state(SearchState)
    return state.outcome if state.about == _about(session) else None


@page("Search")
def search(session: Session) -> Child:
    outcome = _outcome(session)
    if "search" in session.jobs.running:
        body = busy_note("Searching")
    elif isinstance(outcome, FailedSearch):
        closest = outcome.closest is not None and button(
            "Open the closest plan", do("open_closest")
        )
        body = outcome.problem.html(), tag("div", closest)
    elif hasattr(outcome, "fewest"):
        drawn = scaling_html(outcome, lambda index: _opening(session, index, index + 1))
        body = card("Devices", drawn, wide=True)
    elif outcome:
        body = _results(session, outcome)
    elif session.state(SearchState).outcome:
        body = note(
            "The last search was for other sizes, rules, hardware or another kind of step. "
            "Search again, or undo that change to see its plans."
        )
    else:
        trainer = options_of(session).trainer
        body = note(
            "Search chooses the layouts, ZeRO stage, microbatches, schedule and recomputation for "
            "the shortest estimated step that fits. Give a number of devices, and it chooses the "
            "mesh too.",
            trainer != "torch" and f" It finds only plans that {trainer} can run.",
        )
    return tag("div", _forms(session), body, cls="hpx-wb-cards", data_key="search")


def _forms(session: Session) -> Child:
    state = session.state(SearchState)

    def box(name: str, empty: str = "") -> Child:
        typed = getattr(state, name)
        return tag("input", name=name, value=typed, placeholder=empty, inputmode="decimal")

    def form(action: str, *parts: Child) -> Child:
        marks = {"data_do": do(action), "data_place": "search", "data_key": action}
        return tag("form", parts, autocomplete="off", cls="hpx-wb-search", **marks)

    pins = tag("input", type="checkbox", name="keep_pins", checked=state.keep_pins)
    has_tokens = all(session.cached(input_sizes, session.program))
    plans = form(
        "start_search",
        labelled("Devices", box("devices", "this mesh")),
        labelled("Memory, GB", box("memory", "auto")),
        labelled("Time limit, s", box("seconds")),
        labelled("Keep my pins", pins),
        tag("button", "Find plans", type="submit", cls="primary"),
    )
    devices = form(
        "start_scaling",
        has_tokens and labelled("Token budget", box("budget", "15e12")),
        tag("button", "How many devices?", type="submit"),
    )
    return tag("div", plans, devices, cls="hpx-wb-searches wide", data_key="forms")


def _plan_at(session: Session, index: int) -> Plan | None:
    found = _outcome(session)
    if not isinstance(found, list) or not 0 <= index < len(found):
        return None
    return found[index] if isinstance(found[index], Plan) else found[index].plan


def _opening(session: Session, index: int, number: int) -> Child:
    if (plan := _plan_at(session, index)) and with_rules_of(session.plan, plan) == session.plan:
        return badge("on screen", "good")
    go, label = do("open_found", value=index), f"Open plan {number}"
    return button("Open", go, cls="primary" if number == 1 else None, aria_label=label)


def _results(session: Session, found: Any) -> Child:
    from hp_explore.planning.search.results import TIES, beside

    numbers = {index: number for number, index in enumerate(found.order, 1)}
    rows = []
    for index, number in numbers.items():
        cost, mesh = found.costs[index], found[index].mesh
        where = mesh != session.plan.mesh and tag("small", mesh_text(mesh))
        rows.append(
            (
                f"{number}{' =' * (index in found.tied)}",
                (found.labels[index], where, tag("small", found.reasons[index])),
                seconds_text(cost.seconds),
                f"{cost.mfu:.0%}",
                bytes_text(cost.total_memory),
                _opening(session, index, number),
            )
        )
    points = [
        Point(label, cost.seconds, cost.total_memory, numbers[index])
        for index, (label, cost) in enumerate(zip(found.labels, found.costs, strict=True))
    ]
    own = cost_if_any(session)
    current = Point("on screen", own.seconds, own.total_memory) if own else None
    plot = chart(frontier_figure(points, found.limit, current), "Search results", do("open_found"))
    listed = tag("div", table(("", "plan", "step", "MFU", "memory", ""), rows), cls="hpx-wb-found")
    gap = found.gap is not None and f" Remaining gap to the lower bound: {found.gap:.1%}."
    return (
        [tag("p", tag("b", text), role="status") for text in found.notes],
        own is not None and tag("p", beside("The plan on screen", own, found.costs[0])),
        card("Best first", listed, note(bool(found.tied) and TIES, gap)),
        card("Time against memory", plot, note("Click a point to open its plan.")),
    )


def _start(session: Session, work: Callable[..., Any], memory: str, **options: Any) -> None:
    state, about = session.state(SearchState), _about(session)
    program, plan = session.program, session.plan
    options |= options_of(session)._asdict()
    options |= {"precision": plan.precision, "loss_chunks": plan.loss_chunks}
    options["memory"] = positive_number(memory, "Memory") * 1e9 if memory.strip() else None

    def run(progress: Progress) -> Any:
        return work(program, progress=progress, **options)

    def settle(outcome: Any) -> None:
        state.about, state.outcome = about, outcome

    session.jobs.start(
        "search",
        run,
        settle,
        label="Searching",
        failed=lambda error: settle(
            FailedSearch(ErrorMessage.of(error), getattr(error, "closest", None))
        ),
        follows_plan=options.get("pins") is not None,
        exclusive=False,
    )


@action
def start_search(
    session: Session, devices: str, memory: str, seconds: str, keep_pins: bool
) -> None:
    from hp_explore.planning.search import search

    state = session.state(SearchState)
    state.devices, state.memory, state.seconds = devices, memory, seconds
    state.keep_pins = keep_pins
    where: Mesh | int = session.plan.mesh
    if devices.strip():
        where = positive_number(devices, "Devices", integer=True)
        if keep_pins:
            raise PlanError("Pins name this mesh's axes. Leave Devices empty, or do not keep them.")
    limit, pins = positive_number(seconds, "The time limit"), session.plan if keep_pins else None
    _start(session, search, memory, mesh=where, time_limit=limit, pins=pins)


@action
def start_scaling(session: Session, budget: str = "") -> None:
    from hp_explore.planning.search import scaling

    state = session.state(SearchState)
    state.budget = budget
    tokens = positive_number(budget, "The token budget") if budget.strip() else None
    _start(session, scaling, "", token_budget=tokens)


@action
def open_found(session: Session, value: int) -> None:
    if plan := _plan_at(session, value):
        found = _outcome(session)
        is_scaling = hasattr(found, "fewest")
        name = (
            f"{plan.mesh.size:,} devices"
            if is_scaling
            else f"search {found.order.index(value) + 1}"
        )
        open_and_keep(session, plan, name)


@action
def open_closest(session: Session) -> None:
    if isinstance(failure := _outcome(session), FailedSearch) and failure.closest:
        open_and_keep(session, failure.closest, "closest to fitting")
