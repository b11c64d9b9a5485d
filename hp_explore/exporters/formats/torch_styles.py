"""Hooks as the styles of `parallelize_module`."""

import dataclasses
from collections import Counter
from collections.abc import Iterator

from hp_explore.codegen.emit.expressions import RawSource, literal
from hp_explore.errors import LayoutError
from hp_explore.exporters.hooks.check import HookedModel
from hp_explore.exporters.hooks.extract import Hook, HookLayouts, direct_inputs, direct_outputs
from hp_explore.exporters.hooks.parallel_modules import (
    ModuleKind,
    is_within,
    own_calls,
    own_parameters,
    stored,
)
from hp_explore.exporters.multiline import spread
from hp_explore.exporters.refusal import refuse
from hp_explore.graph.program import Call, Region, Value
from hp_explore.graph.walk import readers
from hp_explore.graph.wording import module_words, value_words
from hp_explore.layout import Layout
from hp_explore.layout.peers import axis_names

# A style's class and its keyword arguments.
Style = tuple[str, dict[str, object]]

_REPLICATE, _LAST = RawSource("Replicate()"), RawSource("Shard(-1)")
# The class, and the placements that it assumes for the input and the output.
_PARALLEL = {
    ModuleKind.COLUMNS: ("ColwiseParallel", _REPLICATE, _LAST),
    ModuleKind.FEATURES: ("ColwiseParallel", _REPLICATE, _LAST),
    ModuleKind.ROWS: ("RowwiseParallel", _LAST, _REPLICATE),
    ModuleKind.VOCABULARY: ("RowwiseParallel", _LAST, _REPLICATE),
}
# What norms are made of. On these, DTensor keeps its input's placements, in every version.
_NORM_OPERATORS = frozenset(
    {"layer_norm", "rms_norm", "mean", "var", "pow", "square", "sqrt", "rsqrt", "add", "sub", "mul"}
    | {"div", "to", "float", "type", "type_as", "contiguous"}
)


class Styles:
    """The styles by module name, applied in this order: `inputs`, `weights`, `outputs`."""

    def __init__(self, hooked: HookedModel) -> None:
        self.inputs: dict[str, Style] = {}
        self.weights: dict[str, Style] = {}
        self.outputs: dict[str, Style] = {}
        self._hooked, self._readers = hooked, readers(hooked.rank_program.program)
        # The hooks as the model's own code sees them: a DTensor shows its unsharded shape.
        self._seen = dict(hooked.hooks)
        self._unwrapped: dict[Region, str] = {}
        self._reduced_once: set[Value] = set()
        reasons = []
        for region, hook in hooked.hooks.items():
            try:
                self._add(region, hook)
            except LayoutError as error:
                reasons.append(f"{module_words(region.name)}: {error}")
        refuse(hooked.title, [*reasons, *self._reduced_for_each_reader()])
        dataclasses.replace(hooked, hooks=self._seen).validate()

    def _add(self, region: Region, hook: Hook) -> None:
        if hook.kind in _PARALLEL:
            self.weights[region.name] = self._parallel(region, hook)
            return
        if hook.kind is ModuleKind.SHARED:
            self.weights[region.name] = _shared(region, hook)
        resharded = {name: port for name, port in hook.inputs.items() if port.reshards}
        if region in self._unwrapped:
            name = self._unwrapped[region]
            resharded[name] = hook.inputs[name]
        shared = {name: hook.inputs[name] for name in self._shared_inputs(region, hook)}
        if resharded or shared:
            keeps = resharded.keys() <= shared.keys()
            self.inputs[region.name] = _prepare_input(region, shared if keeps else resharded, keeps)
            self._reduced_once.update(region.inputs[name] for name in shared if keeps)
        if resharded := {name: port for name, port in hook.outputs.items() if port.reshards}:
            self.outputs[region.name] = _prepare_output(region, resharded)

    def _reduced_for_each_reader(self) -> Iterator[str]:
        """The plan all-reduces the gradient of a shared input once, and each style would."""
        columns = (x for x, hook in self._hooked.hooks.items() if hook.kind is ModuleKind.COLUMNS)
        read = Counter(value for region in columns for value in region.inputs.values())
        for value, count in read.items():
            if count > 1 and value.type.requires_grad and value not in self._reduced_once:
                yield f"{count} column-parallel layers read {value_words(value)}."

    def _parallel(self, region: Region, hook: Hook) -> Style:
        assert hook.kind is not None
        name, takes, gives = _PARALLEL[hook.kind]
        for value in own_parameters(region):
            _placement(stored(self._hooked.rank_program, value, self._hooked.axes))
        port, output = next(iter(hook.inputs.values()), None), hook.outputs["0"]
        computes_on = _LAST if hook.kind is ModuleKind.ROWS else _REPLICATE
        if port and _placement(port.wanted) != computes_on:
            raise LayoutError(f"{name} cannot compute on an input that is {port.wanted}.")
        options: dict[str, object] = {}
        if (given := _placement(port.given) if port else _REPLICATE) != takes:
            options["input_layouts"] = given
        if (wanted := _placement(output.wanted)) != gives:
            options["output_layouts"] = wanted
        is_sharded_lookup = hook.kind is ModuleKind.VOCABULARY and output.wanted.axes
        if is_sharded_lookup and self._keep_dtensor(region, output):
            options["use_local_output"] = False
        return name, options

    def _keep_dtensor(self, region: Region, port: HookLayouts) -> bool:
        """Keeps a sharded embedding a DTensor up to its readers, if that can be done.

        The code in between then makes positions and masks for the unsharded sequence.
        """
        value = region.result
        if region.parent is None or any(value in x.operands for x in own_calls(region.parent)):
            return False
        takers = {
            sibling: name
            for sibling in region.parent.nodes
            if isinstance(sibling, Region) and self._reads_in(sibling, value)
            for name in self._seen[sibling].inputs
            if sibling.inputs[name] is value and self._seen[sibling].kind is None
        }
        read = sum(len(self._reads_in(taker, value)) for taker in takers)
        if read < len(self._readers.get(value, ())) or value in region.parent.outputs.values():
            return False
        replicated = Layout.replicated(port.given.mesh, port.given.ndim)
        outputs = {"0": HookLayouts(port.given, replicated)}
        self._seen[region] = dataclasses.replace(self._seen[region], outputs=outputs)
        for taker, name in takers.items():
            hook = self._seen[taker]
            seen = hook.inputs | {name: HookLayouts(replicated, hook.inputs[name].wanted)}
            self._seen[taker] = dataclasses.replace(hook, inputs=seen)
        self._unwrapped |= takers
        return True

    def _reads_in(self, region: Region, value: Value) -> list[Call]:
        return [call for call in self._readers.get(value, ()) if is_within(call.region, [region])]

    def _shared_inputs(self, region: Region, hook: Hook) -> Iterator[str]:
        """The inputs that only this module's column-parallel Linears read.

        Passed to them as one DTensor, each has its gradient all-reduced once.
        """
        for name, port in hook.inputs.items() if hook.kind is None else ():
            value, hooks = region.inputs[name], self._hooked.hooks
            users = {call.region for call in self._reads_in(region, value)}
            columns = all(u.parent is region and hooks[u].kind is ModuleKind.COLUMNS for u in users)
            worth_it = len(users) > 1 or (users and port.reshards)
            if columns and worth_it and value.type.requires_grad and not port.wanted.axes:
                yield name


