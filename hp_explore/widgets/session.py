"""What one explorer holds: a program, one plan with its history, and what is chosen on screen."""

import copy
import importlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from hp_explore.errors import ExploreError, PlanError
from hp_explore.graph.collector import collector_paused
from hp_explore.graph.program import Call, Program, Region, Value
from hp_explore.graph.walk import is_leaf
from hp_explore.inference import partition
from hp_explore.inference.stamping import Sketch
from hp_explore.inference.steps import Collective
from hp_explore.inference.survey import survey_of
from hp_explore.plan import Plan
from hp_explore.rules.registry import registered
from hp_explore.views.markup import join
from hp_explore.views.scene import Focus, Scene
from hp_explore.views.tensors import Shown, Site, tensors_around
from hp_explore.widgets import kernel
from hp_explore.widgets.jobs import Jobs, Progress
from hp_explore.widgets.registry import (
    ACTIONS,
    BEHIND_A_PAGE,
    ON_OPEN,
    SLOTS,
    Stopped,
    drawn,
    error_text,
    panes_in,
)

T = TypeVar("T")

MOST_UNDOS = 200
# Up to this many calls, a pane's work is done before painting instead of in a job.
FEW_CALLS = 30
# Work that starts by itself lets the paint go first, and a quick second click saves it.
SECONDS_FOR_A_PAINT = 0.06
_SECONDS_TO_SEND = 0.002
# Freeing the last plan, starting jobs and JupyterLab's own redraw on "idle" wait for our frame.
_SECONDS_TO_DRAW = 0.04


class Edit(NamedTuple):
    """What undo goes back to. `origin` is what the program was made from: the gallery's text."""

    program: Program
    plan: Plan
    origin: Any


class Problem(NamedTuple):
    """A message, and the `data-place` of the element that it belongs in; "" for the top."""

    text: str
    place: str = ""


class _Failure(NamedTuple):
    error: Exception


