"""The widget: it carries a session's HTML to the browser, and the browser's actions back."""

import functools
import weakref
from typing import Any

import traitlets
from IPython.display import DisplayHandle, display

from hp_explore.errors import PlanError
from hp_explore.graph.program import Program
from hp_explore.plan import Plan
from hp_explore.sharded import Sharded
from hp_explore.views import cell
from hp_explore.views.html.markup import tag
from hp_explore.widgets import kernel, panes  # noqa: F401  Importing registers the panes.
from hp_explore.widgets.browser_widget import BrowserWidget, browser_code
from hp_explore.widgets.registry import SLOTS, act, slot_html
from hp_explore.widgets.session import Session, is_model

_STATIC = "This is a static picture. Run the cell to explore it."
_OUTDATED = (
    "Since the page was reloaded, a saved notebook keeps an older picture than this one. "
    "Run the cell again to renew it."
)
_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


@functools.cache
def _plotly_script() -> bytes:
    from plotly.offline import get_plotlyjs

    return get_plotlyjs().encode()


def _load_workbench() -> None:
    """Register the workbench's panes. An operator's first paint is 0.1 s sooner without them."""
    from hp_explore.widgets import workbench  # noqa: F401


def _show_new_rules(_: Any) -> None:
    for session in list(_sessions):
        if session.watched and session.rules_changed:
            session.refresh()


class Explorer(BrowserWidget):
    """What `explore` returns. `plan` can be read, set and observed like any widget's value."""

    _esm = browser_code("browser/*.js", "workbench/*.js")
    _css = cell.style_sheet() + browser_code("browser/*.css", "workbench/*.css")

    plan = traitlets.Any()

    # A trait for each slot, so that only what has changed travels. `_pulse` triggers the paint.
    _toolbar, _banner, _page, _side, _flow, _mesh, _tensors, _why, _tabs, _status = (
        traitlets.Unicode().tag(sync=True) for _ in SLOTS
    )
    _pulse = traitlets.Dict().tag(sync=True)

    def __init__(self, session: Session) -> None:
        self._session, self._paints = session, 0
        self._answered = ""  # The id of the browser's last action.
        self._stills: list[DisplayHandle] = []
        self._still_edition = session.edition
        if is_model(session):
            _load_workbench()
        with session.lock:
            slots = {f"_{slot}": slot_html(session, slot) for slot in SLOTS}
            super().__init__(plan=session.plan, _pulse=self._next_pulse(), **slots)
            session.on_change, session.on_download = self._paint, self._download
        self.on_msg(self._receive)
        _sessions.add(session)
        kernel.follow_cells(_show_new_rules)

    @property
    def program(self) -> Program:
        """The traced function or model that is on screen."""
        return self._session.traced

    @property
    def sharded(self) -> Sharded:
        """The program under the plan that is on screen."""
        return Sharded(self._session.index.rank_program)

    @traitlets.validate("plan")
    def _take_plan(self, proposal: dict[str, Any]) -> Plan:
        plan, session = proposal["value"], self._session
        if not isinstance(plan, Plan):
            raise PlanError(f"explorer.plan takes a Plan, not a {type(plan).__name__}.")
        with session.lock:
            if plan != session.plan:
                session.set_plan(plan)
                session.refresh()
            return session.plan

    def _next_pulse(self) -> dict[str, Any]:
        session, problem = self._session, self._session.problem
        self._paints += 1
        return {
            "paints": self._paints,
            "answered": self._answered,
            "working": bool(session.jobs.running),
            "problem": problem and problem._asdict() | {"html": problem.html("raised")},
            "edition": session.edition,
        }

    def _paint(self, slots: tuple[str, ...]) -> None:
        with self.hold_sync():
            for slot in slots or SLOTS:
                setattr(self, f"_{slot}", slot_html(self._session, slot))
            self._pulse = self._next_pulse()
        self.plan = self._session.plan

    def _download(self, filename: str, text: str) -> None:
        self.send({"kind": "download", "filename": filename}, [text.encode()])

    def _receive(self, _: Any, message: dict[str, Any], buffers: list[memoryview]) -> None:
        if message["kind"] == "plotly":
            self.send({"kind": "plotly"}, [_plotly_script()])
            return
        with self._session.lock:
            if message["kind"] == "act":
                self._answered = message["id"]
                upload = {"content": bytes(buffers[0])} if buffers else {}
                given = message["given"] | upload
                _load_workbench()
                act(self._session, message["name"], place=message["place"], **given)
            elif message["kind"] == "poll":
                if message["paints"] != self._paints:
                    self.send_state([f"_{slot}" for slot in SLOTS])
                self._pulse = self._next_pulse()
            elif self._stills and self._still_edition != self._session.edition:
                picture = self._still_picture()
                for still in self._stills:
                    still.update(picture, raw=True)

    def _still_picture(self) -> dict[str, str]:
        session = self._session
        self._still_edition = session.edition
        notes = (
            tag("p", _STATIC, cls="hpx-note hpx-static"),
            tag("p", _OUTDATED, cls="hpx-note hpx-outdated", hidden=True),
        )
        marks = {"data_still": self._comm_id, "data_edition": session.edition}
        html = cell.still_html(session.index, session.focus, session.phase, notes, **marks)
        return {"text/html": html, "text/plain": repr(self.sharded)}

    def _ipython_display_(self) -> None:
        """Display the widget, and a static picture that follows the edits and is saved."""
        data, metadata = self._repr_mimebundle_() or ({}, {})
        display(data, metadata=metadata, raw=True)
        with self._session.lock:
            if still := display(self._still_picture(), raw=True, display_id=True):
                self._stills.append(still)

    def close(self) -> None:
        """Stop the explorer's work and take it off the screen. Its plan can still be read."""
        self._session.close()
        if self.comm is not None:
            self.layout.close()
        super().close()

    def __repr__(self) -> str:
        return f"<Explorer {self._session.program.name} on {self._session.plan.mesh}>"
