"""The lines of `parallelize` that make DTensors of the parameters and apply `fully_shard`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hp_explore.codegen.emit.expressions import literal, quoted
from hp_explore.codegen.emit.name_lists import names_summary, names_text
from hp_explore.codegen.emit.reshard_calls import groups_of, route_calls
from hp_explore.graph.program import Program, Region, Value
from hp_explore.graph.pytree import unique
from hp_explore.graph.repeats import numbered_modules, relative_name, repeats_of
from hp_explore.inference.steps import RankProgram
from hp_explore.layout import Layout, Mesh, Route, route
from hp_explore.plan import Plan
from hp_explore.schedule.on_torch import batch_axes, names_of, weight_readers, zero_axes


class Grouping(NamedTuple):
    """Gradients are added up over `replicas` and `shards`; parameters are stored over `shards`."""

    replicas: tuple[str, ...]
    shards: tuple[str, ...]
    tensor: tuple[str, ...]

    def axes(self, mesh: Mesh) -> dict[str, tuple[str, ...]]:
        """The mesh that torch needs for it: each axis, with the plan's axes in it."""
        idle = tuple(name for name in mesh.shape if name not in sum(self, ()))
        roles = {"idle": idle, "replicas": self.replicas, "shards": self.shards}
        kept = {role for role, axes in roles.items() if axes}
        kept |= {"shards"} if self.replicas or not self.tensor else set()
        named = {
            axes[0] if len(axes) == 1 else unique(role, mesh.shape): axes
            for role, axes in roles.items()
            if role in kept
        }
        return named | {name: (name,) for name in self.tensor}

    def mesh_line(self, mesh: Mesh, variable: str) -> str:
        axes = self.axes(mesh)
        is_same = list(axes) == list(mesh.shape)
        return f"{variable} = " + (
            "device_mesh" if is_same else f"regrouped(device_mesh, {literal(axes)})"
        )

    def part(self, mesh: Mesh, variable: str, *, data: bool, tensor: bool) -> str:
        own = sum(self, ())
        names = [
            name
            for name, axes in self.axes(mesh).items()
            if set(axes) <= set(own) and (tensor if name in self.tensor else data)
        ]
        return f"{variable}[{', '.join(map(quoted, names))}]"


def dtype_options(plan: Plan, program: Program) -> str:
    """The dtypes in which `fully_shard` gathers and reduces."""
    dtypes = {value.type.dtype for value in program.params.values()}
    if plan.precision:
        compute, reduce = plan.precision.compute, plan.precision.reduce
        return f", param_dtype=torch.{compute}, reduce_dtype=torch.{reduce}"
    if len(dtypes) == 1 and (dtype := dtypes.pop()).itemsize == 2:
        return f", param_dtype={dtype}, reduce_dtype=torch.float32"
    return ""


def units_of(
    calls: Sequence[RankProgram], is_called: Callable[[str], bool]
) -> dict[Value, list[str]]:
    """For each parameter, the modules that could gather it: its layer, and then its own module.

    No code outside such a module may read the parameter.
    """
    program, layers = calls[0].program, set[str]()
    numbered = numbered_modules(program)
    for repeat in repeats_of(program):
        if not any(relative_name(repeat.container, outer) is not None for outer in layers):
            # With a layer that makes other calls than the rest, as a dense one before experts.
            kind = type(repeat.regions[0].callee)
            layers |= {x.name for x in numbered[repeat.container] if type(x.callee) is kind}
    readers: dict[str, set[Region]] = defaultdict(set)
    for ranks in calls:
        for value, steps in weight_readers(ranks).items():
            readers[value.name] |= {step.region for step in steps}
    found = {}
    for value in program.params.values():
        uses = [value.name, *value.other_names, *(x.name for x in readers[value.name])]
        parts = value.name.split(".")
        around = [".".join(parts[:n]) for n in range(1, len(parts))]
        holding = [x for x in around if all(relative_name(use, x) is not None for use in uses)]
        layer = next((x for x in holding if x in layers and is_called(x)), "")
        own = [x for x in holding if x == around[-1] != layer and is_called(x)]
        found[value] = [layer, *own]
    return found


