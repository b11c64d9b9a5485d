"""Runs: the button, the targets, the verdict, and small cases that rerun by themselves."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hp_explore.graph.program import Call
from hp_explore.views.html.markup import Child, button, do, join, menu, menu_item, note, notice, tag
from hp_explore.views.program.verdict import verdict_html
from hp_explore.widgets.error_messages import ErrorMessage
from hp_explore.widgets.jobs import Progress
from hp_explore.widgets.registry import action, pane
from hp_explore.widgets.session import Session

if TYPE_CHECKING:
    from hp_explore.targets import Run

# A case is small up to this many calls on all its ranks together, in this many bytes.
_SMALL_CALLS = 1000
_SMALL_BYTES = 16 << 20


@dataclass
class _RunOptions:
    target: str = "local"
    device: str | None = None
    allowed_imports: set[str] = field(default_factory=set)


@dataclass
class RunResult:
    """The last run of the plan on screen, or why it failed."""

    run: Run | None = None
    failure: ErrorMessage | None = None
    tried_phases: set[str] = field(default_factory=set)


def last_run(session: Session) -> Run | None:
    """The run of the plan on screen, if there is one. A small case starts one by itself."""
    result, is_idle = session.results(RunResult), "run" not in session.jobs.running
    is_wanted = result.run is None or (session.phase == "backward" and not result.run.backward)
    was_tried = session.phase in result.tried_phases
    if is_wanted and is_idle and not was_tried and session.watched and _is_small(session):
        _start(session, "local", automatic=True)
    return result.run


def wrong_call(session: Session) -> Call | None:
    run = session.results(RunResult).run
    return run.mismatch.call if run and run.mismatch else None


def _is_small(session: Session) -> bool:
    program, plan = session.program, session.plan
    if len(program.calls) * plan.mesh.size > _SMALL_CALLS or plan.source_rules:
        return False
    values = (*program.sources, *(value for call in program.calls for value in call.results))
    size = sum(value.type.numel * value.type.dtype.itemsize for value in values)
    return size * plan.mesh.size <= _SMALL_BYTES


def _start(session: Session, target: str, *, automatic: bool = False) -> None:
    rank_program, result = session.index.rank_program, session.results(RunResult)
    backward, allowed = session.phase == "backward", not _imports_to_allow(session)
    result.tried_phases.add(session.phase)
    result.failure = None
    # A check that nobody asked for takes no GPU, which may be full or someone else's.
    device = "cpu" if automatic else session.state(_RunOptions).device

    def work(progress: Progress) -> Run:
        from hp_explore.targets import run

        return run(
            rank_program,
            target=target,
            device=device,
            backward=backward,
            allow_imports=allowed,
            progress=progress,
        )

    def done(run: Run) -> None:
        result.run = run

    def failed(error: Exception) -> None:
        result.run, result.failure = None, ErrorMessage.of(error)

    session.jobs.start(
        "run",
        work,
        done,
        failed=failed,
        label="" if automatic else f"Running on {target}",
        automatic=automatic,
    )


def _target(session: Session) -> str:
    from hp_explore.targets import target_registry

    chosen = session.state(_RunOptions).target
    return chosen if chosen in target_registry.names() else "local"


@action
def run_plan(session: Session) -> None:
    _start(session, _target(session))


@action
def choose_target(session: Session, name: str) -> None:
    session.state(_RunOptions).target = name
    run_plan(session)


@action
def choose_device(session: Session, name: str) -> None:
    session.state(_RunOptions).device = name
    run_plan(session)


@pane("status", order=5)
def run_button(session: Session) -> Child:
    last_run(session)
    job = session.jobs.running.get("run")
    # The first paint does without the targets, which take a while to import.
    where, items = _targets(session) if session.watched else ("…", None)
    if job and job.label:
        go = button("Stop the run", do("cancel", job="run"), cls="primary")
    else:
        go = button(f"Run on {where}", do("run_plan"), cls="primary")
    targets = menu(tag("span", "Target", cls="hpx-unseen"), items, name="target")
    return tag("div", go, targets, cls="hpx-run", data_key="run")


def _targets(session: Session) -> tuple[str, Child]:
    from hp_explore.targets import target_registry
    from hp_explore.targets.ranks import device_choices

    target = _target(session)
    items = [
        menu_item(
            name, target_registry.describe(name), do("choose_target", name=name), on=name == target
        )
        for name in target_registry.names()
    ]
    devices = device_choices()
    device = session.state(_RunOptions).device or next(iter(devices))
    if len(devices) == 1:
        return device if target == "local" else target, items
    choices = [
        menu_item(name, description, do("choose_device", name=name), on=name == device)
        for name, description in devices.items()
    ]
    where = device if target == "local" else f"{target}, {device}"
    return where, (note("Target"), items, note("Device"), choices)


@pane("status", order=10)
def verdict(session: Session) -> Child:
    run, job = last_run(session), session.jobs.running.get("run")
    if failure := session.results(RunResult).failure:
        return failure.html()
    if job:
        return not job.label and tag("p", "Checking against the unsharded result…", cls="hpx-muted")
    if run is None:
        says = "Not run yet. A run compares every rank with the unsharded result."
        return tag("p", says, cls="hpx-muted")
    call = wrong_call(session)
    show = (
        call and call.results and button("Show where", do("focus_call", value=call.results[0].name))
    )
    return verdict_html(run, show or None, brief=True)


def _imports_to_allow(session: Session) -> list[str]:
    paths = (path for rule in session.plan.source_rules for path in rule.targets.values())
    allowed = session.state(_RunOptions).allowed_imports
    return [path for path in dict.fromkeys(paths) if path not in allowed]


@pane("banner", order=4)
def imports(session: Session) -> Child:
    if not (paths := _imports_to_allow(session)):
        return None
    listed = join([(n > 0 and ", ", tag("code", path)) for n, path in enumerate(paths)])
    says = (
        "Running this plan imports and calls ",
        listed,
        ". Nothing is imported until you allow it.",
    )
    allow = button("Allow these imports", do("allow_imports", paths=paths))
    return notice(tag("span", says), allow, key="imports")


@action
def allow_imports(session: Session, paths: list[str]) -> None:
    """Allow imports. The button sends their paths, so no later plan's are allowed unseen."""
    session.state(_RunOptions).allowed_imports.update(paths)
    session.results(RunResult).failure = None
