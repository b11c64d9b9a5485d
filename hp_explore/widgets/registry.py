"""How a file adds to the explorer: panes that draw a session, and actions that change it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from hp_explore.views.html.markup import Child, button, do, join, tag
from hp_explore.widgets.problems import ErrorMessage

if TYPE_CHECKING:
    from hp_explore.widgets.session import Session

Draw = Callable[["Session"], Child]
Test = Callable[["Session"], bool]
Handler = TypeVar("Handler", bound=Callable[..., None])

# The parts of the screen. Each is sent to the browser only when its HTML changes.
SLOTS = ("toolbar", "banner", "page", "side", "mesh", "stage", "why", "tabs", "status")
# These give way while `Session.page` is set.
BEHIND_A_PAGE = ("side", "mesh", "stage", "why", "tabs")


class Stopped(Exception):
    """Raised to a pane whose job, named by the argument, the user has cancelled."""


@dataclass(frozen=True, slots=True)
class Pane:
    title: str
    draw: Draw
    order: int
    when: Test | None


PANES: dict[str, dict[str, Pane]] = {slot: {} for slot in (*SLOTS, "commands", "tab", "collective")}
ACTIONS: dict[str, Callable[..., None]] = {}
ON_OPEN: list[Callable[..., None]] = []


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


def on_open(handler: Handler) -> Handler:
    """Call `handler(session)` once for each session, before it acts or draws a model."""
    ON_OPEN.append(handler)
    return handler


def panes_in(slot: str, session: Session) -> list[Pane]:
    ordered = sorted(PANES[slot].values(), key=lambda pane: pane.order)
    return [pane for pane in ordered if pane.when is None or pane.when(session)]


def drawn(pane: Pane, session: Session) -> Child:
    """A pane that fails says so in its own place, and the others go on working."""
    try:
        return join(pane.draw(session))
    except Stopped as stop:
        return tag(
            "p", "Cancelled. ", button("Try again", do("retry", job=str(stop))), cls="hpx-note"
        )
    except Exception as error:
        return ErrorMessage.of(error).html()
