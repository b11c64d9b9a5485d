"""Assigns roles to mesh axes, and lists the meshes that a number of devices can form."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from hp_explore.cost.hardware import Hardware
from hp_explore.cost.network import collective_seconds
from hp_explore.graph.program import Program
from hp_explore.inference.analysis.input_dims import input_sizes
from hp_explore.inference.analysis.program_facts import facts_of
from hp_explore.layout import Mesh
from hp_explore.layout.split import ways
from hp_explore.planning.presets.dataflow import dataflow_of
from hp_explore.planning.presets.experts import expert_stacks
from hp_explore.planning.standard.limits import USUAL_ORDER, Limits, global_batch
from hp_explore.planning.standard.record import AXIS_NAMES, StandardPlan

# Among meshes that the search makes up, no other role gets more devices than this.
_WIDEST = {"pipeline": 128, "expert": 256, "context": 128, "tensor": 64}
_FACTORED = ("pipeline", "data", "expert", "context", "tensor")


class Assignments:
    """Lists plans that have only their mesh and roles. Sizes that cannot work are left out."""

    def __init__(self, program: Program, hardware: Hardware, units: int) -> None:
        facts, self.hardware = facts_of(program), hardware
        self.experts = math.gcd(*(stack.type.shape[0] for stack in expert_stacks(program))) or 1
        self.batch, self.tokens, self.units = global_batch(program), input_sizes(program)[1], units
        attention = [call.results[0].type.shape for call in dataflow_of(facts).attention]
        self.heads = math.gcd(*(shape[1] for shape in attention if len(shape) == 4))

    def _may_work(self, standard: StandardPlan) -> bool:
        degree = standard.degree
        return (
            standard.replicas <= self.batch
            and degree("pipeline") <= self.units
            and self.experts % degree("expert") == 0
            and self.heads % degree("tensor") == 0
            and (self.tokens or 0) % degree("context") == 0
        )

    def on_mesh(self, mesh: Mesh, pinned: bool) -> list[StandardPlan]:
        """Without pins, axes with the same sizes and links are tried once."""
        names = [name for name, size in mesh.shape.items() if size > 1]
        found: list[StandardPlan] = []
        for chosen in itertools.product([None, *names], repeat=len(AXIS_NAMES) - 1):
            taken = [name for name in chosen if name]
            if len(set(taken)) < len(taken):
                continue
            roles: dict[str, Any] = dict(zip(_without("expert"), chosen, strict=True))
            plain = StandardPlan(mesh, **roles)
            free = [name for name in names if name not in taken or name in roles_sharing(plain)]
            found += [plain._replace(expert=name) for name in (None, *free)]
        found = [each for each in found if self._may_work(each) and _shards_something(each)]
        # Of assignments that are alike, the one that the axes' names suggest comes first.
        found.sort(key=lambda each: sum(AXIS_NAMES[r] != name for r, name in each.roles.items()))
        distinct: dict[object, StandardPlan] = {}
        for index, each in enumerate(found):
            distinct.setdefault(index if pinned else self._links(each), each)
        return list(distinct.values())

    def _links(self, standard: StandardPlan) -> object:
        mesh, roles = standard.mesh, standard.roles
        pairs = itertools.combinations_with_replacement(map(mesh.axis, roles.values()), 2)
        groups = [tuple(dict.fromkeys(pair)) for pair in pairs]
        seconds = (collective_seconds("all_gather", at, mesh, self.hardware, 1e8) for at in groups)
        return *roles, *map(ways, groups), *seconds

    def on_devices(self, count: int, limits: Limits) -> Iterator[StandardPlan]:
        """HSDP is left to the caller, which splits the data axis."""
        for sizes in factorisations(count, len(_FACTORED)):
            degrees = dict(zip(_FACTORED, sizes, strict=True))
            if any(degrees[role] > most for role, most in _WIDEST.items()):
                continue
            if self.experts % degrees["expert"] or self.heads % degrees["tensor"]:
                continue
            # The order matters only for which axes share a node.
            inner = count // (degrees["pipeline"] * degrees["data"])
            has_choice = inner < self.hardware.node_size < count and min(sizes[:2]) > 1
            for order in limits.orders if has_choice else (USUAL_ORDER,):
                plain = StandardPlan.of_degrees(order, **degrees)
                shared = () if plain.expert else roles_sharing(plain)
                found = [plain, *(plain._replace(expert=name) for name in shared)]
                yield from filter(self._may_work, found)


def roles_sharing(standard: StandardPlan) -> list[str]:
    """Name the axes that experts may share."""
    return [name for name in (standard.tensor, standard.context) if name]


def _without(role: str) -> list[str]:
    return [each for each in AXIS_NAMES if each != role]


def _shards_something(standard: StandardPlan) -> bool:
    """Whether `replicate` has its meaning: copies of what ZeRO shards over another axis."""
    return not standard.replicate or standard.holds_copies


def factorisations(count: int, parts: int) -> Iterator[tuple[int, ...]]:
    if parts == 1:
        yield (count,)
        return
    for size in divisors_of(count):
        yield from ((size, *rest) for rest in factorisations(count // size, parts - 1))


def divisors_of(count: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(count) + 1) if count % size == 0]
    return sorted({*small, *(count // size for size in small)})