class Session:
    """Knows nothing of widgets. Whoever reads or changes it from a thread holds `lock`."""

    def __init__(self, program: Program, plan: Plan, origin: Any = None) -> None:
        self.lock = threading.RLock()
        self.scene = Scene(partition(program, plan))
        self.origin, self._rules = origin, registered()
        self.past: deque[Edit] = deque(maxlen=MOST_UNDOS)
        self.future: list[Edit] = []
        self.jobs = Jobs(self.lock, lambda: self.refresh("status"), self.refresh, self.complain)

        self.focus: Focus = program.root
        self.phase = "forward"
        self.page = ""
        self.tab = ""
        self.collective: Collective | None = None  # The one whose panel is open.
        self.problem: Problem | None = None
        self.message = ""  # What the last action has to say, such as where it saved a file.
        self.state: dict[str, Any] = {}  # For panes to keep what they like.
        self.results: dict[Any, Any] = {}  # The same, but emptied by every edit.
        self.watched = False  # Whether a browser shows it. No job starts by itself until then.

        # A pane may replace these: the names that an edit applies to, and what to call dimensions.
        self.edit_scope: Callable[[Site], list[str]] = lambda site: [site.name]
        self.dimension_names: Callable[[Value], tuple[str, ...]] = lambda value: ()
        # The widget replaces these.
        self.on_paint: Callable[[dict[str, str]], None] = lambda slots: None
        self.on_download: Callable[[str, str], None] = lambda filename, text: None
        self._edits, self._is_acting = 0, False
        self._has_workbench = False
        if not is_leaf(program.root):
            self._open_workbench()

    def _open_workbench(self) -> None:
        """An operator's first paint does without it, since it takes a while to import."""
        if not self._has_workbench:
            importlib.import_module("hp_explore.widgets.workbench")
            self._has_workbench = True
            for handler in ON_OPEN:
                handler(self)

    @property
    def program(self) -> Program:
        return self.scene.program

    @property
    def plan(self) -> Plan:
        return self.scene.plan

    @property
    def region(self) -> Region:
        """The module in focus, or the one around the call in focus."""
        return self.focus.region if isinstance(self.focus, Call) else self.focus

    @property
    def is_small(self) -> bool:
        return len(self.program.calls) <= FEW_CALLS

    @property
    def edition(self) -> str:
        """Changes whenever the picture of the tensors does."""
        return f"{self._edits} {id(self.focus)} {self.phase}"

    @property
    def rules_changed(self) -> bool:
        return self._rules != registered()

    def tensors(self) -> tuple[list[Shown], list[Shown]]:
        """What goes into the focus and what comes out, in the chosen phase."""
        key = ("tensors", self.focus, self.phase)
        if key not in self.results:
            self.results[key] = tensors_around(self.scene, self.focus, self.phase)
        return self.results[key]

    def call_making(self, value: str) -> Call:
        """Controls name a call by one of its results."""
        result = survey_of(self.program).values.get(value)
        if result is None or result.producer is None:
            raise PlanError(f"No call in {self.program.name} makes {value!r}.")
        return result.producer

    def set_plan(self, plan: Plan) -> None:
        """Take `plan`, or raise and keep the last good one."""
        self.open(self.program, plan, self.origin)

    def open(self, program: Program, plan: Plan, origin: Any = None) -> None:
        """Take another program too, as one step that can be undone."""
        if program is self.program and plan == self.plan:
            return
        last = self._edit()
        self._show(Edit(program, plan, origin))
        self.past.append(last)
        self.future.clear()

    def undo(self) -> None:
        if self.past:
            last = self._edit()
            self._show(self.past[-1])
            self.past.pop()
            self.future.append(last)

    def redo(self) -> None:
        if self.future:
            last = self._edit()
            self._show(self.future[-1])
            self.future.pop()
            self.past.append(last)

    def infer_again(self) -> None:
        """After a rule has changed."""
        self._rules = registered()
        self._show(self._edit())

    def _edit(self) -> Edit:
        return Edit(self.program, self.plan, self.origin)

    def _paint_ahead(self, sketch: Sketch) -> None:
        """The browser paints the tensors while the other layers and panes are worked out."""
        if self._is_acting and not self.page and sketch.is_final(self.region):
            ahead = copy.copy(self)
            ahead.scene, ahead.results, ahead.collective = Scene(sketch.ranks), {}, None
            self.on_paint({"stage": ahead.html("stage")})
            kernel.give_way(_SECONDS_TO_SEND)

    def _show(self, edit: Edit) -> None:
        preview = self._paint_ahead if edit.program is self.program else None
        scene = Scene(partition(edit.program, edit.plan, preview=preview))
        if edit.program is not self.program:
            self.focus = region_named(edit.program, self.region.name) or edit.program.root
        self.jobs.cancel_all(stale_only=True)
        self.scene, self.origin, self.results = scene, edit.origin, {}
        self.collective = self.problem = None
        self._rules, self._edits = registered(), self._edits + 1
        if self.phase == "backward" and not scene.has_gradients:
            self.phase = "forward"

    def derived(
        self,
        name: str,
        work: Callable[[Progress], T],
        *,
        label: str = "",
        now: bool = False,
        exclusive: bool = True,
    ) -> T | None:
        """`work(progress)`, once for each plan; None until a job has done it, unless `now`."""
        results = self.results
        if name not in results and now:
            results[name] = work(lambda *report: None)
        elif name not in results and self.watched and name not in self.jobs.running:
            results["derived", name] = True
            self.jobs.start(
                name,
                work,
                lambda result: results.update({name: result}),
                failed=lambda error: results.update({name: _Failure(error)}),
                label=label,
                exclusive=exclusive,
                delay=SECONDS_FOR_A_PAINT,
            )
        if isinstance(result := results.get(name), _Failure):
            raise result.error
        return result

    def cancel(self, job: str) -> None:
        """Stop a job. One that a pane started is not started again until the user asks."""
        self.jobs.cancel(job)
        if ("derived", job) in self.results:
            self.results[job] = _Failure(Stopped(job))

    def act(self, action: str, /, *, place: str = "", **arguments: Any) -> None:
        """Do what a control asks for, and redraw."""
        with self.lock, collector_paused(), self.jobs.held():
            self._open_workbench()
            self.problem, self.message = None, ""
            before = self.scene  # Freeing a large one takes a while, so it is held past the paint.
            self._is_acting = True
            try:
                ACTIONS[action](self, **arguments)
            except Exception as error:
                self.complain(error, place)
            finally:
                self._is_acting = False
            self.refresh()
            kernel.give_way(_SECONDS_TO_DRAW)
            del before

    def complain(self, error: Exception, place: str = "") -> None:
        self.problem = Problem(error_text(error), place)

    def html(self, slot: str) -> str:
        if self.page and slot in BEHIND_A_PAGE:
            return ""
        return str(join([drawn(pane, self) for pane in panes_in(slot, self)]))

    def refresh(self, *slots: str) -> None:
        with self.lock:
            if self.rules_changed and not slots:
                try:
                    self.infer_again()
                except ExploreError as error:
                    self.complain(error)
            self.on_paint({slot: self.html(slot) for slot in slots or SLOTS})

    def close(self) -> None:
        with self.lock:
            self.watched = False
            self.jobs.cancel_all()
            self.past.clear()
            self.future.clear()
            self.results = {}
            self.on_paint, self.on_download = lambda slots: None, lambda filename, text: None


def region_named(program: Program, name: str) -> Region | None:
    """The first call of the module of this name."""
    return survey_of(program).modules.get(name, [None])[0] if name else program.root
