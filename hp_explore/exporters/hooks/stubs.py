"""A copy of a model in which hooks and parallel modules are stubs that only change shapes."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from hp_explore.codegen.validate.on_shards import copy_modules, local_shape
from hp_explore.exporters.hooks.extract import Hook, direct_inputs, direct_outputs
from hp_explore.graph.program import Region, Value
from hp_explore.graph.pytree import map_named, substitute
from hp_explore.inference import RankProgram
from hp_explore.inference.steps import Compute, steps_of_kind
from hp_explore.layout import Layout
from hp_explore.layout.split import longest

# What a library sets a module's integer attribute to on a rank, by the two names.
Attributes = Mapping[tuple[str, str], int]


class CollectiveStub(torch.autograd.Function):
    """The stub for a hook's collective."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        return tensor.new_empty(shape)


class ModuleStub(torch.autograd.Function):
    """The stub for a module that a parallel style runs."""

    @staticmethod
    def forward(ctx: Any, types: Any, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in types)


def with_stubs(
    rank_program: RankProgram, hooks: dict[Region, Hook], attributes: Attributes
) -> nn.Module:
    """A copy of the model, on the same weights, whose hooks change nothing but shapes."""
    model = rank_program.program.root.callee
    copies = copy_modules(model, hooks, deep=True)
    for (name, attribute), number in attributes.items():
        setattr(copies[id(model.get_submodule(name))], attribute, number)
    steps = steps_of_kind(Compute, rank_program.steps)
    made = {local.value: local_shape(local) for step in steps for local in step.results}
    calls: dict[int, list[Region]] = {}
    for region in hooks:
        calls.setdefault(id(region.callee), []).append(region)
    for key, regions in calls.items():
        if key in copies and (hooks[regions[0]].kind or hooks[regions[0]].reshards):
            module, turns = copies[key], itertools.cycle(regions)
            module.forward = functools.partial(_stub_forward, module.forward, turns, hooks, made)
    return copies[id(model)]


def _stub_forward(
    forward: Any,
    turns: Iterator[Region],
    hooks: dict[Region, Hook],
    made: dict[Value, tuple[int, ...]],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    region = next(turns)
    hook, given = hooks[region], dict(enumerate(args)) | kwargs
    for name, where in direct_inputs(region).items():
        if name in hook.inputs:
            given[where] = _resharded(given[where], region.inputs[name], *hook.inputs[name])
    args, kwargs = tuple(given[n] for n in range(len(args))), {key: given[key] for key in kwargs}
    if hook.kind:
        tensors: list[torch.Tensor] = []
        map_named((args, kwargs), "", lambda path, tensor: tensors.append(tensor))
        values = list(region.outputs.values())
        types = tuple((made.get(value, value.type.shape), value.type.dtype) for value in values)
        results = dict(zip(values, ModuleStub.apply(types, *tensors), strict=True))
        result = substitute(region.result, lambda v: results[v] if isinstance(v, Value) else v)
    else:
        result = forward(*args, **kwargs)
    lone = isinstance(region.result, Value)
    if not any(port.reshards for port in hook.outputs.values()):
        return result
    items = [result] if lone else list(result)
    for name, index in direct_outputs(region).items():
        if name in hook.outputs:
            items[index] = _resharded(items[index], region.outputs[name], *hook.outputs[name])
    return items[0] if lone else tuple(items)


def _resharded(tensor: torch.Tensor, value: Value, given: Layout, wanted: Layout) -> torch.Tensor:
    if given == wanted:
        return tensor
    dims = zip(tensor.shape, value.type.shape, given.dims, wanted.dims, strict=True)
    shape = tuple(now * longest(n, new) // max(longest(n, old), 1) for now, n, old, new in dims)
    return CollectiveStub.apply(tensor, shape)
