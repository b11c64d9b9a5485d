"""The plan's source rules in generated code. Their targets are named here, and never imported."""

from collections.abc import Iterator
from dataclasses import dataclass

from hp_explore.codegen.emit.expressions import comment_lines
from hp_explore.codegen.emit.listing import Form, Line, Rewrite
from hp_explore.codegen.emit.namespace import Namespace
from hp_explore.codegen.emit.reshard_calls import layouts_note, reshard_text
from hp_explore.codegen.modules.containers import values_in
from hp_explore.codegen.modules.module_call import ModuleCall
from hp_explore.codegen.modules.module_calls import ModuleCalls
from hp_explore.codegen.modules.reshard_trees import ReshardTrees
from hp_explore.codegen.patcher.wrap import Boundary
from hp_explore.errors import PlanError
from hp_explore.plan.patterns import matching, resolve


@dataclass(frozen=True)
class ModuleRules:
    """What the rules say of one module, as dotted paths. For each kind, the last rule wins."""

    replacement: str | None = None
    compute: str | None = None
    wrapper: str | None = None

    @property
    def has_body(self) -> bool:
        """Whether the user's code runs in place of the module's own."""
        return bool(self.replacement or self.compute)


def rulings_of(outline: ModuleCalls) -> dict[str, ModuleRules]:
    """By the qualified name of each module that a rule applies to."""
    rules, root = outline.ranks.plan.source_rules, outline.root.region.callee
    called = {x.region.name: x.module for x in outline if rules and x.module is not None}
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


def refusal(frame: ModuleCall, why: str) -> PlanError:
    return PlanError(
        f"A source rule names {frame.region.name or 'the model'}, which has no forward of its own "
        f"under this plan: {why}. Name another module, or pin its inputs and outputs."
    )


def under_rule(frame: ModuleCall, ruling: ModuleRules, namespace: Namespace) -> Rewrite:
    """The moves of the module's arguments and results stay; the user's code runs between them."""
    boundary = Boundary(ReshardTrees(frame))

    def body(owner: str) -> str:
        text = namespace.by_path(ruling.compute) if ruling.compute else f"type({owner}).forward"
        return f"{namespace.by_path(ruling.wrapper)}({text})" if ruling.wrapper else text

    notes = list(_contract(frame, boundary)) if ruling.has_body else []
    lines = boundary.lines(body, reshard_text, namespace.refer, notes)
    why = f"Wrapped, because {_what(ruling)}. Only a run can check that."
    return Rewrite(Form.WRAPPED, why, tuple(lines))


def inside_wrapper(rewrite: Rewrite, ruling: ModuleRules, namespace: Namespace) -> Rewrite:
    """For a forward with edits inside it: the wrapper goes around all of it."""
    assert ruling.wrapper is not None
    note = Line(f"# Runs inside {ruling.wrapper}.", "added")
    why = f"{rewrite.why} Also, {_what(ruling)}."
    return Rewrite(rewrite.form, why, (note, *rewrite.lines), namespace.by_path(ruling.wrapper))


def _what(ruling: ModuleRules) -> str:
    said = (
        ruling.replacement and f"replaces the module by what {ruling.replacement} makes of it",
        ruling.compute and f"runs {ruling.compute} in place of its body",
        ruling.wrapper and f"puts {ruling.wrapper} around its body",
    )
    return f"the plan {' and '.join(filter(None, said))}"


def _contract(frame: ModuleCall, boundary: Boundary) -> Iterator[str]:
    """What the user's code is given and must give, and the moves that it takes over."""
    for name, value in frame.region.inputs.items():
        local = boundary.inside(frame.arguments[value])
        yield from comment_lines(f"Gets {name} as {local.layout}.")
    for move in boundary.inner:
        yield from comment_lines(f"Must itself move {move.source.value.name}: {layouts_note(move)}")
    for name, (_, value) in zip(frame.region.outputs, values_in(frame.result), strict=False):
        local = boundary.inside(frame.results[value])
        yield from comment_lines(f"Must give output {name} as {local.layout}.")