def _placement(layout: Layout) -> RawSource:
    if layout.partials:
        raise LayoutError(f"A tensor is left as {layout}, but only RowwiseParallel reduces.")
    dims = [dim for dim, names in enumerate(axis_names(layout, "DTensor")) if names]
    if not dims:
        return _REPLICATE
    return _LAST if dims[0] == layout.ndim - 1 else RawSource(f"Shard({dims[0]})")


def _shared(region: Region, hook: Hook) -> Style:
    port, output = next(iter(hook.inputs.values()), None), hook.outputs.get("0")
    is_norm = all(call.op.name in _NORM_OPERATORS for call in own_calls(region))
    trains = all(value.type.requires_grad for value in own_parameters(region))
    if not (port and output and is_norm and trains) or port.wanted != output.given:
        raise LayoutError(
            "Its replicated weights meet sharded data, and SequenceParallel reduces such gradients "
            "only for a norm that is trained."
        )
    if _placement(port.wanted) == _REPLICATE or port.wanted.dims[-1]:
        raise LayoutError(f"SequenceParallel cannot compute on an input that is {port.wanted}.")
    dim = next(dim for dim, split in enumerate(port.wanted.dims) if split)
    return "SequenceParallel", {"sequence_dim": dim, "use_local_output": True}


def _prepare_input(region: Region, ports: dict[str, HookLayouts], keeps: bool) -> Style:
    places = {place: ports[name] for name, place in direct_inputs(region).items() if name in ports}
    options: dict[str, object] = {}
    for end, prefix in enumerate(("", "desired_")):
        placed = {place: _placement(port[end]) for place, port in places.items()}
        if any(isinstance(place, int) for place in placed):
            options[f"{prefix}input_layouts"] = tuple(map(placed.get, range(len(region.args))))
        if keywords := {place: each for place, each in placed.items() if isinstance(place, str)}:
            options[f"{prefix}input_kwarg_layouts"] = keywords
    return "PrepareModuleInput", options | {"use_local_output": not keeps}


def _prepare_output(region: Region, ports: dict[str, HookLayouts]) -> Style:
    count = len(region.result) if isinstance(region.result, tuple) else 1
    places = {index: ports[name] for name, index in direct_outputs(region).items() if name in ports}
    given, wanted = (
        tuple(_placement(places[n][end]) if n in places else None for n in range(count))
        for end in range(2)
    )
    return "PrepareModuleOutput", {"output_layouts": given, "desired_output_layouts": wanted}


def style_code(key: str, style: Style) -> RawSource:
    """The value of a dict's entry, on its key's line where that fits."""
    name, options = style
    arguments = [f"{keyword}={literal(value)}" for keyword, value in options.items()]
    call = f"{name}({', '.join(arguments)})"
    fits = len(f"    {literal(key)}: {call},") <= 100
    return RawSource(call if fits else spread(f"{name}(", arguments, ")", indent="    "))
