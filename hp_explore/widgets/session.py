"""What one explorer holds: a program, one plan with its history, and what is chosen on screen."""

import importlib
import threading
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from hp_explore.errors import PlanError
from hp_explore.graph.gc_pause import collector_paused
from hp_explore.graph.program import Call, Program, Region, Value
from hp_explore.graph.walk import is_leaf
from hp_explore.inference import partition
from hp_explore.inference.analysis.program_facts import facts_of
from hp_explore.inference.steps import Collective
from hp_explore.plan import Plan
from hp_explore.rules.registry import registered
from hp_explore.views.html.markup import join
from hp_explore.views.program.index import Focus, ProgramIndex
from hp_explore.views.program.tensors import PinSite, Shown, tensors_around
from hp_explore.widgets.jobs import Jobs, Progress
from hp_explore.widgets.lost_pins import Decisions, decisions_of, has_tensor, losses
from hp_explore.widgets.problems import ErrorMessage
from hp_explore.widgets.registry import (
    ACTIONS,
    BEHIND_A_PAGE,
    ON_OPEN,
    SLOTS,
    Stopped,
    drawn,
    panes_in,
)

T = TypeVar("T")

MOST_UNDOS = 200
# Up to this many calls, a pane's work is done before painting instead of in a job.
FEW_CALLS = 30


class UndoPoint(NamedTuple):
    """What undo goes back to."""

    program: Program  # As traced, without the plan's rules.
    plan: Plan
    origin: Any  # What the program was made from: the gallery's text.
    cost_options: Mapping[str, Any]  # For `estimate`.
    # The part of the plan that came ready-made, and can be had again. The rest is the user's work.
    ready_made: Decisions


class _Failure(NamedTuple):
    error: Exception


