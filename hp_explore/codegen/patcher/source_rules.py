"""Applies the plan's source rules to generated code. Their targets are named, never imported."""

from collections.abc import Iterator
from dataclasses import dataclass

from hp_explore.codegen.emit.expressions import comment_lines
from hp_explore.codegen.emit.listing import Form, Line, Rewrite
from hp_explore.codegen.emit.namespace import Namespace
from hp_explore.codegen.emit.reshard_calls import layouts_note, reshard_text
from hp_explore.codegen.modules.call_tree import CallTree
from hp_explore.codegen.modules.containers import values_in
from hp_explore.codegen.modules.module_call import ModuleCall
from hp_explore.codegen.modules.reshard_trees import ReshardTrees
from hp_explore.codegen.patcher.wrap import BodyWrapper
from hp_explore.errors import PlanError
from hp_explore.graph.wording import module_words, value_words
from hp_explore.plan.patterns import matching, resolve


@dataclass(frozen=True)
class ModuleRules:
    """The targets of one module's rules, as dotted paths. For each kind, the last rule wins."""

    replacement: str | None = None
    compute: str | None = None
    wrapper: str | None = None

    @property
    def has_body(self) -> bool:
        """Whether the user's code runs in place of the module's own."""
        return bool(self.replacement or self.compute)


def rules_by_module(calls: CallTree) -> dict[str, ModuleRules]:
    """The source rules of each module that has any, by its qualified name."""
    rules, root = calls.ranks.plan.source_rules, calls.root.region.callee
    called = {x.region.name: x.module for x in calls if rules and x.module is not None}
    found: dict[str, dict[str, str]] = {}
    for rule in rules:
        resolve(rule.match, called, "source rules")
        names = [name for pattern in rule.match for name in matching(pattern, called)]
        if not (fitting := [name for name in names if rule.applies_to(type(called[name]))]):
            raise PlanError(
                f"The source rule for {', '.join(rule.match)} wants a {rule.module_type}, but "
                f"{names[0] or 'the model'} is a {type(called[names[0]]).__name__}."
            )
        paths = {"replacement": rule.replacement(type(root)), "compute": rule.local_compute_fn}
        paths["wrapper"] = rule.inner_wrapper
        for name in fitting:
            found.setdefault(name, {}).update({key: path for key, path in paths.items() if path})
    return {name: ModuleRules(**paths) for name, paths in found.items()}


def refusal(call: ModuleCall, why: str) -> PlanError:
    return PlanError(
        f"A source rule names {module_words(call.region.name)}, which has no forward of its own "
        f"under this plan: {why}. Name another module, or pin its inputs and outputs."
    )


def under_rule(call: ModuleCall, rules: ModuleRules, namespace: Namespace) -> Rewrite:
    """A forward that runs the user's code between the reshards of arguments and results."""
    wrapper = BodyWrapper(ReshardTrees(call))

    def body(owner: str) -> str:
        text = namespace.by_path(rules.compute) if rules.compute else f"type({owner}).forward"
        return f"{namespace.by_path(rules.wrapper)}({text})" if rules.wrapper else text

    notes = list(_contract(call, wrapper)) if rules.has_body else []
    lines = wrapper.lines(body, reshard_text, namespace.refer, notes)
    why = f"Wrapped, because {_what(rules)}. Only a run can check that."
    return Rewrite(Form.WRAPPED, why, tuple(lines))


def inside_wrapper(rewrite: Rewrite, rules: ModuleRules, namespace: Namespace) -> Rewrite:
    """Puts the user's wrapper around the entire edited or printed forward."""
    assert rules.wrapper is not None
    note = Line(f"# Runs inside {rules.wrapper}.", "added")
    why = f"{rewrite.why} Also, {_what(rules)}."
    return Rewrite(rewrite.form, why, (note, *rewrite.lines), namespace.by_path(rules.wrapper))


def _what(rules: ModuleRules) -> str:
    said = (
        rules.replacement and f"replaces the module by what {rules.replacement} makes of it",
        rules.compute and f"runs {rules.compute} in place of its body",
        rules.wrapper and f"puts {rules.wrapper} around its body",
    )
    return f"the plan {' and '.join(filter(None, said))}"


def _contract(call: ModuleCall, wrapper: BodyWrapper) -> Iterator[str]:
    """Comments on the layouts that the user's code gets and gives, and on its own reshards."""
    for name, value in call.region.inputs.items():
        local = wrapper.inside(call.arguments[value])
        yield from comment_lines(f"Gets {name} as {local.layout}.")
    for reshard in wrapper.inner:
        what = value_words(reshard.source.value)
        yield from comment_lines(f"Must itself reshard {what}: {layouts_note(reshard)}")
    for name, (_, value) in zip(call.region.outputs, values_in(call.result), strict=False):
        local = wrapper.inside(call.results[value])
        yield from comment_lines(f"Must give output {name} as {local.layout}.")
