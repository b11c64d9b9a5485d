"""Exercises in which a student edits a plan until it meets a goal."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from hp_explore.cost import Cost, estimate
from hp_explore.course.board import STYLE
from hp_explore.display import bytes_text, listed
from hp_explore.errors import PlanError
from hp_explore.graph.program import Program
from hp_explore.inference.steps import RankProgram
from hp_explore.layout.split import ways
from hp_explore.plan import Plan
from hp_explore.plan.patterns import resolve
from hp_explore.rules.from_plans import as_traced
from hp_explore.views.html.markup import Child, badge, tag
from hp_explore.views.program.index import ProgramIndex
from hp_explore.views.program.steps import collective_text
from hp_explore.widgets.explorer import Explorer
from hp_explore.widgets.panes.files import FileState
from hp_explore.widgets.registry import pane
from hp_explore.widgets.session import Session

_KINDS = {"params": "parameters", "grads": "gradients", "optimizer": "optimizer state"}


@dataclass(frozen=True, eq=False)
class _Goal:
    program: Program
    start: Plan
    memory: float | None
    sent: float | None
    training: bool
    question: str


@dataclass
class _Exercise:
    """A session's goal. An ordinary explorer has none."""

    goal: _Goal | None = None


class _Assessment(NamedTuple):
    question: str
    figures: list[tuple[str, float, float]]  # What is measured, how much, and the most allowed.
    hint: str


class Challenge(Explorer):
    """An explorer with a goal, against which every edit's estimate is checked."""

    _css = Explorer._css + STYLE

    @property
    def hint(self) -> str:
        """What keeps the plan on screen from the goal; empty once it is met."""
        with self._session.lock:
            assessment = _assessment(self._session)
            return assessment.hint if assessment else ""

    @property
    def solved(self) -> bool:
        return not self.hint


def reach(
    program: Program,
    plan: Plan,
    *,
    memory: float | None = None,
    sent: float | None = None,
    training: bool = True,
    question: str = "",
) -> Challenge:
    """An exercise: from `plan`, fit in `memory` bytes a device, and send at most `sent` a step.

    The student may use no more devices than `plan` has, and must keep its input and output pins.
    """
    if not isinstance(program, Program) or not isinstance(plan, Plan):
        raise TypeError("reach takes a Program from hp.trace, and the hp.Plan to start from.")
    limits = [limit for limit in (memory, sent) if limit is not None]
    if not limits or not all(isinstance(limit, int | float) and limit >= 0 for limit in limits):
        raise PlanError("Give the goal in bytes, as memory=, sent= or both.")
    session = Session(program, plan, cost_options={"training": training}, is_ready_made=True)
    session.state(_Exercise).goal = _Goal(program, plan, memory, sent, training, question)
    return Challenge(session)


def _badges(assessment: _Assessment) -> Child:
    return [
        badge(
            f"{'✓' if amount <= most else '✗'} {what}: {bytes_text(amount)} of {bytes_text(most)}",
            "good" if amount <= most else "bad",
        )
        for what, amount, most in assessment.figures
    ]


@pane("banner", order=0)
def goal(session: Session) -> Child:
    if (assessment := _assessment(session)) is None:
        return None
    question = assessment.question or "Change the plan until it is within the limits."
    hint = assessment.hint
    tone, word = ("warn", "Not yet.") if hint else ("good", "✓ Reached.")
    text = hint or "Run it to see that it is also right."
    if (session.problem and session.problem.place) or session.state(FileState).draft:
        tone, word = "warn", "Not marked."
        text = "Your last entry has not been applied, so the figures are those of the plan before."
    return tag(
        "section",
        tag("div", tag("b", "Goal"), question, _badges(assessment), cls="hpx-row"),
        tag("p", tag("b", word), " ", text, cls=f"hpx-mark {tone}", role="status"),
        cls="hpx-goal",
    )


def _assessment(session: Session) -> _Assessment | None:
    goal = session.state(_Exercise).goal
    return session.cached(_assessed, goal, session.index) if goal else None


