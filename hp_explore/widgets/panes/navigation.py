"""Undo and redo, the tabs, the choice of a module or call, and the jobs' progress."""

import dataclasses
from typing import Any

from hp_explore.errors import PlanError
from hp_explore.views.html.markup import Child, button, close_button, do, notice, tab_button, tag
from hp_explore.widgets.registry import action, drawn, pane, panes_in
from hp_explore.widgets.session import Session, region_named


@action
def watch(session: Session) -> None:
    session.watched = True


@action
def dismiss(session: Session) -> None:
    """Clear the last message, as any action does."""


@action
def undo(session: Session) -> None:
    session.undo()


@action
def redo(session: Session) -> None:
    session.redo()


@pane("toolbar", order=60)
def commands(session: Session) -> Child:
    parts = [drawn(part.draw, session) for part in panes_in("commands", session)]
    return tag("div", parts, cls="hpx-commands", data_key="commands")


@pane("commands", order=60)
def history(session: Session) -> Child:
    back, on = (do("undo") if session.past else None), (do("redo") if session.future else None)
    return tag(
        "div",
        button("↶", back, aria_label="Undo", title="Undo (Ctrl+Z)"),
        button("↷", on, aria_label="Redo", title="Redo (Ctrl+Shift+Z)"),
        cls="hpx-segmented hpx-history",
        data_key="history",
    )


@pane("commands", order=99)
def window_button(session: Session) -> Child:
    tip = "Whole window. Escape goes back to the notebook"
    return tag("button", data_window=True, aria_label="Whole window", title=tip)


@pane("banner", order=20)
def edit_notice(session: Session) -> Child:
    """The notice of what the last edit removed, under the toolbar and the call that make edits."""
    return bool(session.notice) and notice(
        tag("span", " ".join(session.notice)),
        bool(session.past) and button("Undo this", do("undo")),
        close_button("Dismiss this notice", do("dismiss_notice")),
        key="notice",
    )


@action
def dismiss_notice(session: Session) -> None:
    session.notice = []


@action
def focus_module(session: Session, name: str) -> None:
    if (region := region_named(session.program, name)) is None:
        raise PlanError(f"{session.program.name} calls no module named {name!r}.")
    session.focus, session.page, session.collective = region, "", None


@action
def focus_call(session: Session, value: str) -> None:
    session.focus, session.page, session.collective = session.call_making(value), "", None


@action
def set_view(session: Session, **changes: Any) -> None:
    session.view = dataclasses.replace(session.view, **changes)


@action
def open_tab(session: Session, title: str) -> None:
    session.tab = title


@pane("tabs")
def tabs(session: Session) -> Child:
    listed = panes_in("tab", session)
    chosen = next((one for one in listed if one.title == session.tab), listed[0])
    heads = [
        tab_button(one.title, do("open_tab", title=one.title), one is chosen) for one in listed
    ]
    return (
        tag("div", heads, role="tablist", cls="hpx-tabs"),
        tag(
            "div",
            drawn(chosen.draw, session),
            role="tabpanel",
            aria_label=chosen.title,
            cls="hpx-tab",
            data_key=chosen.title,
            data_place="tab",
        ),
    )


@action
def cancel(session: Session, job: str) -> None:
    if running := session.jobs.running.get(job):
        session.cancel(job)
        session.message = f"{running.label}: cancelled."


@action
def retry(session: Session, job: str) -> None:
    session.retry(job)


@pane("status", order=20)
def jobs(session: Session) -> Child:
    return [
        tag(
            "div",
            tag("progress", value=job.fraction, aria_label=job.label),
            tag("span", job.label, job.text and tag("span", f": {job.text}", cls="hpx-muted")),
            button("Cancel", do("cancel", job=job.name)),
            cls="hpx-job",
            data_key=job.name,
        )
        for job in session.jobs.running.values()
        if job.label
    ]


@pane("status", order=30)
def message(session: Session) -> Child:
    return session.message and tag("p", session.message, cls="hpx-message")
