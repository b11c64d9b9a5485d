"""A plan as torch's own engine runs it, and how that differs from the plan.

`fully_shard` does the gathering and reducing of ZeRO, and a DTensor has only whole axes and no
fused blocks. So the forwards are generated for a plan whose weights are stored in that way.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from hp_explore.display import listed
from hp_explore.graph.analysis_cache import cached_analysis
from hp_explore.graph.program import Value
from hp_explore.inference import partition
from hp_explore.inference.analysis.pins import resolve_pins
from hp_explore.inference.analysis.program_facts import facts_of
from hp_explore.inference.steps import RankProgram, Reshard, Step, all_steps
from hp_explore.layout import Layout
from hp_explore.layout.split import axes_of, tidy
from hp_explore.plan.compress import compress
from hp_explore.plan.patterns import escape
from hp_explore.schedule.orders import schedule_of


class ZeroAxes(NamedTuple):
    """The axes of the batch over which ZeRO shards one parameter."""

    weight: frozenset[str]
    state: frozenset[str]  # These include those of the weight.


def names_of(layout: Layout | None) -> frozenset[str]:
    return frozenset(axis.name for axis in (layout.split_axes if layout else ()) if axis.size > 1)


def batch_axes(ranks: RankProgram) -> frozenset[str]:
    inputs = (ranks.sources[value].local.layout for value in ranks.program.inputs.values())
    return frozenset().union(*map(names_of, inputs))


@cached_analysis
def weight_readers(ranks: RankProgram) -> dict[Value, list[Step]]:
    stored = {source.local: value for value, source in ranks.sources.items() if value.is_stored}
    found = defaultdict(list)
    for step in all_steps(ranks.steps):
        for local in filter(stored.__contains__, step.reads):
            found[stored[local]].append(step)
    return dict(found)


@cached_analysis
def zero_axes(ranks: RankProgram) -> dict[Value, ZeroAxes]:
    found, batch = {}, batch_axes(ranks)
    pinned = resolve_pins(facts_of(ranks.program), ranks.plan).used
    for value in ranks.program.params.values():
        source = ranks.sources[value]
        stored, steps = source.local.layout, weight_readers(ranks).get(value, ())
        used = [x.target.layout if isinstance(x, Reshard) else stored for x in steps]
        used = used or [pinned[value].layout if value in pinned else stored]
        gathered = names_of(stored).difference(*map(names_of, used))
        gathered = gathered if source.grad is None else gathered & batch
        further = (names_of(source.optimizer) | names_of(source.grad)) - names_of(stored)
        found[value] = ZeroAxes(gathered, gathered | (further & batch))
    return found


def zero_stage(ranks: RankProgram) -> int:
    stage = 0
    for value, axes in zero_axes(ranks).items():
        grad = names_of(ranks.sources[value].grad)
        stage = max(stage, 3 if axes.weight else 2 if axes.state & grad else bool(axes.state))
    return int(stage)


def _without(layout: Layout, names: Collection[str]) -> Layout:
    dims = (tidy(x for x in split if getattr(x, "name", 0) not in names) for split in layout.dims)
    return Layout(layout.mesh, tuple(dims), layout.partials)


def _as_dtensor(layout: Layout) -> Layout:
    """The nearest layout that a DTensor has: whole axes, each once, in the order of the mesh."""
    mesh, left, dims = layout.mesh, set(names_of(layout)), []
    for split in layout.dims:
        here = left & {axis.name for axis in axes_of(split)}
        dims.append(tuple(mesh.axis(name) for name in mesh.shape if name in here))
        left -= here
    return Layout(mesh, tuple(dims))


def for_torch(ranks: RankProgram, ungathered: Collection[Value] = ()) -> RankProgram:
    """What is left to the forwards. `fully_shard` gathers all weights but `ungathered`."""
    program, plan, axes = ranks.program, ranks.plan, zero_axes(ranks)
    pinned = resolve_pins(facts_of(program), plan).used
    held = [value for value in ranks.sources if value.is_stored]
    stored = {value: ranks.sources[value].local.layout for value in held}
    used, changed = {value: pin.layout for value, pin in pinned.items()}, False
    for value in program.params.values():
        wanted = _without(stored[value], () if value in ungathered else axes[value].weight)
        changed |= stored[value] != (nearest := _as_dtensor(wanted))
        stored[value] = nearest
        if used.setdefault(value, wanted) == nearest:
            del used[value]
    if not (changed or plan.grads or plan.optimizer):
        return ranks

    def pins(layouts: dict[Value, Layout]) -> dict[str, Layout]:
        every = [name for value in held for name in (value.name, *value.other_names)]
        named = {name: x for v, x in layouts.items() for name in (v.name, *v.other_names)}
        return compress(named, every)

    sections = {"params": pins(stored), "params_used": pins(used), "grads": {}, "optimizer": {}}
    return partition(program, plan.replace(**sections, **boundary_pins(ranks), model=None))


def boundary_pins(ranks: RankProgram) -> dict[str, dict[str, Layout]]:
    """The plan's sections that give the inputs and outputs these layouts, by name."""
    inputs = ranks.program.inputs.items()
    outputs = zip(ranks.program.outputs, ranks.outputs, strict=True)
    return {
        "inputs": {escape(name): ranks.sources[value].local.layout for name, value in inputs},
        "outputs": {escape(name): local.layout for name, local in outputs},
    }


def not_in_any_file(ranks: RankProgram) -> Iterator[str]:
    """The parts of a plan's step that an exported file leaves out."""
    plan = ranks.plan
    if "pointwise" in plan.recompute:
        yield "It saves the results of norms and activations, which the plan recomputes."
    if plan.loss_chunks > 1:
        yield f"It computes the loss at once, and not in {plan.loss_chunks} chunks."
    if plan.precision and plan.precision.fp8:
        yield "Its products are not in fp8 until you convert its linear layers, as torchao does."


def unlike_the_plan(ranks: RankProgram) -> Iterator[str]:
    """Where torch's engine sends or holds more than the plan lists."""
    yield from not_in_any_file(ranks)
    layouts = {
        value.name: _without(ranks.sources[value].local.layout, axes.weight)
        for value, axes in zero_axes(ranks).items()
    }
    if odd := [name for name, x in layouts.items() if _as_dtensor(x) != x]:
        count = f" and {len(odd) - 1} more" * (len(odd) > 1)
        yield (
            f"A DTensor cannot be {layouts[odd[0]]}. So {odd[0]}{count} are stored in plain "
            "shards, and resharded in each microbatch, as are their gradients."
        )
    schedule, zero = schedule_of(ranks.plan), zero_stage(ranks)
    if schedule.splits_backward and zero > 1:
        kept = listed(["weights", "gradients"][3 - zero :])
        yield f"Under zero bubble, a stage's {kept} stay unsharded until the end of the step."
