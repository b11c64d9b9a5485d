"""`DraftPlan`: a mutable plan, keyed by value, that becomes a `Plan` with name patterns."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeVar

from hp_explore.graph.program import Program, Region, Value
from hp_explore.inference import RankProgram, partition
from hp_explore.inference.analysis.program_facts import facts_of
from hp_explore.inference.steps import Reshard, all_steps
from hp_explore.layout import Axis, Layout, Mesh
from hp_explore.layout.split import tidy
from hp_explore.plan import Plan
from hp_explore.plan.compress import compress
from hp_explore.plan.patterns import escape
from hp_explore.plan.pins import Pins
from hp_explore.rules.from_plans import precision_of

T = TypeVar("T")
ModulePins = dict[str, dict[str, Layout]]


class DraftPlan:
    def __init__(self, program: Program, mesh: Mesh) -> None:
        self.program, self.mesh, self.facts = program, mesh, facts_of(program)
        self.inputs: dict[Value, Layout] = {}
        self.outputs: dict[str, Layout] = {}
        self.params: dict[Value, Layout] = {}
        self.params_used: dict[Value, Layout] = {}
        self.grads: dict[Value, Layout] = {}
        self.optimizer: dict[Value, Layout] = {}
        self.values: dict[Value, Layout] = {}
        self.implementations: dict[str, str] = {}
        self.shared: list[Value] = []  # To gather over the tensor axis as soon as they are made.
        self.mixes_samples = False  # Whether sharding the batch alone needs a reshard.
        self.module_inputs: ModulePins = defaultdict(dict)
        self.module_outputs: ModulePins = defaultdict(dict)

    def replicated(self, value: Value) -> Layout:
        return Layout.replicated(self.mesh, value.type.ndim)

    def stored(self, value: Value) -> Layout:
        """The layout of an input or a weight so far."""
        return self.inputs.get(value) or self.params.get(value) or self.replicated(value)

    def pin_outputs(self) -> RankProgram:
        """Pin the outputs as inference finds them, with their partial sums reduced."""
        outputs = zip(self.program.outputs, (ranks := self.infer()).outputs, strict=True)
        self.outputs = {name: local.layout.with_partials() for name, local in outputs}
        return ranks

    def store_as_sliced(self, ranks: RankProgram, axis: Axis) -> None:
        """Shard each weight of which every use takes the same slice over `axis`."""
        uses: dict[Value, set[Layout | None]] = defaultdict(set)
        for step in all_steps(ranks.steps):
            for local in step.reads:
                if local.value.kind == "param" and ranks.sources[local.value].local is local:
                    hops = step.forward if isinstance(step, Reshard) else ()
                    is_slice = [(hop.kind, hop.axes) for hop in hops] == [("slice", (axis,))]
                    uses[local.value].add(step.makes[0].layout if is_slice else None)
        for value, (layout, *others) in uses.items():
            if layout and not others:
                self.params[value] = layout

    def pin_input(self, region: Region, value: Value, layout: Layout) -> None:
        self.module_inputs[region.name][_port(region.inputs, value)] = layout

    def pin_result(self, value: Value, layout: Layout) -> None:
        """Pin a result as the output of its module if it is one: such a pin reads best."""
        assert value.producer is not None
        region = value.producer.region
        if region.parent is not None and value in region.outputs.values() and self.can_pin(region):
            self.module_outputs[region.name][_port(region.outputs, value)] = layout
        else:
            self.values[value] = layout

    def can_pin(self, region: Region) -> bool:
        """Whether one pin suits every call of this module: their tensors have the same shapes."""
        kinds = {
            tuple(value.type.shape for value in (*call.inputs.values(), *call.outputs.values()))
            for call in self.facts.modules[region.name]
        }
        return len(kinds) == 1

    def infer(self) -> RankProgram:
        plan = self.plan(short=False).replace(precision=precision_of(self.program))
        return partition(self.program, plan)

    def plan(self, *, short: bool = True) -> Plan:
        program = self.program

        def patterns(pins: Mapping[str, T], names: Iterable[str]) -> dict[str, T]:
            if short and pins:
                return compress(pins, names)
            return {escape(name): pin for name, pin in pins.items()}

        def by_name(pins: Mapping[Value, Layout], among: Iterable[Value]) -> dict[str, Layout]:
            named = {value.name: layout for value, layout in pins.items()}
            return patterns(named, (name for v in among for name in (v.name, *v.other_names)))

        def by_module(ports: ModulePins) -> dict[str, Pins[str, Layout]]:
            # Always short: inference copies layers only where one pattern pins them all.
            named = {name: Pins(pins) for name, pins in ports.items()}
            return compress(named, self.facts.modules) if named else {}

        params, stored = program.params.values(), [v for v in program.sources if v.is_stored]
        inputs = {name: self.inputs[v] for name, v in program.inputs.items() if v in self.inputs}
        return Plan(
            self.mesh,
            inputs=patterns(inputs, program.inputs),
            outputs=patterns(self.outputs, program.outputs),
            params=by_name(self.params, stored),
            params_used=by_name(self.params_used, stored),
            grads=by_name(self.grads, params),
            optimizer=by_name(self.optimizer, params),
            module_inputs=by_module(self.module_inputs),
            module_outputs=by_module(self.module_outputs),
            values=by_name(self.values, self.facts.values.values()),
            implementations=self.implementations,
        )


def without_axis(layout: Layout, axis: Axis) -> Layout:
    dims = tuple(tidy(term for term in split if term != axis) for split in layout.dims)
    return Layout(layout.mesh, dims, tuple(each for each in layout.partials if each[0] != axis))


def _port(ports: Mapping[str, Value], value: Value) -> str:
    return next(name for name, each in ports.items() if each is value)
