"""A program's modules by name, with repeated layers together. It depends on no plan."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

from hp_explore.graph.analysis_cache import cached_analysis
from hp_explore.graph.program import Program, Region, Value
from hp_explore.graph.repeats import repeats_of
from hp_explore.inference.analysis.program_facts import facts_of


@dataclass(eq=False)
class Module:
    """A module. `region` is its first call, and `repeats` its like siblings, with itself."""

    name: str
    region: Region
    calls: int = 1
    parent: Module | None = None
    children: list[Module] = field(default_factory=list)
    repeats: tuple[Module, ...] = ()
    params: dict[str, Value] = field(default_factory=dict)  # Its own, by their names within it.

    @property
    def kind(self) -> str:
        callee = self.region.callee
        return getattr(callee, "__name__", type(callee).__name__)

    @property
    def label(self) -> str:
        """Its name within its parent."""
        return self.name[len(self.parent.name) :].removeprefix(".") if self.parent else self.kind

    @functools.cached_property
    def folded_label(self) -> str:
        """`layers.*`, or `layers.{1…5}` where other layers are not like these."""
        if len(self.repeats) < 2 or self.parent is None:
            return self.label
        stem, dot, _ = self.label.rpartition(".")
        numbered = sum(child.label.rpartition(".")[0] == stem for child in self.parent.children)
        if numbered == len(self.repeats):
            return f"{stem}{dot}*"
        ends = [module.label.rpartition(".")[2] for module in self.repeats]
        return f"{stem}{dot}{{{','.join(ends) if len(ends) < 4 else f'{ends[0]}…{ends[-1]}'}}}"

    def lineage(self) -> Iterator[Module]:
        """Itself, and then the modules around it up to the root."""
        module: Module | None = self
        while module:
            yield module
            module = module.parent


class ModuleIndex:
    def __init__(self, program: Program) -> None:
        self.root = Module("", program.root)
        self.by_name = {"": self.root}
        self._alike: dict[Module, tuple[Module, ...]] = {}
        for name, regions in facts_of(program).modules.items():
            self.by_name.setdefault(name, Module(name, regions[0], len(regions)))
        for module in self.by_name.values():
            module.repeats = (module,)
            if module is not self.root:
                module.parent = self.owner(module.name.rpartition(".")[0])
                module.parent.children.append(module)
        for repeat in repeats_of(program):
            alike = tuple(dict.fromkeys(self.by_name[region.name] for region in repeat.regions))
            if all(m.parent is alike[0].parent and len(m.repeats) == 1 for m in alike):
                for module in alike:
                    module.repeats = alike
        for value in program.params.values():
            for name in (value.name, *value.other_names):
                owner = self.owner(name.rpartition(".")[0])
                owner.params[name[len(owner.name) :].removeprefix(".")] = value

    def owner(self, name: str) -> Module:
        """The module of this name, or else the nearest around a parameter or value of it."""
        while name not in self.by_name:
            name = name[: max(name.rfind("."), name.rfind(":"), 0)]
        return self.by_name[name]

    def counterparts(self, name: str) -> list[str]:
        """That module, parameter or value in every repeat of the layers around it."""
        owner = self.owner(name)
        tails = [name[len(owner.name) :]]
        for module in owner.lineage():
            start = len(module.parent.name) if module.parent else 0
            tails = [repeat.name[start:] + tail for repeat in module.repeats for tail in tails]
        return tails

    def alike(self, module: Module) -> tuple[Module, ...]:
        """A module's counterparts, as modules."""
        if module not in self._alike:
            found = map(self.by_name.get, self.counterparts(module.name))
            self._alike[module] = tuple(filter(None, found))
        return self._alike[module]

    def folded_name(self, name: str) -> str:
        """One name for all counterparts: `model.layers.*.mlp`."""
        owner = self.owner(name)
        labels = [module.folded_label for module in owner.lineage() if module.parent]
        return ".".join(reversed(labels)) + name[len(owner.name) :]


@cached_analysis
def modules_of(program: Program) -> ModuleIndex:
    return ModuleIndex(program)
