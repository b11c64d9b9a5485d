"""The rule of each operator in focus, and a guess for one that has none."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hp_explore.display import listed
from hp_explore.errors import PlanError
from hp_explore.graph.program import Call
from hp_explore.inference.steps import Compute
from hp_explore.rules import rule_text
from hp_explore.rules.registry import built_in, users_rule
from hp_explore.rules.signature import read_signature
from hp_explore.views.html import markup
from hp_explore.views.html.markup import Child, badge, button, do, note, tag
from hp_explore.widgets.registry import action, tab
from hp_explore.widgets.session import Session

if TYPE_CHECKING:
    from hp_explore.rule_guessing.guess import Guess

_MOST_RULES = 40


@dataclass
class _Guesses:
    by_operator: dict[str, Guess] = field(default_factory=dict)


@tab("Rules", order=35)
def rules(session: Session) -> Child:
    steps = [step for step in session.index.steps_of(session.focus) if isinstance(step, Compute)]
    calls: dict[str, Call] = {}
    for step in sorted(steps, key=lambda step: step.has_rule):
        if (call := step.recorded_call).results:
            calls.setdefault(call.op.name, call)
    rows = [_row(session, call) for call in list(calls.values())[:_MOST_RULES]]
    return (
        note(
            "A rule names the factors of each operand's and result's dimensions. Any factor may be "
            "sharded unless it is in whole(…). Sharding one that the result lacks leaves a "
            "partial sum."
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
        typed = markup.field(
            getattr(own, "text", ""),
            do("write_rule", result=value),
            f"Rule of {name}",
            placeholder="i k, k j -> i j",
        )
        says = (
            (_whose(session, name), " ", _how_far_tried(session, name))
            if own
            else "No rule, so its operands are all-gathered. Write one, or ask for a guess."
        )
        guess = button("Guess a rule", do("guess_rule", value=value))
        found = session.results(_Guesses).by_operator.get(name)
        body = tag("div", typed, guess, cls="hpx-row"), note(says), _guess(value, found)
    return tag(
        "section", tag("b", name), tag("div", body, data_place=f"rule {name}"), data_key=name
    )


def _whose(session: Session, name: str) -> str:
    if name in session.plan.rules:
        return "Your rule. It is part of this plan, and is saved with it."
    return "Your rule, registered in a cell. It is not saved with the plan."


def _how_far_tried(session: Session, name: str) -> Child:
    """A sentence on which claims of a rule the plan uses, since a run tests only those."""
    from hp_explore.targets.check.untried_rules import rule_coverage

    claims = session.cached(rule_coverage, session.index.rank_program).get(name, {})
    tried = [claim for claim, is_used in claims.items() if is_used]
    untried = [claim for claim in claims if claim not in tried]
    if not claims:
        return "It allows no sharding, so there is nothing to check."
    if not tried:
        return (
            badge("not tried", "warn"),
            " This plan shards nothing here, so a run passes even if the rule is wrong. "
            "Shard an operand to try it.",
        )
    if not untried:
        return "This plan uses all that it allows, so a run checks it."
    return (
        badge("partly tried", "warn"),
        f" This plan {listed(tried)}, but never {listed(untried, 'or')}, so no run checks that.",
    )


def _guess(result: str, guess: Guess | None) -> Child:
    return guess is not None and tag(
        "div",
        tag(
            "div",
            badge("a guess", "warn"),
            tag("code", guess.signature),
            button("Register it", do("write_rule", result=result, value=guess.signature)),
            cls="hpx-row",
        ),
        tag("p", guess.summary),
        tag("ul", [tag("li", sentence) for sentence in guess.evidence]),
        note("For every plan, put this in a cell: ", tag("code", guess.code)),
        cls="hpx-panel",
    )


@action
def guess_rule(session: Session, value: str) -> None:
    """Start guessing a rule for the call that makes `value`."""
    from hp_explore.rule_guessing import guess

    call, guesses = session.call_making(value), session.results(_Guesses).by_operator
    session.tab, name = "Rules", call.op.name
    session.jobs.start(
        "guess",
        lambda progress: guess.guess_rule(call),
        lambda found: guesses.update({name: found}),
        place=f"rule {name}",
        label=f"Trying layouts on {name}",
    )


@action
def write_rule(session: Session, result: str, value: str) -> None:
    """Put a rule for the operator that makes `result` into the plan. No text removes it."""
    op, text = session.call_making(result).op, value.strip()
    rules = {name: rule for name, rule in session.plan.rules.items() if name != op.name}
    if text:
        rules[op.name] = read_signature(text).text
    elif op.name not in session.plan.rules and users_rule(op):
        raise PlanError(
            "A cell registered this rule. Remove it there, with hp.register_rule(operator, None)."
        )
    session.set_plan(session.plan.replace(rules=rules))
