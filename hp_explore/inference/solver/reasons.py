"""Why a call runs as it does, and why an operand has to move, in plain words."""

from hp_explore.display import listed
from hp_explore.graph.program import Operand
from hp_explore.inference.solver.projection import compose, project
from hp_explore.inference.solver.strategy import Strategy, is_aligned, may_pass
from hp_explore.layout import Axis, Layout, Split
from hp_explore.layout.split import as_group, axes_of, split_text, ways, without
from hp_explore.rules.binding import Bound
from hp_explore.rules.rule import Dim, Product, Rule, Sections, factors_in

_NOUNS = {"sum": "sum", "avg": "average", "max": "maximum", "min": "minimum", "prod": "product"}


def call_reason(choice: Strategy) -> str:
    rule, name = choice.rule, choice.rule.op.name
    if not rule.known:
        return f"{name} {rule.because}, so every rank makes the whole call on whole operands."
    split: dict[str, list[Axis]] = {}  # By the reduction that they leave, or "".
    for factor, cut in choice.splits.items():
        if axes := axes_of(cut):
            split.setdefault(rule.reductions.get(factor, ""), []).extend(axes)
    passed: dict[str, list[Axis]] = {}
    for axis, (reduction, _) in choice.passes.items():
        passed.setdefault(reduction, []).append(axis)
    sentences = []
    if free := split.pop("", None):
        sentences.append(f"The result stays split over {_named(free)}, because {rule.because}.")
    for reduction, group in split.items():
        sentences.append(
            f"{name} reduces over a dimension that is split over {_named(group)}, so each rank "
            f"holds only part of the {_NOUNS[reduction]}."
        )
        if rule.addends:
            sentences.append(f"{_addend(rule)} is added on one rank only, so that it counts once.")
    for reduction, group in passed.items():
        sentences.append(
            f"The {_NOUNS[reduction]} over {_named(group)} stays pending: taking it before or "
            f"after {name} gives the same result."
        )
    return " ".join(sentences) or "Nothing is split here, so every rank makes the whole call."


def _named(axes: list[Axis]) -> str:
    return listed(as_group(axes)) if axes[1:] else str(axes[0])


def _addend(rule: Rule) -> str:
    name = Bound(rule.op).name_of(rule.op.operands[min(rule.addends)])
    return "The bias" if name == "bias" or rule.op.name == "addmm" else "The added term"


def reshard_reason(
    choice: Strategy, operand: Operand, held: Layout, subject: str
) -> tuple[str, str]:
    """Why `operand`, called `subject`, cannot stay in `held`; and what would let it."""
    rule, needed = choice.rule, choice.operands[operand.index]
    name = rule.op.name
    if not rule.known:
        return (
            f"{name} {rule.because}, so {subject} is made whole first.",
            "Keep its operands whole, or describe the operator with hp.register_rule.",
        )
    for axis, reduction in held.partials:
        if (axis, reduction) not in needed.partials and axis.size > 1:
            return _pending_reason(rule, operand, axis, reduction, subject)
    for dim, (now, then) in enumerate(zip(held.dims, needed.dims, strict=True)):
        if now == then[: len(now)]:
            continue
        lost = [axis for axis in without(axes_of(now), axes_of(then)) if axis.size > 1]
        if lost and (found := _dimension_reason(choice, operand, dim, now)):
            where = f"Dimension {dim} of {subject} is split over {listed(lost)}"
            return f"{where}, but {found[0]}.", found[1] or _keep_whole(rule, operand, held, dim)
    if not needed.partials and held.partials == needed.partials and len(rule.operands) == 1:
        return f"Moving {subject} here is cheaper than moving the result of {name} later.", ""
    subject = subject[0].upper() + subject[1:] if " " in subject else subject
    return (
        f"{subject} is {held}, which does not fit with the other layouts around {name}; of the "
        f"ways to agree, {needed} is the cheapest.",
        f"Give it the layout {needed} from the start.",
    )


def _pending_reason(
    rule: Rule, operand: Operand, axis: Axis, reduction: str, subject: str
) -> tuple[str, str]:
    name, noun = rule.op.name, _NOUNS[reduction]
    groups = [group for group in rule.linear_in if operand.index in group.operands]
    if any(may_pass(rule, reduction, group) for group in groups):
        obstacle = f"leaving it pending through {name} would not work here, or would cost more"
    else:
        obstacle = f"{name} of a {noun} is not the {noun} of {name} on each part"
    return (
        f"Each rank holds only part of a {noun} over {axis} in {subject}, and {obstacle}.",
        f"Finish the {noun} first, or do not split over {axis} the dimension that it comes from.",
    )


def _dimension_reason(
    choice: Strategy, operand: Operand, position: int, split: Split
) -> tuple[str, str] | None:
    rule, size = choice.rule, operand.shape[position]
    dim, name = rule.operands[operand.index][position], rule.op.name
    if dim is None:
        why = "it has a single element" if size == 1 else "any element of it may be needed"
        return f"{name} needs it whole: {why}", ""
    offered = project(dim, size, split)
    for factor in offered or factors_in([dim])[:1]:
        if factor not in rule.splittable:
            why = rule.whole_because.get(factor, "it does not reach the result in one piece")
            return f"{name} needs it whole: {why}", ""
        if not is_aligned(rule, factor, offered.get(factor, ())):
            return f"{name} takes only shards of a multiple of {rule.aligned[factor]} entries", ""
        if rule.reductions.get(factor, "sum") != "sum" and rule.op.results[0].requires_grad:
            return f"the gradient of {name} depends on the elements of all ranks", ""
    if not isinstance(dim, str) and compose(dim, size, offered, split) != split:
        return _misfit(name, dim, size, split)
    for dims, result in zip(rule.results, rule.op.results, strict=True):
        for made, length in zip(dims, result.shape, strict=True):
            if compose(made, length, offered) is None:
                return (
                    f"{name} merges it with another dimension, and its {size} entries do not cut "
                    f"into {ways(split)} equal parts",
                    f"Split it {_divisors(size)} ways, or keep it whole.",
                )
    return None


def _misfit(name: str, dim: Dim, size: int, split: Split) -> tuple[str, str]:
    if isinstance(dim, Sections):
        fused = compose(dim, size, {dim.factor: axes_of(split)}) or ()
        return (
            f"{name} cuts it into blocks, and the shards lie across their borders",
            f"Split each block on its own, as {split_text(fused)}.",
        )
    assert isinstance(dim, Product)
    count = dim.factors[0][1]
    return (
        f"{name} reads it as {count} groups of {size // count}, and {ways(split)} shards would "
        f"hold {count / ways(split):.3g} groups each",
        f"Split it {_divisors(count)} ways, or keep it whole.",
    )


def _divisors(number: int) -> str:
    return listed([n for n in range(2, min(number, 128) + 1) if number % n == 0] or [number], "or")


def _keep_whole(rule: Rule, operand: Operand, held: Layout, position: int) -> str:
    whole = held.with_dim(position, ())
    for other, dim in enumerate(rule.operands[operand.index]):
        if other != position and dim in rule.splittable and dim not in rule.reductions:
            moved = whole.with_dim(other, held.dims[other] + axes_of(held.dims[position]))
            return f"Keep dimension {position} whole, as in {whole}, or split another: {moved}."
    return f"Keep dimension {position} whole, as in {whole}."
