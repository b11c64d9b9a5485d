"""What the ranks do and why, and the panel that a click on a collective opens."""

from hp_explore.views.html.markup import Child, button, do, tag
from hp_explore.views.program.collective import collective_html
from hp_explore.views.program.steps import (
    FEW_CALLS,
    MOST_CALLS,
    collective_text,
    count_calls,
    lines_html,
    lines_of,
    moved_local,
    traffic_html,
)
from hp_explore.widgets.panes.running import wrong_call
from hp_explore.widgets.registry import action, drawn, pane, panes_in
from hp_explore.widgets.session import Session


@pane("why")
def steps(session: Session) -> Child:
    scene, wrong = session.scene, wrong_call(session)
    every = session.state.get("every call", False)
    key = ("lines", session.focus, session.phase, wrong, every)
    if key not in session.results:
        session.results[key] = (
            lines_of(scene, session.focus, session.phase, wrong, every=every),
            count_calls(scene, session.focus),
        )
    lines, count = session.results[key]
    label = "Only what matters" if every else f"All {count} calls"
    switch = FEW_CALLS < count <= MOST_CALLS and button(
        label, do("list_every_call", every=not every), cls="quiet"
    )
    return tag(
        "div",
        tag(
            "header",
            tag("span", "Why", cls="hpx-heading"),
            traffic_html(scene, lines),
            switch,
            cls="hpx-row",
        ),
        lines_html(scene, lines, live=True, wrong=wrong, chosen=session.collective),
        _panel(session),
        cls="hpx-why",
        data_key="why",
    )


@action
def list_every_call(session: Session, every: bool) -> None:
    session.state["every call"] = every


def _panel(session: Session) -> Child:
    if session.collective is None:
        return None
    close = button("×", do("close_collective"), cls="quiet", aria_label="Close the collective")
    return tag(
        "section",
        tag("header", tag("b", collective_text(session.collective)), close),
        [drawn(part, session) for part in panes_in("collective", session)],
        cls="hpx-panel",
        data_place="collective",
    )


@pane("collective", order=10)
def collective(session: Session) -> Child:
    assert session.collective is not None
    names = session.dimension_names(moved_local(session.collective).value)
    return collective_html(session.scene, session.collective, names)


@action
def open_collective(session: Session, number: int) -> None:
    if found := session.scene.find(number):
        session.collective, session.phase, session.page = found, found.phase, ""


@action
def close_collective(session: Session) -> None:
    session.collective = None
