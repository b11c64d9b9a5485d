"""The state of one explorer: a program, a plan with its undo history, and what is selected."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

from hp_explore.errors import PlanError
from hp_explore.graph.program import Call, Program, Region, Value
from hp_explore.graph.walk import is_leaf
from hp_explore.inference import partition
from hp_explore.inference.analysis.dimension_names import dimension_names
from hp_explore.inference.analysis.program_facts import facts_of
from hp_explore.inference.steps import Collective
from hp_explore.plan import Plan
from hp_explore.rules.registry import registered
from hp_explore.views.program.index import Focus, ProgramIndex
from hp_explore.views.program.tensors import ShownTensor, tensors_around
from hp_explore.widgets.error_messages import ErrorMessage
from hp_explore.widgets.gallery.typed_call import TypedCall
from hp_explore.widgets.jobs import Jobs, Progress, Stopped
from hp_explore.widgets.lost_pins import Decisions, decisions_of, has_tensor, losses
from hp_explore.widgets.step_edits import with_dividing_microbatches

P = ParamSpec("P")
T = TypeVar("T")

MOST_UNDOS = 200
# Up to this many calls, a pane's work is done before painting instead of in a job.
FEW_CALLS = 30


class UndoPoint(NamedTuple):
    """One entry of the undo history."""

    program: Program  # As traced, without the plan's rules.
    plan: Plan
    call: TypedCall | None  # In the gallery, what the program was traced from.
    cost_options: Mapping[str, Any]  # For `estimate`.
    # The part of the plan that came ready-made, and can be had again. The rest is the user's work.
    ready_made: Decisions


@dataclass
class ViewOptions:
    """The screen's switches. They outlast edits of the plan, and undo leaves them alone."""

    mesh_in_3d: bool = False
    every_card: bool = False
    every_call: bool = False
    player: bool = False  # Whether the user has opened the collective player.
    one_layer: bool = False  # Whether the timeline shows one layer, and not the entire step.
    edit_all_repeats: bool = True
    side: str = "tree"  # What stands beside a model's tensors: "tree", "flow" or "mesh".
    lit_axis: str = ""  # On the Devices page, with the number of one of its groups.
    lit_group: int = 0
    operator_search: str = ""
    chosen_tensors: list[str] = field(default_factory=list)  # The latest first.


