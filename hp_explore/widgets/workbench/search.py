"""The page that searches for plans, and plots their time against their memory."""

from dataclasses import dataclass
from typing import Any

from hp_explore.errors import PlanError
from hp_explore.graph.program import Program
from hp_explore.layout import Mesh
from hp_explore.plan import Plan
from hp_explore.views.markup import Child, button, do, note, table, tag
from hp_explore.views.words import bytes_text, seconds_text
from hp_explore.views.workbench.charts import search_figure
from hp_explore.widgets.registry import action, error_text
from hp_explore.widgets.session import Session
from hp_explore.widgets.workbench.bench import (
    Setting,
    bench_of,
    card,
    cost_of,
    keep_if_room,
    labelled,
    page,
    state_of,
    waiting,
)
from hp_explore.widgets.workbench.costs import plotted
from hp_explore.widgets.workbench.setting import positive_number


@dataclass
class SearchState:
    """The form as it was sent, and what came of it for which program and setting."""

    devices: str = ""
    memory: str = ""
    seconds: str = "30"
    keep_pins: bool = False
    about: tuple[Program, Setting] | None = None
    limit: float = 0
    found: Any = None
    failure: Exception | None = None


@page("Search")
def search(session: Session) -> Child:
    state, setting = state_of(session, SearchState), bench_of(session).setting
    if state.about != (session.program, setting):
        state.about = state.found = state.failure = None
    if "search" in session.jobs.running:
        body = waiting("Searching")
    elif state.failure:
        body = _failure(state.failure)
    elif state.found:
        body = _results(session, state)
    else:
        body = note(
            "Search chooses every layout for the shortest estimated step that fits. Give a number of devices, and it chooses the mesh too."
        )
    return tag("div", _form(session, state), body, cls="hpx-wb-cards", data_key="search")


def _form(session: Session, state: SearchState) -> Child:
    def box(name: str, empty: str = "") -> Child:
        return tag(
            "input",
            name=name,
            value=getattr(state, name),
            placeholder=empty,
            inputmode="decimal",
            autocomplete="off",
        )

    return tag(
        "form",
        labelled("Devices", box("devices", "this mesh")),
        labelled(
            "Memory, GB", box("memory", f"{bench_of(session).setting.hardware.memory / 1e9:g}")
        ),
        labelled("Time limit, s", box("seconds")),
        labelled(
            "Keep my pins", tag("input", type="checkbox", name="keep_pins", checked=state.keep_pins)
        ),
        tag("button", "Find plans", type="submit", cls="primary"),
        data_do=do("start_search"),
        data_place="search",
        data_key="form",
        cls="hpx-wb-search wide",
    )


def _failure(error: Exception) -> Child:
    closest = getattr(error, "closest", None) and button(
        "Open the closest plan", do("open_closest")
    )
    return tag(
        "div", tag("p", error_text(error), cls="hpx-problem", role="alert"), closest, cls="wide"
    )


def _results(session: Session, state: SearchState) -> Child:
    found = state.found
    rows = [
        (
            index + 1,
            label,
            seconds_text(cost.seconds),
            bytes_text(cost.total_memory),
            tag("span", "on screen", cls="hpx-badge good")
            if plan == session.plan
            else button(
                "Open",
                do("open_found", value=index),
                cls=None if index else "primary",
                aria_label=f"Open plan {index + 1}",
            ),
        )
        for index, (plan, label, cost) in enumerate(
            zip(found, found.labels, found.costs, strict=True)
        )
    ]
    figure = search_figure(found.costs, found.labels, state.limit, cost_of(session))
    gap = found.gap is not None and f"Remaining gap: {found.gap:.1%}."
    return (
        card(
            "Time against memory",
            plotted(figure, "Search results", do("open_found")),
            note("Click a point to open its plan."),
        ),
        card(
            "Best first",
            tag("div", table(("", "plan", "step", "memory", ""), rows), cls="hpx-wb-found"),
            note(found.timed_out and "The time limit stopped the search. ", gap),
        ),
    )


@action
def start_search(
    session: Session,
    devices: str = "",
    memory: str = "",
    seconds: str = "30",
    keep_pins: bool = False,
) -> None:
    from hp_explore.planning.search import search as find_plans

    state, setting, program = (
        state_of(session, SearchState),
        bench_of(session).setting,
        session.program,
    )
    state.devices, state.memory, state.seconds, state.keep_pins = (
        devices,
        memory,
        seconds,
        keep_pins,
    )
    where: Mesh | int = (
        positive_number(devices, "Devices", whole=True) if devices.strip() else session.plan.mesh
    )
    limit = positive_number(memory, "Memory") * 1e9 if memory.strip() else setting.hardware.memory
    time_limit = positive_number(seconds, "The time limit")
    if keep_pins and not isinstance(where, Mesh):
        raise PlanError(
            "Pins name the axes of this mesh. Leave Devices empty, or do not keep them."
        )
    options = setting._asdict() | {
        "memory": limit,
        "time_limit": time_limit,
        "pins": session.plan if keep_pins else None,
    }

    def settle(found: Any = None, failure: Exception | None = None) -> None:
        state.about, state.limit, state.found, state.failure = (
            (program, setting),
            limit,
            found,
            failure,
        )

    session.jobs.start(
        "search",
        lambda progress: find_plans(program, where, progress=progress, **options),
        settle,
        label="Searching",
        failed=lambda error: settle(failure=error),
        follows_plan=keep_pins,
    )


def _open(session: Session, plan: Plan, name: str) -> None:
    session.set_plan(plan)
    keep_if_room(session, plan, name)


@action
def open_found(session: Session, value: int) -> None:
    found = state_of(session, SearchState).found or ()
    if value < len(found):
        _open(session, found[value], f"search {value + 1}")


@action
def open_closest(session: Session) -> None:
    if closest := getattr(state_of(session, SearchState).failure, "closest", None):
        _open(session, closest, "closest to fitting")
