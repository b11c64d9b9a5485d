"""What is worth changing in a plan, each with the changed plan where one can fix it."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from hp_explore.cost.advice.plan_edits import PlanEdit, with_layouts, with_weights
from hp_explore.cost.advice.remedies import EditResult, Remedies
from hp_explore.cost.network import crosses_nodes
from hp_explore.cost.settings import settings_for
from hp_explore.cost.step_costs import TimedCollective
from hp_explore.display import bytes_text, seconds_text
from hp_explore.graph.program import Value
from hp_explore.inference.steps import Compute, RankProgram, Reshard
from hp_explore.layout import Layout, Mesh
from hp_explore.layout.layout import shard_further
from hp_explore.layout.split import without
from hp_explore.plan import Plan
from hp_explore.plan.layer_numbers import fold_layers
from hp_explore.rules import rule_for

_LEAST_SHARE = 0.02  # Of the step's time.
_MOST_GATHERS = 3


@dataclass(frozen=True)
class Advice:
    kind: str  # "memory", "across_nodes", "fused", "no_rule" or "gather".
    title: str
    detail: str
    module: str = ""
    plan: Plan | None = None  # Inferred and estimated; None where no small change helps.
    saves: float = 0  # Seconds a step.


def advise(
    ranks: RankProgram,
    hardware: Any = "h100",
    *,
    progress: Callable[[float, str], object] | None = None,
    **options: Any,
) -> list[Advice]:
    """`options` are those of `estimate`. `progress` may cancel by raising."""
    done = 0.0

    def check_cancelled() -> None:
        if progress:
            progress(done, "Trying small changes")

    adviser = _Adviser(
        Remedies(ranks, settings_for(ranks.program, hardware, **options), check_cancelled)
    )
    checks = [adviser.memory, adviser.across_nodes, adviser.fused, adviser.no_rule, adviser.gathers]
    found: list[Advice] = []
    for check in checks:
        check_cancelled()
        found += check()
        done += 1 / len(checks)
    return sorted(found, key=lambda advice: (advice.kind != "memory", -advice.saves))


class _Adviser:
    def __init__(self, remedies: Remedies) -> None:
        self.remedies, self.ranks, self.cost = remedies, remedies.ranks, remedies.cost
        # The forward moves that repeated layers have in common, until some advice covers them.
        alike: dict[object, list[TimedCollective]] = defaultdict(list)
        for timed in remedies.costs.timed_collectives:
            made = timed.collective
            if isinstance(made.step, Reshard) and made.phase == "forward":
                alike[fold_layers(made.step.source.value.name), made.kind, made.axes].append(timed)
        self.reshards = sorted(alike.values(), key=_seconds, reverse=True)

    def _advice(
        self, kind: str, title: str, detail: str, module: str, fix: EditResult | None
    ) -> Advice:
        if fix is None:
            return Advice(kind, title, detail, module)
        saves = self.cost.seconds - fix.cost.seconds
        return Advice(kind, title, f"{detail} {self.remedies.effect(fix)}", module, fix.plan, saves)

    def _fastest(self, results: Iterable[EditResult | None], share: float = 0) -> EditResult | None:
        limit = self.cost.seconds * (1 - share)
        good = [
            o
            for o in results
            if o and o.cost.seconds < limit and not self.remedies.exceeds_memory(o)
        ]
        return min(good, key=lambda result: result.cost.seconds, default=None)

    def memory(self) -> Iterator[Advice]:
        cost = self.cost
        if cost.fits:
            return
        kind = max(cost.memory, key=cost.memory.__getitem__)
        over = bytes_text(cost.total_memory - cost.hardware.memory)
        detail = (
            f"The fullest device needs {bytes_text(cost.total_memory)}, of which "
            f"{bytes_text(cost.memory[kind])} are {kind}."
        )
        fix = next((o for o in self.remedies.results(self._zero()) if o.cost.fits), None)
        if fix is None:
            recompute = cost.training and not self.remedies.settings.recomputed
            fewer = "recompute=True or a smaller batch" if recompute else "a smaller batch"
            more = fewer if kind in ("activations", "temporary") else "more devices"
            detail += f" Try {more}, or let hp.search look for a plan that fits."
        yield self._advice(
            "memory", f"The plan needs {over} more than a device has", detail, "", fix
        )

    def _zero(self) -> Iterator[PlanEdit]:
        plan, program = self.ranks.plan, self.ranks.program
        axes = [plan.mesh.axis(name) for name, size in plan.mesh.shape.items() if size > 1]
        used: dict[Value, Layout] = {}
        smaller: dict[Value, Layout] = {}
        for value in program.params.values():
            layout = stored = self.ranks.sources[value].local.layout
            for axis in without(axes, stored.axes) if value.type.ndim else ():
                if axis != self.ranks.pipeline:
                    layout = shard_further(layout, value.type.shape, axis)
            if layout != stored and not stored.partials:
                pin = self.remedies.causes.pins.used.get(value)
                used[value], smaller[value] = pin.layout if pin else stored, layout
        trained = {value: layout for value, layout in smaller.items() if value.type.requires_grad}
        state = functools.partial(with_weights, plan, program, grads=trained, optimizer=trained)
        among = "among the devices that hold copies"
        yield PlanEdit(f"Split gradients and optimizer state {among} (ZeRO 2).", state)
        weights = functools.partial(state, params=smaller, params_used=used)
        yield PlanEdit(
            f"Split the weights {among}, and gather each when it is used (ZeRO 3).", weights
        )

    def across_nodes(self) -> Iterator[Advice]:
        mesh, hardware = self.ranks.mesh, self.cost.hardware
        summed: dict[str, float] = defaultdict(float)
        for group in self.reshards:
            made = group[0].collective
            if made.hop and made.hop.reduction and _reshard(group).source.value.kind == "result":
                for axis in made.hop.axes:
                    summed[axis.name] += _seconds(group)
        splitting = {
            axis.name
            for step in self.remedies.costs.calls
            for local in step.operands
            if local.value.kind == "param"
            for axis in local.layout.split_axes
        }
        for name in (n for n in summed if n in splitting and crosses_nodes(mesh, [n], hardware)):
            slower = hardware.link_bandwidth / hardware.network_bandwidth
            detail = (
                f"The groups along {name} span nodes of {hardware.node_size} devices, between "
                f"which links are {slower:.3g} times slower. Their forward sums take "
                f"{seconds_text(summed[name])} of a {seconds_text(self.cost.seconds)} step."
            )
            others = list(self.remedies.results(self._other_meshes(name)))
            fix = self._fastest(others)
            if fix is None:
                detail += (
                    " Yet no mesh that keeps them inside a node both fits and is estimated quicker."
                    if others
                    else f" Give {name} at most {hardware.node_size} devices, as the last axis."
                )
            title = f"Tensor parallelism over {name} crosses nodes"
            yield self._advice("across_nodes", title, detail, "", fix)

    def _other_meshes(self, name: str) -> Iterator[PlanEdit]:
        plan, hardware = self.ranks.plan, self.cost.hardware
        others = dict(plan.mesh.shape)
        size = others.pop(name)
        inside = math.gcd(size, hardware.node_size)
        shapes = [others]
        if inside < size:
            growing = [n for n in others if not (plan.pipeline and n == plan.pipeline.axis)]
            shapes = [others | {other: others[other] * size // inside} for other in growing]
        for shape in shapes:
            mesh = Mesh(**shape | {name: inside})  # type: ignore[arg-type]
            yield PlanEdit(f"Use {mesh}.", functools.partial(with_layouts, plan, str, mesh))

    def fused(self) -> Iterator[Advice]:
        for group in list(self.reshards):
            made = group[0].collective
            if fix := next(self.remedies.without(made, self.remedies.in_blocks(made)), None):
                self.reshards.remove(group)
                module = fold_layers(_reshard(group).source.value.name.partition(":")[0])
                title = f"The fused weight of {module or 'the program'} is cut across its blocks"
                yield self._advice("fused", title, _sentence(group), made.module, fix)

    def no_rule(self) -> Iterator[Advice]:
        steps: dict[str, list[Compute]] = defaultdict(list)
        for step in self.remedies.costs.calls:
            if not step.has_rule:
                steps[step.call.op.name].append(step)
        for name, calls in steps.items():
            own: set[object] = {step.call for step in calls}
            groups = [g for g in self.reshards if _reshard(g).cause.call in own]
            self.reshards = [group for group in self.reshards if group not in groups]
            detail = "Every rank makes the whole call."
            if groups:
                detail += (
                    f" Gathering its operands takes {seconds_text(sum(map(_seconds, groups)))}."
                )
            detail += " Describe it with hp.register_rule to split it."
            fix = self._fastest(map(self._removal, groups[:1]))
            title = f"{name} {rule_for(calls[0].call.op).because}"
            yield self._advice("no_rule", title, detail, calls[0].region.name, fix)

    def gathers(self) -> Iterator[Advice]:
        large = [
            group
            for group in self.reshards
            if group[0].collective.kind in ("all_gather", "all_to_all", "permute")
            and _seconds(group) >= _LEAST_SHARE * self.cost.seconds
        ]
        offered = set()
        for group in large[:_MOST_GATHERS]:
            fix, made = (
                self._fastest([self._removal(group)], _LEAST_SHARE / 2),
                group[0].collective,
            )
            if fix and fix.plan not in offered:
                offered.add(fix.plan)
                kind = made.kind.replace("_", "-")
                sharded = fold_layers(_reshard(group).source.value.name)
                title = f"A small change removes the {kind} of {sharded}"
                yield self._advice("gather", title, _sentence(group), made.module, fix)

    def _removal(self, group: list[TimedCollective]) -> EditResult | None:
        made = group[0].collective
        return self.remedies.removal(made, self.remedies.small_edits(made))


def _seconds(group: list[TimedCollective]) -> float:
    return sum(timed.seconds + timed.again for timed in group)


def _reshard(group: list[TimedCollective]) -> Reshard:
    step = group[0].collective.step
    assert isinstance(step, Reshard)
    return step


def _sentence(group: list[TimedCollective]) -> str:
    sent = bytes_text(sum(timed.bytes for timed in group))
    return (
        f"{group[0].collective.why} That sends {sent} a step, in {seconds_text(_seconds(group))}."
    )
