"""What the ranks do and why, and the panel that a click on a collective opens."""

from hp_explore.views.html.markup import Child, button, close_button, do, tag
from hp_explore.views.program.collective import collective_html
from hp_explore.views.program.steps import (
    FEW_CALLS,
    MOST_CALLS,
    StepLine,
    collective_text,
    count_calls,
    lines_html,
    lines_of,
    traffic_html,
    value_sent,
)
from hp_explore.widgets.changes import added
from hp_explore.widgets.panes.running import wrong_call
from hp_explore.widgets.registry import action, drawn, pane, panes_in
from hp_explore.widgets.session import Session


@pane("why")
def steps(session: Session) -> Child:
    index, wrong, every = session.index, wrong_call(session), session.view.every_call
    lines = session.cached(lines_of, index, session.focus, session.phase, wrong, every=every)
    count = session.cached(count_calls, index, session.focus)
    label = "Only what matters" if every else f"All {count} calls"
    switch = FEW_CALLS < count <= MOST_CALLS and button(
        label, do("set_view", every_call=not every), cls="quiet"
    )
    sends = [line for line in lines if line.collective is not None]
    new = added(session, "why", (id(session.focus), session.phase), sends, _identity)
    return tag(
        "div",
        tag(
            "header",
            tag("span", "Why", cls="hpx-heading"),
            traffic_html(index, lines),
            cls="hpx-row",
        ),
        tag(
            "div",
            lines_html(index, lines, live=True, wrong=wrong, chosen=session.collective, new=new),
            switch,
            data_key=f"{session.region.name} {session.phase}",  # Another list starts at its top.
        ),
        cls="hpx-why",
        data_key="why",
    )


def _identity(line: StepLine) -> tuple[str, str]:
    return line.title, line.subject


@pane("tensors", when=lambda session: session.collective is not None)
def panel(session: Session) -> Child:
    """An open collective takes the cards' place, so that its line of code stays in view."""
    assert session.collective is not None
    close = close_button("Close the collective", do("close_collective"))
    return tag(
        "section",
        tag("header", tag("b", collective_text(session.collective)), close),
        [
            tag("div", html, data_key=part.draw.__name__)
            for part in panes_in("collective", session)
            if (html := drawn(part.draw, session))
        ],
        cls="hpx-panel hpx-opened",
        data_place="collective",
    )


@pane("collective", order=10)
def collective(session: Session) -> Child:
    assert session.collective is not None
    names = session.dimension_names(value_sent(session.collective).value)
    return collective_html(session.index, session.collective, names)


@action
def open_collective(session: Session, number: int) -> None:
    if found := session.index.find(number):
        session.collective, session.phase, session.page = found, found.phase, ""


@action
def close_collective(session: Session) -> None:
    session.collective = None