class Session:
    """Knows nothing of widgets. Whoever reads or changes it from a thread holds `lock`."""

    def __init__(
        self,
        program: Program,
        plan: Plan,
        origin: Any = None,
        *,
        cost_options: Mapping[str, Any] | None = None,
        is_ready_made: bool = False,
    ) -> None:
        self.lock = threading.RLock()
        self.scene, self._rules = ProgramIndex(partition(program, plan)), registered()
        ready_made = decisions_of(self.scene) if is_ready_made else {}
        self.now = UndoPoint(program, plan, origin, cost_options or {}, ready_made)
        self.past: deque[UndoPoint] = deque(maxlen=MOST_UNDOS)
        self.future: list[UndoPoint] = []
        self.jobs = Jobs(self.lock, lambda: self.refresh("status"), self.refresh, self.complain)

        self.focus: Focus = self.program.root
        self.phase = "forward"
        self.page = ""
        self.tab = ""
        self.collective: Collective | None = None  # The one whose panel is open.
        self.problem: ErrorMessage | None = None
        self.message = ""  # What the last action has to say, such as where it saved a file.
        self.notice: list[str] = []  # What the last edit took away, until the next edit.
        self.state: dict[str, Any] = {}  # For panes to keep what they like.
        self.results: dict[Any, Any] = {}  # The same, but emptied by every edit.
        self.watched = False  # Whether a browser shows it. No job starts by itself until then.

        # A pane may replace these: the names that an edit applies to, and what to call dimensions.
        self.edit_scope: Callable[[PinSite], list[str]] = lambda site: [site.name]
        self.dimension_names: Callable[[Value], tuple[str, ...]] = lambda value: ()
        # The widget replaces these.
        self.on_paint: Callable[[dict[str, str]], None] = lambda slots: None
        self.on_download: Callable[[str, str], None] = lambda filename, text: None
        self._edits = 0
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
    def traced(self) -> Program:
        """The program as the user holds it. `program` is a copy of it if the plan has rules."""
        return self.now.program

    @property
    def plan(self) -> Plan:
        return self.scene.plan

    @property
    def origin(self) -> Any:
        return self.now.origin

    @property
    def cost_options(self) -> Mapping[str, Any]:
        return self.now.cost_options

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
        result = facts_of(self.program).values.get(value)
        if result is None or result.producer is None:
            raise PlanError(f"No call in {self.program.name} makes {value!r}.")
        return result.producer

    def set_plan(self, plan: Plan) -> None:
        """Take a plan in which the user has changed just what they meant to.

        Like every edit it can be undone, and if it raises, the last good state stays.
        """
        self._take(self.now._replace(plan=plan))

    def set_cost_options(self, **options: Any) -> None:
        self._take(self.now._replace(cost_options={**self.cost_options, **options}))

    def adapt(
        self, plan: Plan, program: Program | None = None, origin: Any = None, *, why: str = ""
    ) -> None:
        """Take the plan as something else has changed it, and say all that this takes away."""
        before, last = self._take_another(plan, program, origin)
        after, own = decisions_of(self.scene), _without(before, last.ready_made)
        self.now = self.now._replace(ready_made={k: v for k, v in after.items() if k not in own})
        watched = {k: v for k, v in before.items() if k in own or has_tensor(self.program, k)}
        if lost := losses(watched, after, last.program):
            self.notice[:0] = filter(None, [*lost, why])

    def replace(self, plan: Plan, program: Program | None = None, origin: Any = None) -> None:
        """Take a ready-made plan, and say what of the user's own work it takes the place of."""
        before, last = self._take_another(plan, program, origin)
        after, own = decisions_of(self.scene), _without(before, last.ready_made)
        self.now = self.now._replace(ready_made=_without(after, own))
        self.notice[:0] = losses(own, after, last.program)

    def _take_another(
        self, plan: Plan, program: Program | None, origin: Any
    ) -> tuple[Decisions, UndoPoint]:
        """Gives what was on screen before."""
        last, before = self.now, decisions_of(self.scene)
        edit = last._replace(plan=plan)
        self._take(edit._replace(program=program, origin=origin) if program else edit)
        return before, last

    def _take(self, edit: UndoPoint) -> None:
        if edit != (last := self.now):
            self._show(edit)
            self.past.append(last)
            self.future.clear()

    def undo(self) -> None:
        if self.past:
            last = self.now
            self._show(self.past[-1])
            self.past.pop()
            self.future.append(last)

    def redo(self) -> None:
        if self.future:
            last = self.now
            self._show(self.future[-1])
            self.future.pop()
            self.past.append(last)

    def _show(self, edit: UndoPoint) -> None:
        is_same_program = edit.program is self.now.program
        if is_same_program and edit.plan == self.plan and not self.rules_changed:
            self.now, self.notice = edit, []
            return
        scene = ProgramIndex(partition(edit.program, edit.plan))
        if scene.program is not self.program:
            self.focus = _counterpart(self.focus, scene.program, is_same_program)
        self.notice = [
            f"{job.label}: stopped by this edit."
            for job in self.jobs.cancel_all(stale_only=True)
            if job.label and ("derived", job.name) not in self.results
        ]
        self.scene, self.now, self.results = scene, edit, {}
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
                debounced=True,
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
        with self.lock, collector_paused():
            self._open_workbench()
            self.problem, self.message = None, ""
            try:
                ACTIONS[action](self, **arguments)
            except Exception as error:
                self.complain(error, place)
            self.refresh()

    def complain(self, error: Exception, place: str = "") -> None:
        self.problem = ErrorMessage.of(error, place)

    def html(self, slot: str) -> str:
        if self.page and slot in BEHIND_A_PAGE:
            return ""
        try:
            return str(join([drawn(pane, self) for pane in panes_in(slot, self)]))
        except Exception as error:
            return str(ErrorMessage.of(error).html())

    def refresh(self, *slots: str) -> None:
        with self.lock:
            if self.rules_changed and not slots:
                try:
                    self._show(self.now)
                except Exception as error:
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


def _without(decisions: Decisions, others: Decisions) -> Decisions:
    return {entry: text for entry, text in decisions.items() if others.get(entry) != text}


def _counterpart(focus: Focus, program: Program, has_the_same_calls: bool) -> Focus:
    if not isinstance(focus, Call):
        return region_named(program, focus.name) or program.root
    if has_the_same_calls and focus.results:
        return facts_of(program).values[focus.results[0].name].producer or program.root
    return _counterpart(focus.region, program, has_the_same_calls)


def region_named(program: Program, name: str) -> Region | None:
    """The first call of the module of this name."""
    return facts_of(program).modules.get(name, [None])[0] if name else program.root
