"""The tensors that stand around a module or call, as plain data."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from hp_explore.graph.program import Call, Program, Region, Value
from hp_explore.graph.wording import module_words, value_words
from hp_explore.inference.analysis.program_facts import facts_of
from hp_explore.inference.steps import Compute, Control, Enter, Leave, ShardedValue
from hp_explore.layout import Layout
from hp_explore.plan import Plan
from hp_explore.plan.patterns import matching
from hp_explore.views.layout.devices import Positions
from hp_explore.views.program.index import Focus, ProgramIndex

# A module shows the parameters of those inside it too, as long as they are this few.
MOST_PARAMETERS = 8


class PinSite(NamedTuple):
    """Where in a plan a tensor's layout is pinned. `port` is a module's input or output."""

    section: str
    name: str
    port: str = ""


@dataclass(frozen=True, slots=True)
class ShownTensor:
    """A tensor on screen. `site` is None where no pin sets this very layout."""

    name: str
    role: str
    local: ShardedValue
    layout: Layout
    site: PinSite | None
    stages: tuple[int, ...] = ()
    on: Positions = ()  # The devices of the first of `stages`.

    @property
    def value(self) -> Value:
        return self.local.value

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.type.shape


def shown(
    index: ProgramIndex, name: str, role: str, local: ShardedValue, site: PinSite | None = None
) -> ShownTensor:
    source, pipeline = index.rank_program.sources.get(local.value), index.rank_program.pipeline
    stages = (local.stage,) if local.stage is not None else source.stages if source else ()
    if pipeline is None or not stages:
        return ShownTensor(name, role, local, local.layout, site)
    on = ((pipeline, stages[0] % pipeline.size),)
    return ShownTensor(name, role, local, local.layout, site, stages, on)


def tensors_around(
    index: ProgramIndex, focus: Focus, phase: str = "forward"
) -> tuple[list[ShownTensor], list[ShownTensor]]:
    """The inputs and results of a module or call; in the backward phase, their gradients."""
    before, after = _of_call(index, focus) if isinstance(focus, Call) else _of_region(index, focus)
    if phase == "forward":
        return before, after
    return _gradients(index, before), _gradients(index, after)


def _of_region(index: ProgramIndex, region: Region) -> tuple[list[ShownTensor], list[ShownTensor]]:
    sources = index.rank_program.sources
    if region.parent is None:
        inputs = {name: sources[value].local for name, value in region.inputs.items()}
        outputs = dict(zip(region.outputs, index.rank_program.outputs, strict=True))
        into = [PinSite("inputs", name) for name in inputs]
        out_of = [PinSite("outputs", name) for name in outputs]
    else:
        steps = index.steps_of(region)
        enter, leave = steps[0], steps[-1]
        assert isinstance(enter, Enter) and isinstance(leave, Leave)
        inputs = {n: index.local_of(v, enter.layouts[n], region) for n, v in region.inputs.items()}
        outputs = {
            n: index.local_of(v, leave.layouts[n], region) for n, v in region.outputs.items()
        }
        into = [PinSite("module_inputs", region.name, name) for name in inputs]
        out_of = [PinSite("module_outputs", region.name, name) for name in outputs]
    before = [
        shown(index, name, "input", local, site)
        for (name, local), site in zip(inputs.items(), into, strict=True)
    ]
    before += [
        shown(index, name, "parameter", sources[value].local, PinSite("params", value.name))
        for name, value in _parameters(index.program, region).items()
    ]
    after = [
        shown(index, result_name(name, len(outputs)), "result", local, site)
        for (name, local), site in zip(outputs.items(), out_of, strict=True)
    ]
    return before, after


def result_name(name: str, count: int) -> str:
    return name if not name.isdigit() else "result" if count == 1 else f"result {name}"


def _parameters(program: Program, region: Region) -> dict[str, Value]:
    prefix = f"{region.name}." if region.name else ""
    inside = {
        name.removeprefix(prefix): value
        for value in program.params.values()
        for name in (value.name, *value.other_names)
        if name.startswith(prefix)
    }
    if len(inside) <= MOST_PARAMETERS:
        return inside
    return {name: value for name, value in inside.items() if "." not in name}


def short_name(value: Value, region: Region) -> str:
    """A label for a value within `region`: `weight`, `result of relu` or `output of up`."""
    words, prefix = value_words(value).removeprefix("the "), f"{region.name}."
    if words == value.name:
        return words.removeprefix(prefix)
    module = value.name.rpartition(":")[0]
    if module == region.name:
        return "output" if words.startswith("output") else words.partition(" in ")[0]
    start, named, _ = words.rpartition(module_words(module))
    return start + module_words(module.removeprefix(prefix)) if named else words


def gradient_name(name: str) -> str:
    return f"gradient of {name}" if " " in name else f"{name}.grad"


def _of_call(index: ProgramIndex, call: Call) -> tuple[list[ShownTensor], list[ShownTensor]]:
    steps = [step for step in index.steps_of(call) if isinstance(step, Compute | Control)]
    used = {local.value: local for step in reversed(steps) for local in step.operands}
    made = {local.value: local for step in steps for local in step.results}
    before = [
        shown(
            index,
            short_name(v, call.region),
            "as used",
            used[v],
            PinSite("params_used", v.name) if v.kind == "param" else None,
        )
        for v in dict.fromkeys(call.operands)
        if v in used
    ]
    after = []
    for value in filter(made.__contains__, call.results):
        site = PinSite("values", value.name)
        pin = pin_at(index.plan, index.program, site)
        local = index.local_of(value, pin, call.region) if pin else made[value]
        after.append(shown(index, short_name(value, call.region), "result", local, site))
    return before, after


def _gradients(index: ProgramIndex, tensors: list[ShownTensor]) -> list[ShownTensor]:
    found = []
    for tensor in tensors:
        source = index.rank_program.sources.get(tensor.value)
        stored = (
            source is not None
            and tensor.site is not None
            and tensor.site.section in ("inputs", "params")
        )
        layout = source.grad if source and stored else tensor.local.grad
        site = (
            PinSite("grads", tensor.value.name) if stored and tensor.value.kind == "param" else None
        )
        if layout is not None:
            found.append(
                replace(
                    tensor,
                    name=gradient_name(tensor.name),
                    role="gradient",
                    layout=layout,
                    site=site,
                )
            )
    return found


def names_of(program: Program, site: PinSite) -> tuple[str, ...]:
    """Every name under which a plan may pin this site: a tied weight has several."""
    tied = program.params.get(site.name) if site.section in PARAMETER_SECTIONS else None
    return (site.name, *(tied.other_names if tied else ()))


PARAMETER_SECTIONS = ("params", "params_used", "grads", "optimizer")


def port_keys(program: Program, site: PinSite) -> tuple[str | int, ...]:
    """The keys under which a plan may pin a module's port: its name, and its position."""
    for region in facts_of(program).modules.get(site.name, ()):
        ports = list(region.inputs if site.section == "module_inputs" else region.outputs)
        if site.port in ports:
            position = ports.index(site.port)
            return (int(site.port),) if site.port.isdigit() else (site.port, position)
    return (site.port,)


def pin_at(plan: Plan, program: Program, site: PinSite) -> Layout | None:
    """The layout that the plan pins at `site`, if any."""
    pins = getattr(plan, site.section)
    if isinstance(pins, tuple):
        position = list(getattr(program, site.section)).index(site.name)
        return pins[position] if position < len(pins) else None
    names = names_of(program, site)
    matches = [pin for pattern, pin in pins.items() if matching(pattern, names)]
    if site.port and matches:
        keys = port_keys(program, site)
        matches = [pin for ports in matches for key, pin in ports.items() if key in keys]
    return matches[-1] if matches else None