class TorchStorage:
    """`planned` is the user's plan, and `calls` are its programs as `for_torch` gives them."""

    def __init__(
        self, planned: RankProgram, calls: Sequence[RankProgram], is_called: Callable[[str], bool]
    ) -> None:
        self.ranks, self.mesh, self.plan = calls[0], planned.mesh, planned.plan
        self.params = list(self.ranks.program.params.values())
        self.zero = {value.name: axes for value, axes in zero_axes(planned).items()}
        self.tensor = frozenset().union(*(names_of(self._layout(x)) for x in self.params))
        self.groupings = {value: self._grouping(value) for value in self.params}
        sizes = Counter[Grouping]()
        for value, grouping in self.groupings.items():
            sizes[grouping or Grouping((), (), ())] += value.type.numel * bool(grouping)
        most = max(sizes, key=sizes.__getitem__, default=Grouping((), (), ()))
        self.main = most if any(most) else Grouping((), (), self._in_order(self.tensor))
        self.units = self._assign(units_of(calls, is_called))

    def _layout(self, value: Value) -> Layout:
        return self.ranks.sources[value].local.layout

    def _in_order(self, names: frozenset[str]) -> tuple[str, ...]:
        return tuple(name for name in self.mesh.shape if name in names)

    def _grouping(self, value: Value) -> Grouping | None:
        """How `fully_shard` would take the parameter, or None if it cannot or need not."""
        grad, zero = self.ranks.sources[value].local.grad, self.zero[value.name]
        summed = frozenset(
            axis.name
            for axis, how in (grad.partials if grad else ())
            if how == "sum" and 1 < axis.size == axis.full_size
        )
        own = names_of(self._layout(value))
        gathered = zero.weight - own
        shards = (zero.state & summed) - own if grad else gathered
        replicas = (summed & batch_axes(self.ranks)) - shards
        tensor = self.tensor - shards - replicas
        if not (shards or replicas) or gathered - shards or len(tensor) > 2 or not value.type.ndim:
            return None
        return Grouping(*map(self._in_order, (replicas, shards, tensor)))

    def _assign(self, places: dict[Value, list[str]]) -> dict[Value, str]:
        """The module that gathers each parameter. A module gathers over one group of ranks."""
        sizes: dict[str, Counter[Grouping]] = defaultdict(Counter)
        for value, grouping in self.groupings.items():
            if grouping:
                # A layer's few dense weights lie in many modules, and its experts in one.
                sizes[places[value][0]][grouping] += 1
        chosen = {unit: counts.most_common(1)[0][0] for unit, counts in sizes.items()}
        units = {}
        for value, grouping in self.groupings.items():
            for unit in places[value]:
                if grouping and chosen.setdefault(unit, grouping) == grouping:
                    units[value] = unit
                    break
        return units

    def ungathered(self) -> set[str]:
        """The ZeRO 3 parameters that `fully_shard` does not take. The forwards gather them."""
        left = (value for value in self.params if value not in self.units)
        return {x.name for x in left if self.zero[x.name].weight - names_of(self._layout(x))}

    def _route(self, value: Value) -> Route:
        """Of a gradient, over the axes that `fully_shard` leaves."""
        if (grad := self.ranks.sources[value].local.grad) is None:
            return ()
        taken = sum(self.groupings[value][:2], ()) if value in self.units else ()  # type: ignore[index]
        own = grad.with_partials(each for each in grad.partials if each[0].name not in taken)
        return route(own, grad.with_partials(), value.type.shape)

    def _weights(self) -> list[Value]:
        return [value for value in self.ranks.sources if value.is_stored]

    def groups(self) -> set[str]:
        return {x for v in self._weights() for x in groups_of(self._route(v), v.type.shape)}

    def lines(self, precision: Sequence[str]) -> Iterator[str]:
        meshes: dict[Grouping, str] = {}
        distributed = defaultdict(list)
        gathered: dict[Grouping, dict[str, list[str]]] = defaultdict(dict)
        for value in self.params:
            grouping, is_gathered = self.groupings[value], value in self.units
            if not (grouping and is_gathered):
                own = names_of(self._layout(value))
                fits = own <= set(self.main.tensor)
                grouping = (
                    self.main if fits else Grouping((), (), self._in_order(own | self.tensor))
                )
            variable = meshes.setdefault(grouping, f"mesh_{len(meshes) + 1}" if meshes else "mesh")
            part = grouping.part(self.mesh, variable, data=not is_gathered, tensor=True)
            if grouping.tensor or not is_gathered:
                distributed[part].append(value.name)
            if is_gathered:
                gathered[grouping].setdefault(self.units[value], []).append(value.name)
        yield from (grouping.mesh_line(self.mesh, name) for grouping, name in meshes.items())
        for part, names in distributed.items():
            yield f"engine.distribute(model, {part}, {self._names(names)})"
        yield from self._reductions()
        yield from precision
        if gathered and not any("" in units for units in gathered.values()):
            gathered[next(iter(gathered))][""] = []  # The model leads the others.
        calls = defaultdict(list)
        for grouping, units in gathered.items():
            for unit in units:
                calls[-unit.count(".") - bool(unit), grouping].append(unit)
        for (_, grouping), modules in sorted(calls.items()):
            part = grouping.part(self.mesh, meshes[grouping], data=True, tensor=False)
            names = [name for unit in modules for name in gathered[grouping][unit]]
            options = dtype_options(self.plan, self.ranks.program)
            given = f"{names_text(modules)}, {part}, {self._names(names, modules)}{options}"
            yield f"engine.fully_shard(model, {given})"

    def _names(self, names: Sequence[str], modules: Sequence[str] = ()) -> str:
        """None stands for all parameters that are left."""
        is_all = len(names) == len(self.params)
        is_uniform = len(self.units) == len(self.params) and len({*self.groupings.values()}) == 1
        return "None" if is_all or (modules and is_uniform) else names_text(names)

    def _reductions(self) -> Iterator[str]:
        alike, shared, axis = defaultdict(list), defaultdict(list), self.ranks.pipeline
        for value in self._weights():
            source = self.ranks.sources[value]
            if calls := route_calls(self._route(value), value.type.shape):
                alike[", ".join(f"lambda x: {x.text().on('x')}" for x in calls)].append(value.name)
            if axis and source.grad and len(positions := self.ranks.positions(source)) > 1:
                shared[f"among_stages({quoted(str(axis))}, {positions})"].append(value.name)
        for hops, names in alike.items():
            yield f"engine.reduce(model, {names_text(names)}, [{hops}])"
        for total, names in shared.items():
            yield f"engine.shared |= dict.fromkeys({names_text(names)}, {total})"

    def notes(self) -> Iterator[str]:
        left = [x for x in self.params if x not in self.units and self.zero[x.name].state]
        if left := [x for x in left if x.type.requires_grad and not self.zero[x.name].weight]:
            yield (
                f"fully_shard cannot take {names_summary(x.name for x in left)}, so ZeRO leaves "
                "it out, and its gradient is all-reduced in each microbatch."
            )
