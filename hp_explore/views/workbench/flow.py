"""A module's data flow as plain data: layouts on the wires, and collectives as nodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from hp_explore.graph.program import Call, Region, Value
from hp_explore.inference.steps import Compute, Reshard, Send, ShardedValue, Source
from hp_explore.layout import Hop, Layout
from hp_explore.views.html.words import bytes_text
from hp_explore.views.program.index import ProgramIndex
from hp_explore.views.program.steps import local_hop_text
from hp_explore.views.program.tensors import result_name, short_name
from hp_explore.views.workbench.module_index import modules_of
from hp_explore.views.workbench.step_groups import StepGroup, step_groups_of

MOST_NODES = 60
_MOST_CALLS_NAMED = 3


@dataclass(eq=False, slots=True)
class FlowNode:
    """A node of the diagram. `inside` lists the collectives that have no node of their own.

    `kind` is input, stored, call, module, collective, local (a free reshard), output or rest.
    """

    kind: str
    title: str
    detail: str = ""
    given: list[FlowWire] = field(default_factory=list)
    calls: Sequence[Call] = ()
    modules: tuple[Region, ...] = ()
    collective: int | None = None
    inside: list[int] = field(default_factory=list)
    has_rule: bool = True
    weights: list[tuple[str, Value, Layout]] = field(default_factory=list)


@dataclass(frozen=True, eq=False, slots=True)
class FlowWire:
    """What a node makes. Backwards, `layout` is that of the gradient that comes to the node."""

    node: FlowNode
    value: Value
    layout: Layout


def flow_of(index: ProgramIndex, region: Region, phase: str = "forward") -> list[FlowNode]:
    """The nodes of a module's diagram, each after those that feed it."""
    builder = _Builder(index, region, phase)
    groups = step_groups_of(index, region)
    for group in groups[:MOST_NODES]:
        builder.add(group)
    if rest := groups[MOST_NODES:]:
        steps = [step for group in rest for step in group.steps]
        builder.place(FlowNode("rest", f"{len(rest):,} more steps"), StepGroup(steps))
    builder.finish()
    feeding = {wire.node for node in builder.nodes for wire in node.given}
    return [
        node
        for node in builder.nodes
        if node.given or node in feeding or node.collective is not None or node.inside
    ]


