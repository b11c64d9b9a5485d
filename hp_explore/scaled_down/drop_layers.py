"""Dropping repeated layers from a scaled-down model. Those that stay keep their names."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any

from torch import nn

from hp_explore.graph.arguments import fill
from hp_explore.graph.program import Operand, Program, Region, Value
from hp_explore.graph.pytree import ATOMS, substitute
from hp_explore.graph.repeats import numbered_modules, relative_name, repeats_of
from hp_explore.graph.torch_private import tensor_leaves, tree_leaves


class LeftOut(nn.Module):
    """Replaces a layer, and returns the inputs that the layer would have updated."""

    def __init__(self, layer: nn.Module, result: Any) -> None:
        super().__init__()
        # A model may ask a layer for its number or its kind.
        vars(self).update({name: item for name, item in vars(layer).items() if type(item) in ATOMS})
        self._result = result

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return fill(self._result, tensor_leaves((args, kwargs)))


def spare_layers(program: Program, treatment: Callable[[str], Hashable]) -> dict[str, Any]:
    """The layers that an earlier one can represent, and what each is to return instead.

    `treatment(name)` is equal for layers that a plan treats alike. The last layer stays, as does
    one that the plan treats differently from the layer before it.
    """
    following = {
        region: after
        for regions in numbered_modules(program).values()
        for region, after in itertools.pairwise(regions)
    }
    spare: dict[str, Any] = {}
    for repeat in repeats_of(program):
        if any(relative_name(repeat.container, name) is not None for name in spare):
            continue
        for before, region in itertools.pairwise(repeat.regions[:-1]):
            result = _passed_on(region, following[region])
            if result is not None and treatment(region.name) == treatment(before.name):
                spare[region.name] = result
    return spare


def leave_out(model: nn.Module, spare: dict[str, Any]) -> None:
    for name, result in spare.items():
        model.set_submodule(name, LeftOut(model.get_submodule(name), result))


def _passed_on(region: Region, after: Region) -> Any:
    """The region's result in terms of its own inputs; None if it is not a link in a chain."""
    places = {name: place for place, name in enumerate(region.inputs)}
    carried = {
        value: Operand((), value.type.dtype, index=places[name])
        for name, value in (*after.inputs.items(), *region.inputs.items())
        if name in places and region.inputs[name].type == value.type
    }
    leaves = tree_leaves(region.result)
    is_plain = isinstance(region.result, Value) or type(region.result) in (tuple, list, dict)
    is_link = all(leaf is None or (type(leaf) is Value and leaf in carried) for leaf in leaves)
    return substitute(region.result, carried.get) if is_plain and is_link else None
