"""Advice on a plan: its costly mistakes, each with a fixed plan if a small change makes one."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hp_explore.cost.advice.fitting import plans_that_fit
from hp_explore.cost.advice.plan_edits import PlanEdit, with_layouts, with_microbatches
from hp_explore.cost.advice.remedies import EditResult, Remedies
from hp_explore.cost.advice.replicated import replicated_shares
from hp_explore.cost.hardware import HardwareSpec
from hp_explore.cost.network import crosses_nodes
from hp_explore.cost.notes import idle_devices
from hp_explore.cost.result import Cost, Sent
from hp_explore.cost.settings import settings_for
from hp_explore.cost.weight_tasks import is_of_weight
from hp_explore.display import bytes_text, seconds_text
from hp_explore.graph.wording import module_words, value_words
from hp_explore.inference.steps import Compute, RankProgram, Reshard, Send, Source
from hp_explore.layout import Mesh
from hp_explore.plan import Plan
from hp_explore.plan.layer_numbers import fold_layers
from hp_explore.rules import rule_for

_LEAST_SHARE = 0.02  # Of the step's time.
_MOST_GATHERS = 3
_MEMORY_WORDS = {
    "params": "parameters",
    "grads": "gradients",
    "optimizer": "optimizer state",
    "kv_cache": "the KV cache",
}
# It gives a plan and a sentence that offers it, or none and a sentence on why.
Search = Callable[[], tuple[Plan | None, str]]
_FIRST = {"memory": 0, "other_fit": 1, "idle": 2}


@dataclass(frozen=True)
class Advice:
    # "memory", "other_fit", "idle", "across_nodes", "fused", "no_rule", "gather" or "replicated".
    kind: str
    title: str
    detail: str
    module: str = ""
    plan: Plan | None = None  # Inferred and estimated; None where no small change helps.
    saves: float = 0  # Seconds a step.


def advise(
    ranks: RankProgram,
    hardware: HardwareSpec = "h100",
    *,
    progress: Callable[[float, str], object] | None = None,
    sequence: Callable[[], Plan] | None = None,
    search: Search | None = None,
    earlier: Sequence[Plan] = (),
    **options: Any,
) -> list[Advice]:
    """List advice, the most valuable first. `options` are those of `estimate`.

    `sequence` makes the plan with sequence parallelism, for which the presets are needed, and
    `search` looks for any that fits. `earlier` are the plans before the user's last edits.
    """
    done = 0.0

    def check_cancelled() -> None:
        if progress:
            progress(done, "Trying small changes")

    settings = settings_for(ranks.program, hardware, **options)
    adviser = _Adviser(Remedies(ranks, settings, check_cancelled, earlier), sequence, search)
    checks = [
        adviser.memory,
        adviser.idle,
        adviser.across_nodes,
        adviser.fused,
        adviser.no_rule,
        adviser.gathers,
        lambda: (Advice("replicated", *each) for each in replicated_shares(ranks)),
    ]
    found: list[Advice] = []
    for check in checks:
        check_cancelled()
        found += check()
        done += 1 / len(checks)
    return sorted(found, key=lambda advice: (_FIRST.get(advice.kind, len(_FIRST)), -advice.saves))


class _RepeatedCollective:
    """One forward collective, added up over the repeated layers that issue it."""

    def __init__(self, reshard: Reshard, members: list[Sent], exposed: float) -> None:
        self.reshard, self.value, self.first = reshard, reshard.source.value, members[0].collective
        self.seconds = exposed * sum(timed.seconds for timed in members)
        sent, time = bytes_text(sum(timed.bytes for timed in members)), seconds_text(self.seconds)
        self.text = f"{self.first.why} That sends {sent} a step, and a device waits about {time}."


def _exposed_shares(cost: Cost) -> dict[bool, float]:
    """Give the share of its time that a device waits for a collective: True for a weight's.

    An activation's holds up the next call. A weight's is prefetched, so it can only have a share of
    what remains of the exposed communication. Each is sent by one rank of a pipeline.
    """
    ranks, on_wire = cost.simulation.schedule.ranks, {False: 0.0, True: 0.0}
    for sent in cost.sent:
        if not isinstance(step := sent.collective.step, Send):
            of_weight = (
                is_of_weight(step) if isinstance(step, Reshard) else isinstance(step, Source)
            )
            on_wire[of_weight] += sent.seconds / ranks
    remaining = max(0, cost.communication - on_wire[False])
    return {False: 1 / ranks, True: min(1, remaining / (on_wire[True] or 1)) / ranks}


class _Adviser:
    def __init__(
        self, remedies: Remedies, sequence: Callable[[], Plan] | None, search: Search | None
    ) -> None:
        self.search = search
        self.remedies, self.ranks, self.cost = remedies, remedies.ranks, remedies.cost
        self.sequence, exposed = sequence, _exposed_shares(remedies.cost)
        alike: dict[object, tuple[Reshard, list[Sent]]] = {}
        for timed in remedies.cost.sent:
            made = timed.collective
            if isinstance(made.step, Reshard) and made.phase == "forward":
                key = fold_layers(made.step.source.value.name), made.kind, made.axes
                alike.setdefault(key, (made.step, []))[1].append(timed)
        # A group is removed once some advice covers it.
        groups = (
            _RepeatedCollective(step, sent, exposed[is_of_weight(step)])
            for step, sent in alike.values()
        )
        self.groups = sorted(groups, key=lambda group: -group.seconds)

    def _advice(
        self, kind: str, title: str, detail: str, module: str, fix: EditResult | None
    ) -> Advice:
        if fix is None:
            return Advice(kind, title, detail, module)
        saves = self.cost.seconds - fix.cost.seconds
        detail = f"{detail} {self.remedies.effect(fix)}".strip()
        return Advice(kind, title, detail, module, fix.plan, saves)

    def _fastest(self, results: Iterable[EditResult | None], share: float = 0) -> EditResult | None:
        limit = self.cost.seconds * (1 - share)
        good = [r for r in results if r and r.cost.seconds < limit and self.remedies.has_room(r)]
        return min(good, key=lambda result: result.cost.seconds, default=None)

    def memory(self) -> Iterator[Advice]:
        cost = self.cost
        if cost.fits:
            return
        kind = max(cost.memory, key=cost.memory.__getitem__)
        over = bytes_text(cost.total_memory - cost.hardware.memory)
        detail = (
            f"At its peak a device needs {bytes_text(cost.total_memory)}, of which "
            f"{bytes_text(cost.memory[kind])} are {_MEMORY_WORDS.get(kind, kind)}."
        )
        title = f"The plan needs {over} more than a device has"
        fixes = plans_that_fit(self.remedies, self.sequence)
        fixes += (each for each in self.remedies.results(self.remedies.undoing()) if each.cost.fits)
        fixes.sort(key=lambda fix: fix.cost.seconds)
        said = "No mix of ZeRO, sequence parallelism, microbatches and recomputation fits."
        if not fixes and self.search:
            plan, said = self.search()
            fixes += self.remedies.results([PlanEdit(said, lambda: plan)] if plan else [])
        if not fixes:
            detail += (
                f" {said} Lower the batch or the sequence length under Step, or give the mesh "
                "more devices: Search finds how many."
            )
        yield self._advice("memory", title, detail, "", fixes[0] if fixes else None)
        for fix in fixes[1:]:
            yield self._advice("other_fit", "Another way to fit", "", "", fix)

    def idle(self) -> Iterator[Advice]:
        for detail in idle_devices(self.remedies.costs):
            detail += " Give each axis a role under Preset, or change the mesh or the batch."
            yield Advice("idle", "Devices are idle or repeat each other's work", detail)

    def across_nodes(self) -> Iterator[Advice]:
        mesh, hardware = self.ranks.mesh, self.cost.hardware
        summed: dict[str, float] = defaultdict(float)
        for group in self.groups:
            if (hop := group.first.hop) and hop.reduction and group.value.kind == "result":
                for axis in hop.axes:
                    summed[axis.name] += group.seconds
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
                f"which links are {slower:.3g} times slower. Their forward reductions take "
                f"{seconds_text(summed[name])} of a {seconds_text(self.cost.seconds)} step."
            )
            others = list(self.remedies.results(self._other_meshes(name)))
            fix = self._fastest(others)
            if fix is None:
                detail += (
                    " Yet no mesh that keeps them inside a node both fits and is estimated faster."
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
            yield PlanEdit(f"Use {mesh}.", functools.partial(self._on_mesh, mesh))

    def _on_mesh(self, mesh: Mesh) -> Plan:
        plan = with_layouts(self.ranks.plan, str, mesh)
        return with_microbatches(plan, self.ranks.program, plan.microbatches)

    def fused(self) -> Iterator[Advice]:
        for group in list(self.groups):
            made = group.first
            if fix := next(self.remedies.without(made, self.remedies.in_blocks(made)), None):
                self.groups.remove(group)
                module = module_words(fold_layers(group.value.name.partition(":")[0]))
                title = f"The fused weight of {module} is sharded across its blocks"
                yield self._advice("fused", title, group.text, made.module, fix)

    def no_rule(self) -> Iterator[Advice]:
        steps: dict[str, list[Compute]] = defaultdict(list)
        for step in self.remedies.costs.calls:
            if not step.has_rule:
                steps[step.call.op.name].append(step)
        for name, calls in steps.items():
            own: set[object] = {step.call for step in calls}
            groups = [group for group in self.groups if group.reshard.cause.call in own]
            self.groups = [group for group in self.groups if group not in groups]
            detail = "Every rank computes it in full."
            if seconds := sum(group.seconds for group in groups):
                detail += f" Gathering its operands takes {seconds_text(seconds)}."
            detail += " To shard it, choose the call and write its rule in the Rules tab."
            fix = self._fastest(map(self._removal, groups[:1]))
            title = f"{name} {rule_for(calls[0].call.op).because}"
            yield self._advice("no_rule", title, detail, calls[0].region.name, fix)

    def gathers(self) -> Iterator[Advice]:
        kinds, least = ("all_gather", "all_to_all", "permute"), _LEAST_SHARE * self.cost.seconds
        large = [g for g in self.groups if g.first.kind in kinds and g.seconds >= least]
        offered = set()
        for group in large[:_MOST_GATHERS]:
            fix = self._fastest([self._removal(group)], _LEAST_SHARE / 2)
            if fix and fix.plan not in offered:
                offered.add(fix.plan)
                kind, name = group.first.kind.replace("_", "-"), value_words(group.value)
                title = f"A small change removes the {kind} of {fold_layers(name)}"
                yield self._advice("gather", title, group.text, group.first.module, fix)

    def _removal(self, group: _RepeatedCollective) -> EditResult | None:
        return self.remedies.removal(group.first, self.remedies.small_edits(group.first))
