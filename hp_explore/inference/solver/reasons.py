"""Why a call runs as it does, and why an operand or its gradient is resharded, in words."""

import functools
from collections.abc import Sequence

from hp_explore.display import listed
from hp_explore.graph.program import Call, Operand, Value
from hp_explore.graph.wording import sentence
from hp_explore.inference.solver.projection import compose, project
from hp_explore.inference.solver.strategy import Strategy, is_aligned, may_pass
from hp_explore.inference.steps import SUBJECT, Cause, Compute, ShardedValue
from hp_explore.layout import Axis, Layout, Split
from hp_explore.layout.split import as_group, axes_of, split_text, ways, without
from hp_explore.layout.wording import axes_words, parts_note
from hp_explore.rules import rule_for
from hp_explore.rules.binding import Bound
from hp_explore.rules.rule import Dim, Product, Rule, Sections, factors_in

_NOUNS = {"sum": "sum", "avg": "average", "max": "maximum", "min": "minimum", "prod": "product"}


@functools.lru_cache(maxsize=16384)
def call_reason(strategy: Strategy) -> str:
    rule, name = strategy.rule, strategy.rule.op.name
    if not rule.known:
        return f"{name} {rule.because}, so every rank makes the same call on replicated operands."
    split: dict[str, list[Axis]] = {}  # By the reduction that they leave, or "".
    for factor, terms in strategy.splits.items():
        if axes := axes_of(terms):
            split.setdefault(rule.reductions.get(factor, ""), []).extend(axes)
    passed: dict[str, list[Axis]] = {}
    for axis, reduction in strategy.passed:
        passed.setdefault(reduction, []).append(axis)
    sentences = []
    if free := split.pop("", None):
        sentences.append(f"The result stays sharded over {_named(free)}, because {rule.because}.")
    for reduction, group in split.items():
        sentences.append(
            f"{name} reduces over a dimension that is sharded over {_named(group)}, so each rank "
            f"holds a partial {_NOUNS[reduction]}."
        )
        if rule.addends:
            sentences.append(f"{_addend(rule)} is added on one rank only, so that it counts once.")
    for reduction, group in passed.items():
        sentences.append(
            f"The {_NOUNS[reduction]} over {_named(group)} stays partial: reducing it before or "
            f"after {name} gives the same result."
        )
    return " ".join(sentences) or "Nothing is sharded here, so every rank makes the same call."


def expansion_reason(call: Call) -> str:
    """Why `call` runs as several simpler ones."""
    expansion = rule_for(call.op).expansion
    assert expansion is not None
    return expansion.because


def _named(axes: Sequence[Axis]) -> str:
    return axes_words(as_group(axes))


def _addend(rule: Rule) -> str:
    name = Bound(rule.op).name_of(rule.op.operands[min(rule.addends)])
    return "The bias" if name == "bias" or rule.op.name == "addmm" else "The added term"


def weight_axes(call: Call, operands: Sequence[ShardedValue]) -> set[Axis]:
    """The axes over which a linear layer's weight is sharded; none for any other call."""
    if call.op.name not in ("linear", "addmm"):
        return set()
    weights = [at.layout for at in operands if at.value.kind == "param" and at.layout.ndim == 2]
    return {axis for layout in weights for axis in layout.split_axes}


def gradient_cause(user: Compute, value: Value, axes: Sequence[Axis]) -> Cause:
    """Why the gradient that `user` gives to `value` must be reduced over `axes`."""
    is_column = weight_axes(user.call, user.operands).issuperset(axes) and not value.is_stored
    work = "a column-parallel layer" if is_column and axes else user.recorded_call.op.name
    return Cause(
        f"{SUBJECT} is replicated over {axes_words(axes)}, but each rank uses it for its own part "
        f"of {work}, so each gets only a partial sum of its gradient.",
        f"Do not shard that call over {listed(axes)}.",
        call=user.recorded_call,
        subject=value,
    )


def operand_cause(
    call: Call, strategy: Strategy, index: int, held: Layout, part_of: Call | None = None
) -> Cause:
    """Why operand `index` cannot stay in the layout `held`."""
    if part_of:
        remedy = "Keep unsharded the dimensions that it reduces."
        return Cause(expansion_reason(part_of), remedy, call=part_of)
    value, operand = call.operands[index], call.op.operands[index]
    text, remedy = _reason_and_remedy(strategy, operand, held)
    if value.kind == "result":
        role = f"the {Bound(call.op).name_of(operand) or 'operand'} of {call.op.name}"
        return Cause(sentence(text.replace(SUBJECT, role)), remedy, call=call)
    return Cause(text, remedy, call=call, subject=value)


