"""The lines of `parallelize` that shard the stored tensors and set up gradient reduction."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from hp_explore.codegen.emit.expressions import literal, quoted
from hp_explore.codegen.emit.name_lists import names_text
from hp_explore.codegen.emit.reshard_calls import bucket_calls, group_text, groups_of, route_calls
from hp_explore.codegen.modules.call_tree import CallTree
from hp_explore.graph.program import Value
from hp_explore.inference.steps import Exchange, Reshard, Source, all_steps, steps_of_kind
from hp_explore.layout import Route, route
from hp_explore.layout.split import split_text

_MOST_EMBEDDED_ELEMENTS = 256


class StorageLines:
    def __init__(self, calls: CallTree) -> None:
        self.ranks = ranks = calls.ranks
        used = {local.value for step in all_steps(ranks.steps) for local in step.reads}
        used.update(local.value for call in calls for local in call.kept)
        used.update(value for call in calls for value in call.arguments)
        self.closed_over = [v for v in ranks.sources if v in used and calls.is_closed_over(v)]
        self.sources = {
            value: source
            for value, source in ranks.sources.items()
            if calls.root.attribute(value) or (value in used and value.kind != "input")
        }

    def groups(self) -> list[str]:
        """The process groups that the file needs besides those of the mesh's axes."""
        routes: list[tuple[Route, Value]] = []
        for step in steps_of_kind(Reshard, self.ranks.steps):
            routes += [(hops, step.source.value) for hops in (step.forward, step.backward)]
        for value, source in self.sources.items():
            routes += [(hops, value) for hops in (_to_partial(source), *_routes(source).values())]
        found = {group for hops, value in routes for group in groups_of(hops, value.type.shape)}
        together = steps_of_kind(Exchange, self.ranks.steps)
        found |= {group_text(step.communication.axes) for step in together}
        return sorted(found - self.ranks.mesh.shape.keys())

    def stage_groups(self) -> list[str]:
        """The lines that make a group for each set of stages that sums an input's gradient."""
        inputs = [self.ranks.sources[value] for value in self.ranks.program.inputs.values()]
        shared = {self.ranks.positions(x) for x in inputs if x.grad is not None and x.stages[1:]}
        return [f"stage_group({quoted(str(self.ranks.pipeline))}, {x})" for x in sorted(shared)]

    def sharding(self) -> Iterator[str]:
        yield from map(_keeping, self.closed_over)
        sharded, partial, dropped = defaultdict(list), defaultdict(list), defaultdict(list)
        replicated = defaultdict(list)
        for value, source in self.sources.items():
            layout, shape = source.local.layout, value.type.shape
            if any(layout.dims):
                splits = [quoted(split_text(split)) for split in layout.dims]
                sharded[", ".join([literal(shape), *splits])].append(value.name)
            elif value.kind == "param" or value.type.requires_grad:
                replicated[literal(shape)].append(value.name)
            for order, call in enumerate(route_calls(_to_partial(source), shape)):
                partial[order, call.text().on("x")].append(value.name)
            positions = self.ranks.positions(source)
            if self.ranks.pipeline and 0 < len(positions) < self.ranks.pipeline.size:
                dropped[positions].append(value.name)
        for how, names in sharded.items():
            yield f"shard(model, {names_text(names)}, {how})"
        for how, names in replicated.items():
            yield f"replicate(model, {names_text(names)}, {how})"
        for (_, hop), names in sorted(partial.items()):
            yield f"as_partial(model, {names_text(names)}, lambda x: {hop})"
        for stages, names in dropped.items():
            axis = quoted(str(self.ranks.pipeline))
            yield f"on_stages(model, {names_text(names)}, {axis}, {stages})"

    def arrangement(self) -> tuple[list[str], list[str]]:
        """All that two programs must share for one `parallelize` to serve both."""
        return list(self.sharding()), self.reductions()

    def plain_attributes(self) -> list[str]:
        """The model's tensors that are neither parameters nor buffers."""
        own = [value for value in self.sources if value.kind == "constant"]
        return [value.name for value in own if value not in self.closed_over]

    def frozen(self) -> list[str]:
        params = [value for value in self.sources if value.kind == "param"]
        return [value.name for value in params if not value.type.requires_grad]

    def tied(self) -> list[list[str]]:
        params = [value for value in self.sources if value.kind == "param"]
        shared = [v for v in params if v.other_names and v not in self.closed_over]
        return [[value.name, *value.other_names] for value in shared]

    def reductions(self) -> list[str]:
        alike = defaultdict(list)
        for value, source in self.sources.items():
            hops = {key: bucket_calls(r, value.type.shape) for key, r in _routes(source).items()}
            stages = self.ranks.positions(source)
            if is_shared := source.grad is not None and len(stages) > 1:
                hops["reduce"].append(f"among_stages({quoted(str(self.ranks.pipeline))}, {stages})")
            options = [f"{key}=[{', '.join(calls)}]" for key, calls in hops.items() if calls]
            if source.optimizer and (hops.get("slice") or hops.get("gather")):
                options.append(f"splits={literal(tuple(map(split_text, source.optimizer.dims)))}")
            if options:
                alike[", ".join(options + ["joins_stages=True"] * is_shared)].append(value.name)
        return [f"Reduction({names_text(n)}, {how})" for how, n in alike.items()]


def _to_partial(source: Source) -> Route:
    layout = source.local.layout
    return route(layout.with_partials(), layout, source.local.value.type.shape)


def _routes(source: Source) -> dict[str, Route]:
    """The routes of a `Reduction`, by the names of its fields."""
    if source.reduced is None:
        return {}
    shape, stored = source.local.value.type.shape, source.local.layout.with_partials()
    routes = {"reduce": source.reduction, "to_param": route(source.reduced, stored, shape)}
    if source.optimizer not in (None, stored):
        routes |= {"to_optimizer": source.to_optimizer, "slice": source.cut, "gather": source.uncut}
    return routes


def _keeping(value: Value) -> str:
    """The line that copies a closed-over tensor. A small one is written out, as a fallback."""
    data: Any = value.data
    name, default = quoted(value.name), ""
    if not data.is_meta and 0 < data.numel() <= _MOST_EMBEDDED_ELEMENTS:
        default = f", torch.tensor({literal(data.tolist())}, dtype={data.dtype})"
    tracked = ", requires_grad=True" if value.type.requires_grad else ""
    return f"keep({name}, borrowed(model, {name}, constants{default}){tracked})"
