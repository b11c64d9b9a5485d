"""The rule of each operator in focus, and a guess for one that has none."""

from typing import Any

from hp_explore.graph.program import Call
from hp_explore.inference.steps import Compute
from hp_explore.rules import register_rule, rule_text
from hp_explore.rules.registry import built_in, users_rule
from hp_explore.views.markup import Child, button, do, field, note, tag
from hp_explore.widgets.registry import action, tab
from hp_explore.widgets.session import Session

_MOST_RULES = 40


@tab("Rules", order=35)
def rules(session: Session) -> Child:
    steps = [step for step in session.scene.steps_of(session.focus) if isinstance(step, Compute)]
    calls: dict[str, Call] = {}
    for step in sorted(steps, key=lambda step: step.has_rule):
        if (call := step.part_of or step.call).results:
            calls.setdefault(call.op.name, call)
    rows = [_row(session, call) for call in list(calls.values())[:_MOST_RULES]]
    return (
        note(
            "A rule names the factors of each operand's and result's dimensions. Any factor may be "
            "split unless it is listed as whole; one that the result lacks leaves a pending sum."
        ),
        tag("div", rows, cls="hpx-rules hpx-scroll"),
    )


def _row(session: Session, call: Call) -> Child:
    name, text, value = call.op.name, rule_text(call.op), call.results[0].name
    own = users_rule(call.op)
    body: Child
    if name in built_in() and own is None and text:
        body = tag("code", text), note(" ".join((built_in()[name].__doc__ or "").split()))
    else:
        typed = field(
            getattr(own, "text", ""),
            do("write_rule", result=value),
            f"Rule of {name}",
            placeholder="i k, k j -> i j",
        )
        says = (
            "Your rule, for this kernel. A run checks it."
            if own
            else "No rule, so its operands are gathered whole. Write one, or ask for a guess."
        )
        guess = button("Guess a rule", do("guess_rule", value=value))
        found = session.results.get(("guess", name))
        body = tag("div", typed, guess, cls="hpx-row"), note(says), found and _guess(value, found)
    return tag(
        "section", tag("b", name), tag("div", body, data_place=f"rule {name}"), data_key=name
    )


def _guess(result: str, guess: Any) -> Child:
    return tag(
        "div",
        tag(
            "div",
            tag("span", "a guess", cls="hpx-badge warn"),
            tag("code", guess.signature),
            button("Register it", do("write_rule", result=result, value=guess.signature)),
            cls="hpx-row",
        ),
        tag("p", guess.summary),
        tag("ul", [tag("li", sentence) for sentence in guess.evidence]),
        note("To keep it, put this in a cell: ", tag("code", guess.code)),
        cls="hpx-panel",
    )


@action
def guess_rule(session: Session, value: str) -> None:
    """`value` names one of the call's results."""
    from hp_explore.targets import guess

    call, results = session.call_making(value), session.results
    session.tab, name = "Rules", call.op.name
    session.jobs.start(
        "guess",
        lambda progress: guess.guess_rule(call),
        lambda found: results.update({("guess", name): found}),
        failed=lambda error: session.complain(error, f"rule {name}"),
        label=f"Trying layouts on {name}",
    )


@action
def write_rule(session: Session, result: str, value: str) -> None:
    """For the operator that makes `result`. A rule that does not fit its calls is taken back."""
    op = session.call_making(result).op
    earlier = getattr(users_rule(op), "text", None)
    register_rule(op.fn, value.strip() or None)
    try:
        session.infer_again()
    except Exception:
        register_rule(op.fn, earlier)
        session.infer_again()
        raise