def _reason_and_remedy(strategy: Strategy, operand: Operand, held: Layout) -> tuple[str, str]:
    rule, needed = strategy.rule, strategy.operands[operand.index]
    name = rule.op.name
    if not rule.known:
        return (
            f"{name} {rule.because}, so {SUBJECT} is replicated first.",
            "Keep its operands replicated, or describe the operator with hp.register_rule.",
        )
    for axis, reduction in held.partials:
        if (axis, reduction) not in needed.partials and axis.size > 1:
            return _partial_reason(rule, operand, axis, reduction)
    for dim, (now, then) in enumerate(zip(held.dims, needed.dims, strict=True)):
        if now == then[: len(now)]:
            continue
        # An axis is named as the user wrote it, even if only a part of it has to go.
        lost = [a for a in axes_of(now) if a.size > 1 and without([a], axes_of(then))]
        if lost and (found := _dimension_reason(rule, operand, dim, now)):
            where = f"Dimension {dim} of {SUBJECT} is sharded over {axes_words(lost)}"
            return f"{where}, but {found[0]}.", found[1] or _unshard(rule, operand, held, dim)
        named, size = rule.operands[operand.index][dim], operand.shape[dim]
        if named and not isinstance(named, str) and _is_misfit(named, size, now):
            # The axes stay, and shard another part of the dimension.
            why, remedy = _misfit(name, named, size, now)
            where = f"Dimension {dim} of {SUBJECT} is sharded over {axes_words(axes_of(now))}"
            return f"{where}, but {why}. It becomes {needed}.{parts_note(needed)}", remedy
    if not needed.partials and not held.partials and len(rule.operands) == 1:
        return f"Resharding {SUBJECT} here is cheaper than resharding the result later.", ""
    return (
        f"{SUBJECT} is {held}, which does not fit with the other layouts around {name}; of the "
        f"ways to agree, {needed} is the cheapest.{parts_note(held, needed)}",
        f"Give it the layout {needed} from the start.",
    )


def _partial_reason(rule: Rule, operand: Operand, axis: Axis, reduction: str) -> tuple[str, str]:
    name, noun = rule.op.name, _NOUNS[reduction]
    groups = [group for group in rule.linear_in if operand.index in group.operands]
    if any(may_pass(rule, reduction, group) for group in groups):
        obstacle = f"leaving it partial through {name} would not work here, or would cost more"
    else:
        obstacle = f"{name} of the {noun} is not the {noun} of {name} on each rank"
    return (
        f"{SUBJECT} is a partial {noun} over {axes_words([axis])}, and {obstacle}.",
        f"Reduce it earlier, or do not shard over {axis} the dimension that it comes from.",
    )


def _dimension_reason(
    rule: Rule, operand: Operand, position: int, split: Split
) -> tuple[str, str] | None:
    dim, size = rule.operands[operand.index][position], operand.shape[position]
    name = rule.op.name
    if dim is None:
        why = "it has a single element" if size == 1 else "any element of it may be needed"
        return f"{name} needs it unsharded: {why}", ""
    offered = project(dim, size, split)
    for factor in offered or factors_in([dim])[:1]:
        if factor not in rule.splittable:
            why = rule.whole_because.get(factor, "it does not reach the result in one piece")
            return f"{name} needs it unsharded: {why}", ""
        if not is_aligned(rule, factor, offered.get(factor, ())):
            return f"{name} takes only shards of a multiple of {rule.aligned[factor]} entries", ""
        if rule.reductions.get(factor, "sum") != "sum" and rule.op.results[0].requires_grad:
            return f"the gradient of {name} depends on the elements of all ranks", ""
    if not isinstance(dim, str) and _is_misfit(dim, size, split):
        return _misfit(name, dim, size, split)
    for dims, result in zip(rule.results, rule.op.results, strict=True):
        for made, length in zip(dims, result.shape, strict=True):
            if compose(made, length, offered) is None:
                return (
                    f"{name} merges it with another dimension, and its {size} entries do not "
                    f"divide into {ways(split)} equal shards",
                    _use_a_divisor(size, split),
                )
    return None


def _is_misfit(dim: Dim, size: int, split: Split) -> bool:
    return compose(dim, size, project(dim, size, split), split) != split


def _misfit(name: str, dim: Dim, size: int, split: Split) -> tuple[str, str]:
    if isinstance(dim, Sections):
        fused = compose(dim, size, {dim.factor: axes_of(split)}) or ()
        return (
            f"{name} splits it into blocks, and the shards lie across their borders",
            f"Shard each block on its own, as {split_text(fused)}.",
        )
    assert isinstance(dim, Product)
    count = dim.factors[0][1]
    groups = f"{name} reads it as {count} groups of {size // count}"
    if count % ways(split) == 0:
        return f"{groups}, and the shards lie across their borders", ""
    return (
        f"{groups}, and {ways(split)} ranks would hold {count / ways(split):.3g} groups each",
        _use_a_divisor(count, split),
    )


def _use_a_divisor(number: int, split: Split) -> str:
    sizes = listed([n for n in range(2, min(number, 128) + 1) if number % n == 0] or [number], "or")
    is_one_axis = len(split) == 1 and not axes_of(split)[0].is_part
    change = f"Use {split[0]}={sizes}" if is_one_axis else f"Shard it {sizes} ways"
    return f"{change}, or keep that dimension unsharded."


def _unshard(rule: Rule, operand: Operand, held: Layout, position: int) -> str:
    without_it = held.with_dim(position, ())
    remedy = f"Keep dimension {position} unsharded, as in {without_it}"
    for other, dim in enumerate(rule.operands[operand.index]):
        if other != position and dim in rule.splittable and dim not in rule.reductions:
            instead = without_it.with_dim(other, held.dims[other] + axes_of(held.dims[position]))
            return f"{remedy}, or shard another: {instead}."
    return f"{remedy}."
