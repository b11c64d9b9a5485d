"""Assigns roles to mesh axes, and lists the meshes that a number of devices can form."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from hp_explore.cost.network import collective_seconds
from hp_explore.cost.settings import Settings
from hp_explore.graph.program import Program
from hp_explore.graph.repeats import numbered_modules
from hp_explore.inference.analysis.input_dims import input_sizes
from hp_explore.inference.analysis.program_facts import facts_of
from hp_explore.layout import Mesh
from hp_explore.layout.split import ways
from hp_explore.planning.presets.stages import MICROBATCHES_PER_STAGE
from hp_explore.rules import rule_for
from hp_explore.schedule.orders import equal_stages_bubble

# Outermost first: the roles that send most often get the ranks that share a node.
AXIS_NAMES = {"pipeline": "pp", "data": "dp", "expert": "ep", "context": "cp", "tensor": "tp"}
# Among meshes that the search makes up, no role but data gets more devices than this.
_WIDEST = {"pipeline": 128, "data": math.inf, "expert": 256, "context": 128, "tensor": 64}


class Assignment(NamedTuple):
    mesh: Mesh
    roles: dict[str, str]  # Role to axis name.
    rough_seconds: float


class ProgramTotals:
    """A few totals of a program, by which assignments are ordered before any is tried."""

    def __init__(self, program: Program, settings: Settings) -> None:
        self.settings, facts = settings, facts_of(program)
        self.flops = sum(rule_for(call.op).flops for call in facts.calls)
        self.weights = sum(v.type.numel * v.type.dtype.itemsize for v in program.params.values())
        layers = max(numbered_modules(program).values(), key=len, default=[])
        given = [value.type for layer in layers for value in list(layer.outputs.values())[:1]]
        self.stream = sum(each.numel * each.dtype.itemsize for each in given)
        leading = [size for value in program.inputs.values() for size in value.type.shape[:2]]
        self.batch = input_sizes(program)[0] or next(iter(leading), 1)
        self.most = dict.fromkeys(AXIS_NAMES, math.inf) | {
            "data": max(leading, default=1),
            "pipeline": len(facts.modules),
            "expert": math.inf if facts.routings else 1,
        }

    def on_mesh(self, mesh: Mesh, pinned: bool) -> list[Assignment]:
        """List assignments, the likeliest first. Without pins, equivalent axes are tried once."""
        names = [name for name, size in mesh.shape.items() if size > 1]
        found: list[Assignment] = []
        for chosen in itertools.product([None, *names], repeat=len(AXIS_NAMES)):
            roles = {role: name for role, name in zip(AXIS_NAMES, chosen, strict=True) if name}
            # Experts may share an axis with another role.
            others = [name for role, name in roles.items() if role != "expert"]
            if roles and len(set(others)) == len(others):
                found += self._assignment(mesh, roles)
        # Of assignments that are alike, the one that the axes' names suggest comes first.
        found.sort(key=lambda each: sum(AXIS_NAMES[r] != name for r, name in each.roles.items()))
        distinct: dict[object, Assignment] = {}
        for index, each in enumerate(found):
            distinct.setdefault(index if pinned else self._links(each), each)
        return sorted(distinct.values(), key=lambda each: each.rough_seconds)

    def _links(self, assignment: Assignment) -> object:
        mesh, roles, _ = assignment
        pairs = itertools.combinations_with_replacement(map(mesh.axis, roles.values()), 2)
        groups = [tuple(dict.fromkeys(pair)) for pair in pairs]
        hardware = self.settings.hardware
        return *roles, *(
            (ways(at), collective_seconds("all_gather", at, mesh, hardware, 1e8)) for at in groups
        )

    def on_devices(self, count: int) -> list[Assignment]:
        found: list[Assignment] = []
        for sizes in factorisations(count, len(AXIS_NAMES)):
            used = {role: size for role, size in zip(AXIS_NAMES, sizes, strict=True) if size > 1}
            if used and all(size <= _WIDEST[role] for role, size in used.items()):
                mesh = Mesh(**{AXIS_NAMES[role]: size for role, size in used.items()})  # type: ignore[arg-type]
                found += self._assignment(mesh, {role: AXIS_NAMES[role] for role in used})
        return sorted(found, key=lambda each: each.rough_seconds)

    def _assignment(self, mesh: Mesh, roles: dict[str, str]) -> Iterator[Assignment]:
        if all(mesh.shape[name] <= self.most[role] for role, name in roles.items()):
            yield Assignment(mesh, roles, self._rough_seconds(mesh, roles))

    def _rough_seconds(self, mesh: Mesh, roles: dict[str, str]) -> float:
        """Estimate a step by the textbook terms of a transformer. The full one is rarely lower."""
        hardware, training = self.settings.hardware, self.settings.training
        size = {role: mesh.shape[roles[role]] if role in roles else 1 for role in AXIS_NAMES}
        working = math.prod(mesh.shape[name] for name in set(roles.values()))

        def sending(kind: str, size_in_bytes: float, *among: str) -> float:
            axes = tuple(dict.fromkeys(mesh.axis(roles[r]) for r in among if r in roles))
            return collective_seconds(
                kind, axes, mesh, hardware, size_in_bytes * (1 - 1 / ways(axes))
            )

        stream = self.stream * (1 + training) / working
        passes = self.flops * (1 + 2 * training) / (working * hardware.flops * hardware.efficiency)
        passes += sending("all_reduce", 4 * stream * size["tensor"], "tensor")
        passes += sending("all_to_all", 2 * stream, "context")
        passes += sending("all_to_all", 2 * stream, "expert")
        weights = self.weights / (size["tensor"] * size["pipeline"] * size["expert"])
        local_batch = max(1, self.batch // size["data"])
        microbatches = min(local_batch, MICROBATCHES_PER_STAGE * size["pipeline"])
        seconds = passes * (1 + equal_stages_bubble(size["pipeline"], microbatches))
        reducing = sending("all_reduce", 2 * weights, "data", "context") * training
        seconds += max(reducing * self.settings.trainer.interference, reducing - passes)
        # More replicas than samples can work only if the batch dimension was guessed wrong.
        return seconds * max(1, size["data"] / self.batch) ** 2


def factorisations(count: int, parts: int) -> Iterator[tuple[int, ...]]:
    if parts == 1:
        yield (count,)
        return
    small = [size for size in range(1, math.isqrt(count) + 1) if count % size == 0]
    for size in sorted({*small, *(count // size for size in small)}):
        yield from ((size, *rest) for rest in factorisations(count // size, parts - 1))
