"""A model cut down to the first layers of its lists, which is far quicker to check at other sizes.

It stands for the entire model only if every later layer does what one of those does.
"""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple, cast

from torch import nn

from hp_explore.capture.record import record_like
from hp_explore.codegen.guards.other_sizes import steps_of
from hp_explore.codegen.modules.module_call import ModuleCall
from hp_explore.codegen.select import Selector
from hp_explore.codegen.validate.on_shards import copy_modules
from hp_explore.errors import ExploreError
from hp_explore.graph.program import StateRead
from hp_explore.graph.repeats import numbered_modules, relative_name
from hp_explore.graph.state_values import state_at, summary
from hp_explore.inference import partition

_LEAST_LEFT_OUT = 4  # Layers. For fewer, cutting the model down takes longer than it saves.
_NUMBER = re.compile(r"(?<!\w\[)\b[0-9]")  # But not the index in `self.layers[5]`.


class FirstLayers(NamedTuple):
    selector: Selector
    model: nn.Module  # The entire one.
    stand_ins: dict[str, str]  # For each layer that is left out, the name of one like it.
    texts: dict[str, str]  # For each forward of the entire model, that of this one.

    def edited(self, edit: Callable[[str], str], text: str) -> str:
        """A forward of the entire model, with what `edit` does to the lines of this one's."""
        own = self.texts.get(text, text)
        start, end = _inserted(own, text) or (0, 0)
        lines = edit(own).split("\n")
        return "\n".join([*lines[:start], *text.split("\n")[start:end], *lines[start:]])

    def in_every_layer(self, reads: Iterable[StateRead]) -> list[StateRead] | None:
        """The reads, and their like in the layers that were left out; None if a value differs."""
        found = list({(read.module, read.path): read for read in reads}.values())
        for read in [*found]:
            for layer, kept in self.stand_ins.items():
                if f"{read.module}.".startswith(f"{kept}."):
                    name = layer + read.module.removeprefix(kept)
                    if summary(state_at(self.model.get_submodule(name), read.path)) != read.value:
                        return None
                    found.append(dataclasses.replace(read, module=name))
        return found


def first_layers(selector: Selector) -> FirstLayers | None:
    ranks, model = selector.ranks, selector.calls.root.module
    if model is None or ranks.pipeline or ranks.plan.source_rules:
        return None
    copies, stand_ins = copy_modules(model, selector.calls.by_region), dict[str, str]()
    for layers, count, alike in _lists(selector, model):
        del cast(nn.ModuleList, copies[id(layers)])[count:]
        stand_ins |= alike
    if len(stand_ins) < _LEAST_LEFT_OUT:
        return None
    with contextlib.suppress(ExploreError):  # A pin may name a layer that is left out.
        program = record_like(ranks.program, copies[id(model)], *ranks.program.example)
        plan = ranks.plan.replace(model=None, recompute=())
        short = Selector(partition(program, plan), selector.namespace)
        own = {call.region.name: call for call in selector.calls}
        if all(_is_same(short, x, selector, own.get(x.region.name)) for x in short.calls):
            texts = {
                selector.rewrite(own[x.region.name]).text: short.rewrite(x).text
                for x in short.calls
            }
            return FirstLayers(short, model, stand_ins, texts)
    return None


def _lists(
    selector: Selector, model: nn.Module
) -> Iterator[tuple[nn.ModuleList, int, dict[str, str]]]:
    """Each outermost list of layers, how many hold every kind, and the others' stand-ins."""

    def kind(call: ModuleCall) -> Hashable:
        return selector.key(call), *map(kind, call.children)

    outer: list[str] = []
    for name, regions in numbered_modules(selector.ranks.program).items():
        layers, is_inner = model.get_submodule(name), any(relative_name(name, x) for x in outer)
        outer.append(name)
        if type(layers) is nn.ModuleList and not is_inner:
            calls = [selector.calls.by_region.get(region) for region in regions]
            if [call and call.module for call in calls] == [*layers]:
                kinds = [kind(call) for call in calls if call]
                firsts = [kinds.index(each) for each in kinds]
                later = range(count := max(firsts) + 1, len(layers))
                yield layers, count, {regions[at].name: regions[firsts[at]].name for at in later}


def _inserted(short: str, whole: str) -> tuple[int, int] | None:
    """The run of lines that `whole` has besides, if that is all and none has a size in it."""
    ours, theirs = short.split("\n"), whole.split("\n")
    start = next(
        (n for n, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), len(ours)
    )
    end = start + len(theirs) - len(ours)
    has_number = any(_NUMBER.search(line.partition("#")[0]) for line in theirs[start:end])
    return None if has_number or end < start or ours[start:] != theirs[end:] else (start, end)


def _is_same(short: Selector, call: ModuleCall, whole: Selector, other: ModuleCall | None) -> bool:
    """Whether both have the same code and own steps, but for the calls of later layers."""

    def own_steps(each: ModuleCall) -> list[object]:
        items = zip((None, *each.items), steps_of(each), strict=True)
        return [step for item, step in items if not isinstance(item, ModuleCall)]

    return (
        other is not None
        and _inserted(short.rewrite(call).text, whole.rewrite(other).text) is not None
        and own_steps(call) == own_steps(other)
    )
