"""Finds the mesh axes that leave much of the weights or activations replicated, and says why."""

import re
from collections import Counter
from typing import NamedTuple

from hp_explore.graph.program import Call, Value
from hp_explore.graph.walk import readers
from hp_explore.graph.wording import module_words
from hp_explore.inference.analysis.program_facts import facts_of
from hp_explore.inference.steps import Compute, RankProgram, Reshard, ShardedValue, all_steps
from hp_explore.layout import Axis, Layout
from hp_explore.plan.plan import sharding_axes
from hp_explore.rules import rule_for
from hp_explore.rules.rule import factors_in

LARGE_SHARE = 0.2
_MOST_CALLS_FOLLOWED = 40


class Replication(NamedTuple):
    axis: Axis
    what: str  # "weights" or "activations".
    share: float
    module: str  # The one that accounts for most of it, with those like it.
    why: str

    @property
    def title(self) -> str:
        return f"{self.share:.0%} of the {self.what} stay replicated over {self.axis}"


def replication_in(ranks: RankProgram, tensor: Axis | None = None) -> list[Replication]:
    """An axis that shards weights, and no input, is judged by weights; another by activations."""
    steps = list(all_steps(ranks.steps))
    used = {
        local.value: local.layout
        for step in steps
        if isinstance(step, Compute)
        for local in step.operands
        if local.value.kind == "param"
    }
    inputs = [ranks.sources[value].local.layout for value in ranks.program.inputs.values()]
    computes = [step for step in steps if isinstance(step, Compute)]
    found = []
    for axis in sharding_axes(ranks.plan):
        stored = {value: ranks.sources[value].local.layout for value in used}
        sharded = [value for value in used if _has(used[value], axis) and _has(stored[value], axis)]
        if axis != tensor and (any(_has(layout, axis) for layout in inputs) or not sharded):
            if any(each.name == axis.name for step in computes for each in step.split) or any(
                _has(layout, axis) for layout in inputs
            ):
                found.append(_of_activations(ranks, axis))
        elif axis == tensor or not all(_is_stack(value, used[value], axis) for value in sharded):
            found.append(_of_weights(ranks, axis, stored))
    return [each for each in found if each and each.share > LARGE_SHARE]


def _has(layout: Layout, axis: Axis) -> bool:
    return any(each.name == axis.name for each in layout.axes)


def _is_stack(value: Value, layout: Layout, axis: Axis) -> bool:
    """Whether it is sharded by expert, which is not meant to shard anything else."""
    return value.type.ndim > 2 and axis in layout.dims[0]


def _like(module: str) -> str:
    return re.sub(r"\d+", "", module)


def _of_weights(ranks: RankProgram, axis: Axis, stored: dict[Value, Layout]) -> Replication | None:
    left = [value for value, layout in stored.items() if not _has(layout, axis)]
    share = sum(v.type.numel for v in left) / (sum(v.type.numel for v in stored) or 1)
    if share <= LARGE_SHARE:
        return None
    sizes: Counter[str] = Counter()
    for value in left:
        sizes[_like(value.name)] += value.type.numel
    weight = max(left, key=lambda value: (sizes[_like(value.name)], value.type.numel))
    module = weight.name.rpartition(".")[0]
    why = f"The largest part is in {module_words(module)}: {_obstacle(ranks, weight)}."
    return Replication(axis, "weights", share, module, why)


def _obstacle(ranks: RankProgram, weight: Value) -> str:
    """Follows the weight's output features forwards, to the first call that needs them all."""
    users, activations = readers(ranks.program), facts_of(ranks.program).from_inputs
    waiting = [(weight, dim) for dim in range(weight.type.ndim)]
    seen: set[Call] = set()
    while waiting and len(seen) < _MOST_CALLS_FOLLOWED:
        value, dim = waiting.pop(0)
        for call in users.get(value, ()):
            seen.add(call)
            rule, index = (
                rule_for(call.op),
                call.operands.index(value) if value in call.operands else 0,
            )
            if call.bodies or index in rule.shape_only or value.type.shape[dim] == 1:
                continue
            where = f"{call.op.name} in {module_words(call.region.name)}"
            if not rule.known:
                return f"{where} {rule.because}, and needs its features unsharded"
            factor = next(iter(factors_in(rule.operands[index][dim : dim + 1])), None)
            if factor not in rule.splittable and value in activations:
                because = rule.whole_because.get(factor or "", "it may read any of them")
                return f"{where} needs its features unsharded: {because}"
            for result, dims in zip(call.results, rule.results, strict=True):
                waiting += [(result, at) for at, x in enumerate(dims) if factor in factors_in([x])]
    return (
        "it forms no pair of a column-parallel and a row-parallel layer, so sharding it would take "
        "a collective of its own"
    )


def _of_activations(ranks: RankProgram, axis: Axis) -> Replication | None:
    """Each replicated result is blamed on the gather, or else the input, that it comes from."""
    activations = facts_of(ranks.program).from_inputs
    blamed: dict[ShardedValue, tuple[str, str]] = {
        source.local: ("", f"Nothing shards the input {value.name} over {axis}.")
        for value, source in ranks.sources.items()
        if value.kind == "input" and not _has(source.local.layout, axis)
    }
    sizes: Counter[tuple[str, str]] = Counter()
    first: dict[tuple[str, str], tuple[str, str]] = {}
    total = 0
    for step in all_steps(ranks.steps):
        earlier = max(
            (x for x in step.reads if x in blamed), key=lambda x: x.value.type.numel, default=None
        )
        for local in step.makes:
            value, is_sharded = local.value, _has(local.layout, axis)
            counts = isinstance(step, Compute) and step.call.op.aliases is None
            counts &= value in activations and value.type.dtype.is_floating_point
            total += value.type.numel * counts
            if is_sharded:
                continue
            if isinstance(step, Reshard) and any(
                each.name == axis.name for each in step.source.layout.split_axes
            ):
                module = (step.cause.call.region if step.cause.call else step.region).name
                blamed[local] = (
                    module,
                    f"They are gathered in {module_words(module)}. {step.cause.why}",
                )
            elif earlier is not None:
                blamed[local] = blamed[earlier]
            if counts and local in blamed:
                key = (_like(blamed[local][0]), _like(blamed[local][1]))
                first.setdefault(key, blamed[local])
                sizes[key] += value.type.numel
    if not sizes:
        return None
    return Replication(
        axis, "activations", sizes.total() / total, *first[sizes.most_common(1)[0][0]]
    )