class Session:
    """What the panes draw and the actions change. A thread that uses it must hold `lock`."""

    def __init__(
        self,
        program: Program,
        plan: Plan,
        call: TypedCall | None = None,
        *,
        cost_options: Mapping[str, Any] | None = None,
        is_ready_made: bool = False,
    ) -> None:
        self.lock = threading.RLock()
        self.index, self._rules = ProgramIndex(partition(program, plan)), registered()
        ready_made = decisions_of(self.index) if is_ready_made else {}
        self.now = UndoPoint(program, plan, call, cost_options or {}, ready_made)
        self.is_gallery = call is not None  # Whether menus offer other operators and models.
        self.past: deque[UndoPoint] = deque(maxlen=MOST_UNDOS)
        self.future: list[UndoPoint] = []
        self.jobs = Jobs(self.lock, lambda: self.refresh("status"), self.refresh, self.complain)

        self.focus: Focus = self.program.root
        self.phase = "forward"
        self.page = ""
        self.tab = ""
        self.view = ViewOptions()
        self.collective: Collective | None = None  # The one whose panel is open.
        self.problem: ErrorMessage | None = None
        self.message = ""  # What the last action has to say, such as where it saved a file.
        self.notice: list[str] = []  # What the last edit removed from the plan, until the next.
        self.watched = False  # Whether a browser shows it. No job starts by itself until then.
        self.edits = 0  # How often the plan or the program has changed.
        self._states: dict[type, object] = {}
        self._cache: dict[Hashable, object] = {}  # Emptied by every change of the plan.

        # The widget replaces these. `on_change` gets the slots to redraw; none means all.
        self.on_change: Callable[[tuple[str, ...]], None] = lambda slots: None
        self.on_download: Callable[[str, str], None] = lambda filename, text: None

    @property
    def program(self) -> Program:
        return self.index.program

    @property
    def traced(self) -> Program:
        """The program as the user holds it. `program` is a copy of it if the plan has rules."""
        return self.now.program

    @property
    def plan(self) -> Plan:
        return self.index.plan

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
        """A key that changes whenever the picture of the tensors does."""
        return f"{self.edits} {id(self.focus)} {self.phase}"

    @property
    def rules_changed(self) -> bool:
        return self._rules != registered()

    def state(self, kind: type[T]) -> T:
        """A pane's own state: this session's one instance of `kind`, made on first use."""
        if kind not in self._states:
            self._states[kind] = kind()
        return cast(T, self._states[kind])

    def results(self, kind: type[T]) -> T:
        """A pane's state that, unlike `state`, starts afresh whenever the plan changes."""
        return self.cached(kind)

    def cached(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """The result of a call, computed once for each plan and arguments."""
        key = function, args, *kwargs.items()
        if key not in self._cache:
            self._cache[key] = function(*args, **kwargs)
        return cast(T, self._cache[key])

    def tensors(self) -> tuple[list[ShownTensor], list[ShownTensor]]:
        """The inputs and the results of the focus; under Backward, their gradients."""
        return self.cached(tensors_around, self.index, self.focus, self.phase)

    def dimension_names(self, value: Value) -> tuple[str, ...]:
        """The names of a value's dimensions in a model, such as "batch"; none for an operator."""
        found = dimension_names(self.program).get(value, ()) if is_model(self) else ()
        return tuple(name or "" for name in found) if any(found) else ()

    def call_making(self, value: str) -> Call:
        """The call that makes the value of this name, which is how controls refer to a call."""
        result = facts_of(self.program).values.get(value)
        if result is None or result.producer is None:
            raise PlanError(f"No call in {self.program.name} makes {value!r}.")
        return result.producer

    def set_plan(self, plan: Plan, **cost_options: Any) -> None:
        """Take a plan in which the user has changed just what they meant to.

        Like every edit it can be undone, and if it raises, the last good state stays.
        """
        self._take(self.now._replace(plan=plan, cost_options={**self.cost_options, **cost_options}))

    def set_cost_options(self, **options: Any) -> None:
        self.set_plan(self.now.plan, **options)

    def adapt(
        self,
        plan: Plan,
        program: Program | None = None,
        call: TypedCall | None = None,
        *,
        why: str = "",
    ) -> None:
        """Take a plan that follows from another edit, and give notice of every lost pin."""
        asked, plan = plan.microbatches, with_dividing_microbatches(plan, program or self.traced)
        if plan.microbatches != asked:
            why = f"{why} A replica's batch does not split into {asked:,} microbatches.".strip()
        before, last = self._take_another(plan, program, call)
        after, own = decisions_of(self.index), _without(before, last.ready_made)
        self.now = self.now._replace(ready_made={k: v for k, v in after.items() if k not in own})
        watched = {k: v for k, v in before.items() if k in own or has_tensor(self.program, k)}
        if lost := losses(watched, after, last.program):
            self.notice[:0] = filter(None, [*lost, why])

    def replace(
        self,
        plan: Plan,
        program: Program | None = None,
        call: TypedCall | None = None,
        **cost_options: Any,
    ) -> None:
        """Take a ready-made plan, and give notice of the user's own pins that it replaces."""
        before, last = self._take_another(plan, program, call, **cost_options)
        after, own = decisions_of(self.index), _without(before, last.ready_made)
        self.now = self.now._replace(ready_made=_without(after, own))
        self.notice[:0] = losses(own, after, last.program)

    def _take_another(
        self, plan: Plan, program: Program | None, call: TypedCall | None, **cost_options: Any
    ) -> tuple[Decisions, UndoPoint]:
        """Make the edit, and return the decisions and the undo point from before it."""
        last, before = self.now, decisions_of(self.index)
        edit = last._replace(plan=plan, cost_options={**self.cost_options, **cost_options})
        self._take(edit._replace(program=program, call=call) if program else edit)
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
        index = ProgramIndex(partition(edit.program, edit.plan))
        if index.program is not self.program:
            self.focus = _counterpart(self.focus, index.program, is_same_program)
        self.notice = [
            f"{job.label}: stopped by this edit."
            for job in self.jobs.cancel_all(stale_only=True)
            if job.label and not job.automatic
        ]
        self.index, self.now, self._cache = index, edit, {}
        self.collective = self.problem = None
        self._rules, self.edits = registered(), self.edits + 1
        if self.phase == "backward" and not index.has_gradients:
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
        """The result of `work(progress)`, computed once for each plan by the job `name`.

        It is None until that job has finished. With `now`, there is no job and no waiting.
        """
        cache = self._cache
        if name not in cache and now:
            cache[name] = work(lambda *report: None)
        elif name not in cache and self.watched and name not in self.jobs.running:
            self.jobs.start(
                name,
                work,
                lambda result: cache.update({name: result}),
                failed=lambda error: cache.update({name: error}),
                label=label,
                exclusive=exclusive,
                automatic=True,
            )
        if isinstance(result := cache.get(name), Exception):
            raise result
        return cast(T | None, result)

    def cancel(self, name: str) -> None:
        """Stop a job. One that `derived` started does not start again until `retry`."""
        if (job := self.jobs.cancel(name)) and job.automatic:
            self._cache[name] = Stopped(name)

    def retry(self, name: str) -> None:
        self._cache.pop(name, None)

    def complain(self, error: Exception, place: str = "") -> None:
        self.problem = ErrorMessage.of(error, place)

    def refresh(self, *slots: str) -> None:
        with self.lock:
            if self.rules_changed and not slots:
                try:
                    self._show(self.now)
                except Exception as error:
                    self.complain(error)
            self.on_change(slots)

    def close(self) -> None:
        with self.lock:
            self.watched = False
            self.jobs.cancel_all()
            self.past.clear()
            self.future.clear()
            self._cache = {}
            self.on_change, self.on_download = lambda slots: None, lambda filename, text: None


def is_model(session: Session) -> bool:
    """Whether the program calls modules, and so gets the workbench."""
    return not is_leaf(session.program.root)


def _without(decisions: Decisions, others: Decisions) -> Decisions:
    return {entry: text for entry, text in decisions.items() if others.get(entry) != text}


def _counterpart(focus: Focus, program: Program, has_the_same_calls: bool) -> Focus:
    """The module or call of `program` that corresponds to `focus` in the program before it."""
    if not isinstance(focus, Call):
        return region_named(program, focus.name) or program.root
    name = focus.results[0].name if has_the_same_calls and focus.results else None
    if name in (values := facts_of(program).values):  # Under another precision, a cast may be gone.
        return values[name].producer or program.root
    return _counterpart(focus.region, program, has_the_same_calls)


def region_named(program: Program, name: str) -> Region | None:
    """The first call of the module of this name."""
    return facts_of(program).modules.get(name, [None])[0] if name else program.root
