"""Rules that replace a module, or its body, by the user's own code. Nothing here imports it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hp_explore.errors import PlanError
from hp_explore.plan.fields import as_list, at, record, short, text
from hp_explore.plan.patterns import PatternBudget

_SELECTORS = ("match", "fqn", "fqns")
TARGETS = {
    "module_overrides": ("factory", "replacement_target"),
    "injections": ("local_compute_fn", "inner_wrapper"),
}


@dataclass(frozen=True, slots=True)
class SourceRule:
    """Replaces or wraps the modules that `match` names. Its targets are dotted paths.

    `module_type` narrows them to one class, given by its name or its dotted path.
    """

    match: tuple[str, ...]
    module_type: str | None = None
    factory: str | None = None
    replacement_target: str | None = None
    local_compute_fn: str | None = None
    inner_wrapper: str | None = None

    @property
    def targets(self) -> dict[str, str]:
        """Every dotted path that running this rule may import, by its key."""
        keys = (key for section in TARGETS.values() for key in section)
        return {key: getattr(self, key) for key in keys if getattr(self, key)}

    def applies_to(self, module_class: type) -> bool:
        """Whether `module_type` is left open, or names this class or one of its bases."""
        return self.module_type is None or any(
            self.module_type in (base.__name__, f"{base.__module__}.{base.__qualname__}")
            for base in module_class.__mro__
        )

    def replacement(self, model_class: type) -> str | None:
        """Choose the factory, unless `replacement_target` belongs to the model's own package."""
        package = model_class.__module__.partition(".")[0]
        own = (self.replacement_target or "").partition(".")[0] == package
        return self.replacement_target if own or not self.factory else self.factory


def read_rules(section: str, spec: Any) -> tuple[SourceRule, ...]:
    rules, budget = [], PatternBudget()
    for index, entry in enumerate(as_list(spec)):
        with at(index):
            rules.append(_read_rule(TARGETS[section], entry, budget))
    return tuple(rules)


def rule_data(rule: SourceRule) -> dict[str, Any]:
    data = {key: value for key, value in dataclasses.asdict(rule).items() if value is not None}
    return data | {"match": rule.match[0] if len(rule.match) == 1 else list(rule.match)}


def _read_rule(targets: tuple[str, ...], entry: Any, budget: PatternBudget) -> SourceRule:
    if isinstance(entry, SourceRule):
        entry = rule_data(entry)
    given = record(entry, (*_SELECTORS, "module_type", *targets))
    selectors = [key for key in _SELECTORS if as_list(given.get(key))]
    if len(selectors) != 1:
        raise PlanError("Name the modules with exactly one of match, fqn and fqns.")
    with at(selectors[0]):
        match = tuple(map(budget.checked, as_list(given[selectors[0]])))
    if not any(key in given for key in targets):
        raise PlanError(f"The rule does nothing; give it {' or '.join(targets)}.")
    paths = {}
    for key in ("module_type", *targets):
        if key in given:
            with at(key):
                paths[key] = _dotted_path(given[key], least_parts=1 if key == "module_type" else 2)
    return SourceRule(match, **paths)


def _dotted_path(spec: Any, least_parts: int) -> str:
    if isinstance(spec, Mapping):
        spec = record(spec, ("_target_",), required=("_target_",))["_target_"]
    path = text(spec, "a dotted path such as my_package.kernels.fused_mlp")
    parts = path.split(".")
    if len(parts) < least_parts or not all(map(str.isidentifier, parts)):
        raise PlanError(f"{short(path)} is not a dotted path such as my_package.kernels.fused_mlp.")
    return path
