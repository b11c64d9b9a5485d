"""Prints a rule in one line, in the form that `register_rule` reads."""

from hp_explore.graph.program import Op
from hp_explore.rules.registry import rule_for, users_rule
from hp_explore.rules.rule import Dim, Product, Rule, Sections, factors_in
from hp_explore.rules.signature import Signature


def rule_text(op: Op) -> str | None:
    """The rule of a recorded call, or None if it has none."""
    rule, written = rule_for(op), users_rule(op)
    if not rule.known:
        return None
    if isinstance(written, Signature):
        return written.text
    sides = (
        ", ".join(" ".join(map(_dim_text, dims)) for dims in side)
        for side in (rule.operands, rule.results)
    )
    body, clauses = " -> ".join(sides).strip(), " ".join(_clauses(rule))
    return f"{body} | {clauses}" if clauses else body


def _clauses(rule: Rule) -> list[str]:
    named: dict[str, list[str]] = {}
    for factor in dict.fromkeys(name for dims in rule.operands for name in factors_in(dims)):
        if rule.expansion and factor in rule.expansion.factors:
            named.setdefault("steps", []).append(factor)
        elif factor not in rule.splittable:
            named.setdefault("whole", []).append(factor)
        elif factor in rule.averaged:
            named.setdefault("mean", []).append(factor)
        elif rule.reductions.get(factor, "sum") != "sum":
            named.setdefault(rule.reductions[factor], []).append(factor)
    groups = [sorted(group.operands) for group in rule.linear_in if "sum" in group.reductions]
    return [
        *(f"{clause}({', '.join(factors)})" for clause, factors in named.items()),
        *(f"linear({', '.join(map(str, group))})" for group in groups),
        *(f"once({index})" for index in sorted(rule.addends)),
    ]


def _dim_text(dim: Dim) -> str:
    if isinstance(dim, Product):
        return f"({' '.join(f'{name}={size}' for name, size in dim.factors)})"
    if isinstance(dim, Sections):
        return f"{dim.factor}[{' '.join(f'{start}:{stop}' for start, stop in dim.spans)}]"
    return dim or "_"