class _Builder:
    def __init__(self, index: ProgramIndex, region: Region, phase: str) -> None:
        self.index, self.region, self.phase = index, region, phase
        self.nodes: list[FlowNode] = []
        self._made_by: dict[ShardedValue, FlowNode] = {}
        self._wires: dict[ShardedValue, FlowWire | None] = {}
        self._origins: dict[tuple[str, str], FlowNode] = {}
        self._names = {value: name for name, value in reversed(region.inputs.items())}

    def add(self, group: StepGroup) -> None:
        if group.reshard:
            self._reshard(group.reshard)
        elif group.modules:
            module = modules_of(self.index.program).by_name[group.modules[0].name]
            many = len(group.modules) > 1
            title = module.name.removeprefix(self.region.name).removeprefix(".") or module.label
            if many:
                title = f"{module.folded_label} ×{len(group.modules)}"
            self.place(FlowNode("module", title, module.kind, modules=group.modules), group)
        else:
            has_rule = all(step.has_rule for step in group.steps if isinstance(step, Compute))
            node = FlowNode("call", _title(group.calls), calls=group.calls, has_rule=has_rule)
            self.place(node, group)

    def place(self, node: FlowNode, group: StepGroup) -> None:
        made = {local: node for step in group.steps for local in step.makes}
        read = dict.fromkeys(at for step in group.steps for at in step.reads if at not in made)
        held: list[object] = list(group.steps)
        sources = self.index.rank_program.sources
        for local in read:
            value = local.value
            if node.kind != "call" and value.is_stored and not self._is_resharded(local, group):
                held.append(sources[value])
                if group.is_leaf and value.kind == "param" and (layout := self._layout(local)):
                    node.weights.append((value.name.rpartition(".")[2], value, layout))
            elif value.kind != "carried" and (wire := self._wire(local)):
                node.given.append(wire)
        node.inside = [number for step in held for number in self._collectives(step)]
        self._made_by |= made
        self.nodes.append(node)

    def _is_resharded(self, local: ShardedValue, group: StepGroup) -> bool:
        """Whether a parameter comes by a node that is drawn, not straight from its module."""
        reduced = group.is_leaf and self._collectives(self.index.rank_program.sources[local.value])
        return local in self._wires or bool(reduced)

    def _collectives(self, step: object) -> list[int]:
        return [n for n, each in self.index.sent_by(step).items() if each.phase == self.phase]

    def _layout(self, local: ShardedValue) -> Layout | None:
        return local.layout if self.phase == "forward" else local.grad

    def _wire(self, local: ShardedValue) -> FlowWire | None:
        if local not in self._wires:
            layout = self._layout(local)
            node = layout and (self._made_by.get(local) or self._origin(local))
            self._wires[local] = FlowWire(node, local.value, layout) if node and layout else None
        return self._wires[local]

    def _origin(self, local: ShardedValue) -> FlowNode:
        """Where a value from outside comes in; backwards, also what becomes of its gradient."""
        value = local.value
        name = self._names.get(value) or short_name(value, self.region)
        kind = "stored" if value.is_stored else "input"
        if kind == "input" and value in self._names:
            name = name.partition(".")[0]  # The tensors of one argument come in together.
        node = self._origins.setdefault((kind, name), FlowNode(kind, name))
        if node not in self.nodes:
            self.nodes.append(node)
        source = self.index.rank_program.sources.get(value)
        if source and source.local is local and (value.is_stored or self.region.parent is None):
            node = self._gradient_chain(node, source)
        return node

    def _gradient_chain(self, node: FlowNode, source: Source) -> FlowNode:
        listed = self._collectives(source)
        # The wires carry gradients, so the optimizer's reshards of the weight get none.
        node.inside += [n for n in listed if not self.index.collective(n).of_gradient]
        for number in reversed([n for n in listed if n not in node.inside]):
            hop = self.index.collective(number).hop
            wire = FlowWire(
                node, source.local.value, hop.target if hop else source.grad or source.local.layout
            )
            node = self._hop(wire, hop, number)
        return node

    def _reshard(self, reshard: Reshard | Send) -> None:
        listed = self._collectives(reshard)
        wire, forward = self._wire(reshard.source), self.phase == "forward"
        value, layout = reshard.source.value, self._layout(reshard.target)
        if isinstance(reshard, Send):
            for number in listed:
                wire = FlowWire(
                    self._hop(wire, None, number), value, layout or reshard.target.layout
                )
        else:
            hops = reshard.forward if forward else reshard.backward[::-1]
            at_hop = {id(self.index.collective(number).hop): number for number in listed}
            for hop in hops:
                node = self._hop(wire, hop, at_hop.pop(id(hop), None))
                wire = FlowWire(node, value, hop.target if forward else hop.source)
            for number in at_hop.values():  # A weight's second all-gather, which is no gradient's.
                self._hop(None, None, number).title += " again"
                if wire:
                    self.nodes[-1].given.append(wire)
        self._wires[reshard.target] = wire if layout else None

    def _hop(self, wire: FlowWire | None, hop: Hop | None, number: int | None) -> FlowNode:
        given = [wire] if wire else []
        if number is None:
            assert hop is not None
            title = f"{local_hop_text(hop)} {', '.join(map(str, hop.axes))}"
            node = FlowNode("local", title, given=given)
        else:
            collective = self.index.collective(number)
            title = f"{collective.kind.replace('_', '-')} {', '.join(collective.axes)}"
            node = FlowNode(
                "collective", title, bytes_text(collective.bytes), given, collective=number
            )
        self.nodes.append(node)
        return node

    def finish(self) -> None:
        layouts = self.index.leaving(self.region)
        held = {(local.value, local.layout): local for local in (*self._made_by, *self._wires)}
        for name, value in self.region.outputs.items():
            local = held.get((value, layouts[name]))
            if wire := local and self._wire(local):
                title = result_name(name, len(self.region.outputs))
                self.nodes.append(FlowNode("output", title, given=[wire]))


def _title(calls: Sequence[Call]) -> str:
    """The calls' names, or that of the innermost helper function which makes them all."""
    names = list(dict.fromkeys(call.op.name for call in (calls[:1] if calls[0].bodies else calls)))
    if len(names) <= _MOST_CALLS_NAMED:
        return ", ".join(names)
    frames = zip(*([span.function for span in call.spans[1:]] for call in calls), strict=False)
    if helpers := [frame[0] for frame in frames if len(set(frame)) == 1]:
        return helpers[-1].rpartition(".")[2]
    return f"{', '.join(names[: _MOST_CALLS_NAMED - 1])} … {names[-1]}"
