"""What caused a collective and what would remove it, and the page of advice."""

import functools
import itertools
from pathlib import Path

from hp_explore.cost import Advice, Explanation, advise, explain
from hp_explore.errors import PlanError
from hp_explore.graph.program import Call
from hp_explore.graph.wording import module_words
from hp_explore.inference.analysis.program_facts import facts_of
from hp_explore.plan import Plan
from hp_explore.plan.plan import pinned_layouts
from hp_explore.views.html.markup import Child, badge, button, do, tag
from hp_explore.views.html.words import bytes_text, counted, seconds_text
from hp_explore.views.layout.layout_summary import layout_html
from hp_explore.views.workbench.pinned_layouts import pinned_words
from hp_explore.widgets.jobs import Progress
from hp_explore.widgets.plan_edits import with_rules_of
from hp_explore.widgets.registry import action, pane
from hp_explore.widgets.session import Session
from hp_explore.widgets.step_edits import with_sequence_parallelism
from hp_explore.widgets.workbench.common import busy_note, cost_if_any, estimated, options_of, page

_CHECKED = (
    "It fits the device's memory.",
    "No device is idle, or repeats another's work.",
    "No operator needs an all-gather for lack of a rule.",
    "No small change was found that removes a large collective.",
)


def _earlier_plans(session: Session) -> list[Plan]:
    """The plans that Undo would bring back, for as long as the model stays the same."""
    same = itertools.takewhile(lambda edit: edit.program is session.traced, reversed(session.past))
    return [plan for plan in dict.fromkeys(edit.plan for edit in same) if plan != session.plan]


def _explanation(session: Session) -> Explanation | None:
    ranks, collective = session.index.rank_program, session.collective
    options = options_of(session)._asdict()
    options["earlier"] = _earlier_plans(session)
    assert collective is not None
    return estimated(
        session,
        f"cause {id(collective)}",
        lambda progress: explain(ranks, collective, **options),
        now=session.is_small,
    )


@pane("collective", order=5)
def cause(session: Session) -> Child:
    found = _explanation(session)
    if found is None:
        return busy_note("Looking for its cause")
    pins = [_pin(session, section, key) for section, key in found.pins]
    fix = found.plan is not None and (
        found.change,
        " ",
        button("Apply", do("remove_collective"), cls="primary", aria_label="Apply this fix"),
    )
    facts = {
        "In a step": _in_a_step(session),
        "Pins" if pins[1:] else "Pin": pins,
        "Operator": found.call and _operator(found.call),
        "To remove it": fix,
    }
    rows = [(tag("dt", name), tag("dd", text)) for name, text in facts.items() if text]
    return bool(rows) and tag("dl", rows, cls="hpx-wb-cause")


def _in_a_step(session: Session) -> str:
    """What the open collective adds to the strip's total, where that is not simply its bytes."""
    if (cost := cost_if_any(session)) is None:
        return ""
    sent = next((each for each in cost.sent if each.collective == session.collective), None)
    if sent is None:
        return "The estimated step does not send it."
    if (sent.times, sent.bytes) == (1, sent.collective.bytes):
        return ""
    return f"Sent {counted(sent.times, 'time')}, {bytes_text(sent.bytes)} in all."


def _pin(session: Session, section: str, key: str) -> Child:
    layouts = [
        layout for keys, layout in pinned_layouts(session.plan) if keys[:2] == (section, key)
    ]
    marks = [layout_html(layout, pinned=True) for layout in layouts]
    program = session.program
    known = {"values": facts_of(program).values, "outputs": program.outputs}.get(section, ())
    name = pinned_words(program, section, key) if key in known else tag("code", key)
    return tag("div", tag("small", section), " ", name, " ", marks)


def _operator(call: Call) -> Child:
    go = do("focus_call", value=call.results[0].name) if call.results else None
    line = [f" ({Path(span.file).name}:{span.line})" for span in call.spans[-1:]]
    return (
        button(call.op.name, go),
        call.region.name and f" in {module_words(call.region.name)}",
        line,
    )


def _apply(session: Session, plan: Plan | None) -> None:
    if plan is None:
        raise PlanError("The plan has changed since this fix was found.")
    session.adapt(plan)


@action
def remove_collective(session: Session) -> None:
    found = _explanation(session) if session.collective else None
    _apply(session, found.plan if found else None)


def _advice(session: Session) -> list[Advice] | None:
    ranks, options = session.index.rank_program, options_of(session)._asdict()
    sequence, earlier = functools.partial(with_sequence_parallelism, ranks), _earlier_plans(session)

    def work(progress: Progress) -> list[Advice]:
        def search() -> tuple[Plan | None, str]:
            from hp_explore.planning.search.driver import fitting_plan

            plan, text = fitting_plan(ranks.program, ranks.plan, progress, **options)
            return plan and with_rules_of(ranks.plan, plan), text

        given = {"sequence": sequence, "search": search, "earlier": earlier}
        return advise(ranks, progress=progress, **given, **options)  # type: ignore[arg-type]

    return estimated(session, "advice", work, label="Trying small changes")


@page("Advice")
def advice(session: Session) -> Child:
    listed = _advice(session)
    if listed is None:
        return busy_note("Trying small changes to the plan")
    if not listed:
        checks = tag("ul", [tag("li", text) for text in _CHECKED])
        return tag("div", tag("b", "No advice for this plan"), checks, cls="hpx-wb-clear")
    return tag(
        "div",
        [_card(n, each) for n, each in enumerate(listed)],
        cls="hpx-wb-cards",
        data_key="advice",
    )


def _card(index: int, advice: Advice) -> Child:
    saves = (
        advice.plan is not None
        and advice.saves > 0
        and badge(f"saves {seconds_text(advice.saves)} a step", "good")
    )
    buttons = (
        advice.plan is not None
        and button(
            "Fix it",
            do("take_advice", index=index),
            cls="primary",
            aria_label=f"Fix: {advice.title}",
        ),
        advice.module and button("Show the module", do("pick_module", value=advice.module)),
        saves,
    )
    return tag(
        "section",
        tag("b", advice.title),
        tag("p", advice.detail),
        tag("div", buttons, cls="hpx-row"),
        cls="hpx-wb-card hpx-wb-advice",
    )


@action
def take_advice(session: Session, index: int) -> None:
    listed = _advice(session) or []
    _apply(session, listed[index].plan if index < len(listed) else None)
