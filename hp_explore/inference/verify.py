"""Checks that a per-rank program is well formed. The tests run it after each pass."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from hp_explore.graph.program import Region, Value
from hp_explore.inference.analysis.program_facts import facts_of
from hp_explore.inference.passes.backward import differentiable_operands, given_partials
from hp_explore.inference.solver.strategy import may_pass
from hp_explore.inference.steps import (
    Compute,
    Enter,
    Exchange,
    Leave,
    RankProgram,
    Reshard,
    Send,
    ShardedValue,
    Source,
    Step,
    all_steps,
)
from hp_explore.layout import Axis, Layout, Route, Split, route
from hp_explore.layout.layout import Partials
from hp_explore.layout.split import as_group, axes_of, join_axes, without
from hp_explore.rules import Rule, rule_for
from hp_explore.rules.rule import factors_in
from hp_explore.rules.windows import on_halos


def verify(ranks: RankProgram, after: str = "inference") -> None:
    """Raises `AssertionError` at the first fault, which is a bug in the pass named `after`."""
    for fault in _faults(ranks):
        raise AssertionError(f"After {after}, the per-rank program is malformed: {fault}")


def read_too_early(ranks: RankProgram) -> ShardedValue | None:
    """The first value that a step reads, or the program returns, before any step has made it."""
    sources = {source.local for source in ranks.sources.values()}
    return next(_unmade(ranks.steps, sources, ranks.outputs), None)


def _unmade(
    steps: Sequence[Step], made: set[ShardedValue], results: Iterable[ShardedValue]
) -> Iterator[ShardedValue]:
    for step in steps:
        if not made.issuperset(step.reads):
            yield next(local for local in step.reads if local not in made)
        for block in step.inner_blocks:
            yield from _unmade(block.steps, made.union(block.arguments), block.results)
        made.update(step.makes)
    yield from (local for local in results if local not in made)


def _faults(ranks: RankProgram) -> Iterator[str]:
    steps, sources = list(all_steps(ranks.steps)), ranks.sources
    made = Counter([s.local for s in sources.values()] + [v for s in steps for v in s.makes])
    if early := read_too_early(ranks):
        yield f"{early.value.name} is read before it is made."
    for local, count in made.items():
        if count > 1:
            yield f"{local.value.name} is made twice."
        if local.layout.ndim != local.value.type.ndim:
            yield f"{local.layout} does not fit the shape of {local.value.name}."
        if local.grad and local.grad.dims != local.layout.dims:
            yield f"the gradient of {local.value.name} is not sharded like it."
    if [local.value.type for local in ranks.outputs] != [
        value.type for value in ranks.program.outputs.values()
    ]:
        yield "its outputs are not the program's."
    for value in ranks.program.updates:
        last = ranks.updates.get(value)
        if not last or last not in made or last.layout != sources[value].local.layout:
            yield f"{value.name} has no update in its stored layout."
    for source in sources.values():
        if not _has_routes(source):
            yield f"the routes of {source.local.value.name}'s gradient or update do not chain."
    modules: list[Region] = []
    routed = facts_of(ranks.program).routings  # Their steps follow no rule; see `experts.py`.
    for step in steps:
        if isinstance(step, Enter):
            if step.region.parent is not (modules[-1] if modules else None):
                yield f"a module is entered outside its parent: {step}"
            modules.append(step.region)
        elif isinstance(step, Leave):
            if not modules or modules.pop() is not step.region:
                yield f"a module is left that is not the innermost: {step}"
        elif fault := _step_fault(step, step.recorded_call in routed):
            yield f"{fault}: {step}"
    if modules:
        yield "a module is never left."


def _step_fault(step: Step, is_routed: bool) -> str | None:
    if isinstance(step, Send):
        source, target = step.source, step.target
        if source.stage is None or target.stage != source.stage + 1:
            return "a send does not go to the next stage"
        is_same = source.layout == target.layout and target.grad in (None, source.grad)
        return None if is_same else "a send changes the layout"
    if len({local.stage for local in (*step.reads, *step.makes)} - {None}) > 1:
        return "a step's values are in different stages"
    if isinstance(step, Reshard):
        source, target, value = step.source, step.target, step.source.value
        if not _chains(step.forward, source.layout, target.layout, value):
            return "the forward route does not chain"
        back = step.backward[1:] if step.offsets else step.backward  # After the rows' way back.
        if source.grad and target.grad and not _chains(back, target.grad, source.grad, value):
            return "the backward route does not chain"
    if isinstance(step, Compute) and step.results:
        layouts = tuple(local.layout for local in step.operands + step.results)
        rule = step.implementation.rule if isinstance(step, Exchange) else rule_for(step.call.op)
        others = [each.rule for each in rule.implementations if not each.communication]
        if rule.bare_windows and step.operands[0].value is not step.call.operands[0]:
            others = [on_halos(rule, dim) for dim in rule.bare_windows]
        faults = [_rule_fault(each, layouts, step.split, step.passed) for each in (rule, *others)]
        fault = None if is_routed or None in faults else faults[0]
        return fault or _gradient_fault(step)
    return None


def _chains(hops: Route, source: Layout, target: Layout, value: Value) -> bool:
    """Whether each hop starts where the last one ended. One layout may have several spellings."""
    ends = [source, *(layout for hop in hops for layout in (hop.source, hop.target)), target]
    return not any(route(*ends[at : at + 2], value.type.shape) for at in range(0, len(ends), 2))


def _has_routes(source: Source) -> bool:
    stored, updated = source.local.layout.with_partials(), source.optimizer
    if not source.grad or not source.local.grad:
        return source.grad is source.local.grad
    reduced = source.reduced or source.grad
    routes = [(source.reduction, source.local.grad, reduced)]
    if updated:
        routes += [(source.to_optimizer, reduced, updated), (source.cut, stored, updated)]
        routes += [(source.uncut, updated, stored)]
    return all(_chains(*each, source.local.value) for each in routes)


def _gradient_fault(step: Compute) -> str | None:
    arriving = [result.grad.partials for result in step.results if result.grad]
    for index in differentiable_operands(step.call.op) if arriving else ():
        local = step.operands[index]
        partials = given_partials(step, index, arriving[0])
        if local.grad and local.grad != local.layout.with_partials(partials):
            return f"the gradient of operand {index} is not what the call gives it"
    return None


@functools.lru_cache(maxsize=4096)
def _rule_fault(
    rule: Rule, layouts: tuple[Layout, ...], split: tuple[Axis, ...], passed: Partials
) -> str | None:
    """Checks the layouts of a call's operands and results against its rule, without the solver."""
    tensors, passing = rule.operands + rule.results, [axis for axis, _ in passed]
    if [layout.ndim for layout in layouts] != list(map(len, tensors)):
        return "the layouts do not fit the call's tensors"
    if not all(any(may_pass(rule, how, group) for group in rule.linear_in) for _, how in passed):
        return "a partial reduction passes a call that is not linear in it"
    factors: dict[str, Split] = {}
    for index, (dims, layout) in enumerate(zip(tensors, layouts, strict=True)):
        if index in rule.shape_only and not any(dims):
            continue
        for dim, terms in zip(dims, layout.dims, strict=True):
            axes = join_axes(axis for axis in axes_of(terms) if axis.size > 1)
            if axes and set(factors_in([dim])).isdisjoint(rule.splittable):
                return "a dimension is sharded that the rule keeps unsharded"
            if isinstance(dim, str) and factors.setdefault(dim, axes) != axes:
                return "one factor is sharded in two ways"
        partial = [axis for axis, _ in layout.partials]
        if index >= len(rule.operands):
            is_empty = not rule.op.results[index - len(rule.operands)].numel
            is_empty |= index - len(rule.operands) in rule.scratch
            if not is_empty and _group(layout.axes) != _group([*split, *passing]):
                return "a result is not sharded or partial on the axes that divide the work"
        elif index not in rule.shape_only | rule.addends and _group(without(partial, passing)):
            return "an operand is partial, and the call does not pass that on"
    return None


def _group(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    return as_group(axis for axis in axes if axis.size > 1)
