"""What a user's rules claim that a plan never uses, and its run therefore cannot test."""

import contextlib

from hp_explore.display import listed
from hp_explore.errors import LayoutError
from hp_explore.graph.walk import calls_in
from hp_explore.inference.solver.projection import project
from hp_explore.inference.steps import Compute, RankProgram, all_steps
from hp_explore.layout.split import axes_of, ways
from hp_explore.rules.registry import rule_for, users_rule
from hp_explore.rules.rule import Rule


def rule_coverage(rank_program: RankProgram) -> dict[str, dict[str, bool]]:
    """For each operator with a user's rule: the rule's claims, and whether the plan uses each."""
    calls = calls_in(rank_program.program.root, into_bodies=True)
    ruled = {call for call in calls if call.results and users_rule(call.op)}
    coverage: dict[str, dict[str, bool]] = {}
    for step in all_steps(rank_program.steps) if ruled else ():
        if isinstance(step, Compute) and step.call in ruled:
            with contextlib.suppress(LayoutError):  # A later rule, which does not fit this call.
                rule, claims = rule_for(step.call.op), coverage.setdefault(step.call.op.name, {})
                claims |= {claim: claims.get(claim, False) for claim in _claims(rule)}
                claims |= dict.fromkeys(_used(rule, step) & claims.keys(), True)
    return coverage


def notes_on_untried_rules(rank_program: RankProgram) -> list[str]:
    notes = []
    for name, claims in rule_coverage(rank_program).items():
        if untried := [claim for claim, is_used in claims.items() if not is_used]:
            how = "was tried only in part" if any(claims.values()) else "was not tried"
            notes.append(
                f"Your rule for {name} {how}: this plan never {listed(untried, 'or')}. To test "
                "that, run a plan that does."
            )
    return notes


def _claims(rule: Rule) -> list[str]:
    splits = [_splits(factor) for factor in rule.splittable if rule.sizes.get(factor, 1) > 1]
    return splits + [_passes(group.operands) for group in rule.linear_in]


def _used(rule: Rule, step: Compute) -> set[str]:
    if not step.has_rule:  # The plan was inferred before the rule was registered.
        return set()
    used = {
        _splits(factor)
        for dims, local in zip(rule.operands, step.operands, strict=True)
        for dim, size, split in zip(dims, local.value.type.shape, local.layout.dims, strict=True)
        for factor, part in project(dim, size, split).items()
        if ways(axes_of(part)) > 1
    }
    for passed in step.passed:
        if passed[0].size > 1:
            carriers = (i for i, each in enumerate(step.operands) if passed in each.layout.partials)
            used.add(_passes(frozenset(carriers)))
    return used


def _splits(factor: str) -> str:
    is_unnamed = factor[0] == "_" and factor[1:].isdigit()
    return f"splits dimension {factor[1:]} of the ellipsis" if is_unnamed else f"splits {factor}"


def _passes(operands: frozenset[int]) -> str:
    return f"passes a partial sum through operand {listed(sorted(operands))}"
