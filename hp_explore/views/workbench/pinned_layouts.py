"""Which layouts the plan pins, as against those that inference chose."""

from collections.abc import Iterator

from hp_explore.graph.program import Program, Value
from hp_explore.graph.wording import module_words, value_words
from hp_explore.inference.analysis.pins import resolve_pins
from hp_explore.inference.analysis.program_facts import facts_of
from hp_explore.layout import Layout
from hp_explore.views.program.index import ProgramIndex
from hp_explore.views.program.tensors import result_name


def pinned_words(program: Program, section: str, name: str) -> str:
    """A tensor that `PinnedLayouts.by_name` names, in words."""
    if section == "values":
        return value_words(facts_of(program).values[name])
    if section in ("module_inputs", "module_outputs"):
        module, _, port = name.rpartition(": ")
        return f"{section.removeprefix('module_')[:-1]} {port} of {module_words(module)}"
    return result_name(name, len(program.outputs)) if section == "outputs" else name


class PinnedLayouts:
    def __init__(self, index: ProgramIndex) -> None:
        self._outputs = index.program.outputs
        self._pins = resolve_pins(facts_of(index.program), index.plan)
        self._at_borders = {
            (value, pin.layout)
            for modules in (self._pins.entering, self._pins.leaving)
            for ports in modules.values()
            for value, pin in ports.items()
        } | {(self._outputs[name], pin.layout) for name, pin in self._pins.outputs.items()}

    def by_name(self) -> Iterator[tuple[str, str, Layout]]:
        """Each pinned tensor's section, name and layout, whatever pattern it is pinned by."""
        pins = self._pins
        for name, pin in pins.outputs.items():
            yield pin.section, name, pin.layout
        for section in (pins.stored, pins.used, pins.grads, pins.optimizer, pins.values):
            for value, pin in section.items():
                yield pin.section, value.name, pin.layout
        for modules, side in ((pins.entering, "inputs"), (pins.leaving, "outputs")):
            for region, ports in modules.items():
                for port, value in getattr(region, side).items():
                    if value in ports:
                        yield ports[value].section, f"{region.name}: {port}", ports[value].layout

    def holds(self, value: Value, layout: Layout, phase: str = "forward") -> bool:
        """Whether a pin asks for `value`, or backwards for its gradient, in just this layout."""
        pins = self._pins
        if phase != "forward":
            return value in pins.grads and pins.grads[value].layout == layout
        sections = (pins.stored, pins.used, pins.values)
        own = (section[value].layout for section in sections if value in section)
        return layout in own or (value, layout) in self._at_borders
