"""The registry of panes, which draw a session, and of actions, which change it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from hp_explore.graph.gc_pause import collector_paused
from hp_explore.views.html.markup import Child, button, do, join, note
from hp_explore.widgets.error_messages import ErrorMessage
from hp_explore.widgets.jobs import Stopped
from hp_explore.widgets.session import Session

Draw = Callable[[Session], Child]
Test = Callable[[Session], bool]
Handler = TypeVar("Handler", bound=Callable[..., None])

# The parts of the screen. Each is sent to the browser only when its HTML changes.
# The status is drawn last, since it lists the jobs that the others start.
SLOTS = ("toolbar", "banner", "page", "side", "flow", "mesh", "tensors", "why", "tabs", "status")
# These are hidden while `Session.page` is set.
BEHIND_A_PAGE = ("side", "flow", "mesh", "tensors", "why", "tabs")


@dataclass(frozen=True, slots=True)
class Pane:
    title: str
    draw: Draw
    order: int
    when: Test | None


PANES: dict[str, dict[str, Pane]] = {slot: {} for slot in (*SLOTS, "commands", "tab", "collective")}
ACTIONS: dict[str, Callable[..., None]] = {}


def pane(
    slot: str, *, order: int = 50, when: Test | None = None, title: str = ""
) -> Callable[[Draw], Draw]:
    """Draw in one of `SLOTS`, in "commands" at the toolbar's end, or in an open "collective"."""

    def add(draw: Draw) -> Draw:
        PANES[slot][f"{draw.__module__}.{draw.__name__}"] = Pane(title, draw, order, when)
        return draw

    return add


def tab(title: str, *, order: int = 50, when: Test | None = None) -> Callable[[Draw], Draw]:
    """Add a tab under the tensors. It is drawn only while it is open."""
    return pane("tab", order=order, when=when, title=title)


def action(handler: Handler) -> Handler:
    """Let `do(handler.__name__, **arguments)` call `handler(session, **arguments)`.

    The screen is redrawn afterwards. What the handler raises is shown beside the control.
    """
    if ACTIONS.setdefault(handler.__name__, handler).__module__ != handler.__module__:
        raise ValueError(f"Two actions are named {handler.__name__}.")
    return handler


def act(session: Session, action: str, /, *, place: str = "", **arguments: Any) -> None:
    """Run the action that a control asks for, and redraw."""
    with session.lock, collector_paused():
        session.problem, session.message = None, ""
        try:
            ACTIONS[action](session, **arguments)
        except Exception as error:
            session.complain(error, place)
        session.refresh()


def slot_html(session: Session, slot: str) -> str:
    if session.page and slot in BEHIND_A_PAGE:
        return ""
    try:
        return str(join([drawn(pane.draw, session) for pane in panes_in(slot, session)]))
    except Exception as error:
        return str(ErrorMessage.of(error).html())


def panes_in(slot: str, session: Session) -> list[Pane]:
    ordered = sorted(PANES[slot].values(), key=lambda pane: pane.order)
    return [pane for pane in ordered if pane.when is None or pane.when(session)]


def drawn(draw: Draw, session: Session) -> Child:
    """A pane's HTML, or the error that it raises, so that the other panes go on working."""
    try:
        return join(draw(session))
    except Stopped as stop:
        return note("Cancelled. ", button("Try again", do("retry", job=str(stop))))
    except Exception as error:
        return ErrorMessage.of(error).html()
