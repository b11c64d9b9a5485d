"""The Step menu: the plan's microbatches, schedule, recomputation and precision."""

import dataclasses
import re

from hp_explore.cost.advice.plan_edits import microbatch_choices
from hp_explore.cost.trainers import trainer_for
from hp_explore.errors import PlanError
from hp_explore.inference.analysis.input_dims import input_sizes
from hp_explore.plan.precision import PRECISIONS
from hp_explore.views.html.markup import Child, choice, do, field, menu, note, tag
from hp_explore.views.html.step_words import SCHEDULE_WORDS, precision_text, step_phrases
from hp_explore.widgets.registry import action, pane
from hp_explore.widgets.session import Session, is_model
from hp_explore.widgets.step_edits import restaged, virtual_stages
from hp_explore.widgets.workbench.common import effective_plan, labelled, options_of
from hp_explore.widgets.workbench.estimate_options import (
    estimate_fields,
    number_field,
    positive_number,
    size_fields,
)

_RECOMPUTE = {
    "none": (),
    "pointwise": ("pointwise",),
    "attention core": ("attention",),
    "attention core, pointwise": ("attention", "pointwise"),
    "layers": ("layers",),
}
_AS_TRACED, _BY_PATTERN = "as traced", "by pattern"
_OUTSIDE_BRACES = re.compile(r"(?:\{[^}]*\}|[^,])+")


@pane("toolbar", order=40, when=is_model)
def step_menu(session: Session) -> Child:
    def column(title: str, *controls: Child) -> Child:
        return tag("div", tag("span", title, cls="hpx-heading"), controls, cls="hpx-wb-form")

    columns = (
        column("The step", size_fields(session), _plan_fields(session)),
        column("Its estimate", estimate_fields(session)),
    )
    said = _label(session)
    label = tag("span", "Step"), tag("small", said, title=said)
    return menu(label, tag("div", columns, cls="hpx-wb-step", data_place="setting"), name="setting")


def _label(session: Session) -> str:
    options, sizes = options_of(session), session.cached(input_sizes, session.program)
    trainer = trainer_for(options.trainer).name
    parts = [
        " × ".join(f"{size:,}" for size in sizes if size),
        "inference" * (not options.training),
        *step_phrases(effective_plan(session)),
        trainer * (trainer != "torch"),
        options.hardware.name,
    ]
    return " · ".join(filter(None, parts))


def _plan_fields(session: Session) -> Child:
    plan = effective_plan(session)

    def listed(label: str, options: list[str], chosen: str, name: str) -> Child:
        return labelled(label, choice(dict.fromkeys([*options, chosen]), chosen, do(name), label))

    counts = [str(count) for count in session.cached(microbatch_choices, plan, session.program)]
    names = (name for name, recompute in _RECOMPUTE.items() if {*recompute} == {*plan.recompute})
    recomputed = next(names, _BY_PATTERN)
    patterns = ", ".join(plan.recompute) if recomputed == _BY_PATTERN else ""
    precision = precision_text(plan.precision) if plan.precision else _AS_TRACED
    schedule = SCHEDULE_WORDS[plan.pipeline.schedule] if plan.pipeline else ""
    return (
        listed("Microbatches", counts, str(plan.microbatches), "choose_microbatches"),
        schedule
        and (
            listed("Schedule", [*SCHEDULE_WORDS.values()], schedule, "choose_schedule"),
            number_field(
                "Virtual stages", virtual_stages(plan), do("set_virtual_stages"), "numeric"
            ),
        ),
        listed("Recompute", [*_RECOMPUTE], recomputed, "choose_recompute"),
        labelled(
            "or these modules",
            field(patterns, do("type_recompute"), "Modules to recompute", placeholder="*.mlp"),
        ),
        listed("Precision", [_AS_TRACED, *PRECISIONS], precision, "choose_precision"),
        number_field("Loss chunks", plan.loss_chunks, do("set_loss_chunks"), "numeric"),
        not schedule and note("Microbatches accumulate gradients. For a pipeline, see Preset."),
    )


@action
def choose_microbatches(session: Session, value: str) -> None:
    session.set_plan(session.plan.replace(microbatches=int(value)))


@action
def choose_schedule(session: Session, value: str) -> None:
    schedule = next(name for name, words in SCHEDULE_WORDS.items() if words == value)
    virtual = virtual_stages(session.plan)
    _set_stages(
        session, schedule, {"1f1b": 1, "interleaved": max(2, virtual)}.get(schedule, virtual)
    )


@action
def set_virtual_stages(session: Session, value: str) -> None:
    virtual = positive_number(value, "Virtual stages", integer=True)
    schedule = session.plan.pipeline.schedule if session.plan.pipeline else "1f1b"
    if schedule in ("1f1b", "interleaved"):
        schedule = "interleaved" if virtual > 1 else "1f1b"
    _set_stages(session, schedule, virtual)


def _set_stages(session: Session, schedule: str, virtual: int) -> None:
    plan = session.plan
    if (pipeline := plan.pipeline) is None:
        raise PlanError("The plan has no pipeline. Give an axis that role under Preset.")
    if virtual == virtual_stages(plan):
        session.set_plan(plan.replace(pipeline=dataclasses.replace(pipeline, schedule=schedule)))
    else:
        session.adapt(restaged(plan, session.program, pipeline.axis, schedule, virtual))


def _set_recompute(session: Session, recompute: tuple[str, ...]) -> None:
    # What `explore(cost=...)` put in place of the plan's own would hide the user's choice.
    cleared = {} if options_of(session).recompute is None else {"recompute": None}
    session.set_plan(session.plan.replace(recompute=recompute), **cleared)


@action
def choose_recompute(session: Session, value: str) -> None:
    if value != _BY_PATTERN:
        _set_recompute(session, _RECOMPUTE[value])


@action
def type_recompute(session: Session, value: str) -> None:
    _set_recompute(session, tuple(filter(None, map(str.strip, _OUTSIDE_BRACES.findall(value)))))


@action
def choose_precision(session: Session, value: str) -> None:
    session.set_plan(session.plan.replace(precision=None if value == _AS_TRACED else value))


@action
def set_loss_chunks(session: Session, value: str) -> None:
    chunks = positive_number(value, "Loss chunks", integer=True)
    session.set_plan(session.plan.replace(loss_chunks=chunks))