def _assessed(goal: _Goal, index: ProgramIndex) -> _Assessment:
    cost = estimate(index.rank_program, training=goal.training)
    sent, hints = sum(cost.bytes_by("kind").values()), [_broken_condition(goal, index)]
    figures: list[tuple[str, float, float]] = []
    if goal.memory is not None:
        figures.append(("memory", cost.total_memory, goal.memory))
        hints.append(_memory_hint(cost, index.rank_program) * (cost.total_memory > goal.memory))
    if goal.sent is not None:
        figures.append(("sent", sent, goal.sent))
        hints.append(_traffic_hint(cost, sent - goal.sent) if sent > goal.sent else "")
    return _Assessment(goal.question, figures, next(filter(None, hints), ""))


def _broken_condition(goal: _Goal, index: ProgramIndex) -> str:
    plan, start = index.plan, goal.start
    if as_traced(index.program) is not goal.program:
        return "The goal is for the model and sizes that it began with. Undo to go back to them."
    if plan.mesh.size > start.mesh.size:
        return f"The mesh has {plan.mesh.size:,} devices, and you have only {start.mesh.size:,}."
    if plan.rules != start.rules:
        return "The operators' rules have to stay as they were. Undo to go back to them."
    ranks, program = index.rank_program, index.program
    held = {
        "inputs": {name: ranks.sources[value].local for name, value in program.inputs.items()},
        "outputs": dict(zip(program.outputs, ranks.outputs, strict=True)),
    }
    for section, tensors in held.items():
        pins = getattr(start, section)
        if isinstance(pins, tuple):
            wanted = dict(zip(tensors, pins, strict=True))
        else:
            wanted = {name: pins[key] for name, key in resolve(pins, tensors, section).items()}
        for name, layout in wanted.items():
            if layout is not None and str(tensors[name].layout) != str(layout):
                return f"The {section[:-1]} {name} has to stay {layout}."
    return ""


def _memory_hint(cost: Cost, ranks: RankProgram) -> str:
    kind = max(cost.memory, key=cost.memory.__getitem__)
    most = f"Most of the memory, {bytes_text(cost.memory[kind])}, is {_KINDS.get(kind, kind)}."
    if kind not in _KINDS:
        return (
            f"{most} Those shrink where a layer's weight is sharded by its outputs, and where the "
            "batch or the tokens are sharded, if the inputs may change."
        ) + " Microbatches, recomputation and 16 bits shrink them too." * cost.training

    def size_and_replicas(name: str) -> tuple[float, int]:
        source = ranks.sources[ranks.program.params[name]]
        layouts = {"params": source.local.layout, "grads": source.grad}
        layout = layouts.get(kind, source.optimizer) or source.local.layout
        shards, stages = ways(layout.split_axes), ranks.pipeline.size if ranks.pipeline else 1
        return source.local.value.type.numel / shards, ranks.mesh.size // shards // stages

    replicated = [name for name in ranks.program.params if size_and_replicas(name)[1] > 1]
    if not replicated:
        rest = listed(f"{_KINDS.get(k, k)} {bytes_text(n)}" for k, n in cost.memory.items() if n)
        return f"{most} None of it is replicated, so look at the rest: {rest}."
    name = max(replicated, key=size_and_replicas)
    _, count = size_and_replicas(name)
    return f"{most} For {name} it is replicated on {count} devices. Could it be sharded?"


def _traffic_hint(cost: Cost, excess: float) -> str:
    """Names the least that would have to go, since the right plan may keep the largest."""
    alike = defaultdict(list)
    for sent in cost.sent:
        each = sent.collective
        alike[collective_text(each), each.phase, re.sub(r"\.\d+", "", each.module)].append(sent)
    totals = {key: sum(sent.bytes for sent in group) for key, group in alike.items()}
    enough = [key for key, total in totals.items() if total >= excess]
    key = min(enough, key=totals.__getitem__) if enough else max(totals, key=totals.__getitem__)
    largest = max(alike[key], key=lambda sent: sent.bytes).collective
    return (
        f"That is {bytes_text(excess)} too much. {bytes_text(totals[key])} goes by {key[0]} in the "
        f"{key[1]} pass. {largest.why}"
    )
