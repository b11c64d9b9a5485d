"""The signature of a traced call, and the patterns that guards compare its arguments with."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from hp_explore.capture.record import is_operator
from hp_explore.codegen.emit.expressions import (
    RawSource,
    Refer,
    as_tuple,
    identifier,
    is_name,
    keywords,
    literal,
    unused,
)
from hp_explore.codegen.modules.containers import entries, is_plain, values_in
from hp_explore.codegen.modules.module_call import ModuleCall
from hp_explore.graph.op_names import positional_names
from hp_explore.graph.program import Region, Value
from hp_explore.graph.state_values import summary
from hp_explore.inference.steps import ShardedValue
from hp_explore.rules.per_rank import extent

Parameter = inspect.Parameter


def local_sizes(local: ShardedValue) -> list[Any]:
    """The shape of a shard, with an `Extent` where ranks differ."""
    return list(map(extent, local.value.type.shape, local.layout.dims))


def like(local: ShardedValue, refer: Refer, named: Mapping[int, str] | None = None) -> str:
    """The source of the runtime's `Like` for an input, naming each size that may vary."""
    kind, named = local.value.type, named or {}
    sizes = [literal(named.get(dim, size), refer) for dim, size in enumerate(local_sizes(local))]
    could_be_tracked = kind.dtype.is_floating_point or kind.dtype.is_complex
    untracked = ["grad=False"] if could_be_tracked and not kind.requires_grad else []
    return f"Like({', '.join([str(kind.dtype), *sizes, *untracked])})"


def pattern(tree: Any, tensor: Callable[[Value], str], refer: Refer) -> str:
    """The source of the pattern that a guard compares an argument with."""
    if isinstance(tree, Value):
        return tensor(tree)
    if isinstance(tree, Mapping):
        return literal({k: RawSource(pattern(v, tensor, refer)) for k, v in tree.items()}, refer)
    if isinstance(tree, tuple | list):
        return as_tuple([pattern(item, tensor, refer) for item in tree])
    if dataclasses.is_dataclass(tree) and values_in(tree):
        fields = {str(key): item for key, item in entries(tree) or ()}
        return pattern(fields, tensor, refer)
    if is_plain(tree) and not isinstance(tree, torch.device):
        return literal(tree, refer)
    own = {} if callable(tree) else getattr(tree, "__dict__", {})
    described = {name: literal(summary(item), refer) for name, item in own.items()}
    return f"Described({', '.join([literal(summary(tree), refer), *keywords(described)])})"


class ForwardSignature(NamedTuple):
    """The parameters of a module's forward, without `self`, and what each was given."""

    parameters: list[Parameter]
    given: dict[str, Any]

    def text(self, refer: Refer, *first: str) -> str:
        def shown(parameter: Parameter) -> Parameter:
            default = parameter.default
            if default is not Parameter.empty:
                default = RawSource(literal(default, refer) if is_plain(default) else "None")
            return Parameter(parameter.name, parameter.kind, default=default)

        listed = str(inspect.Signature([*map(shown, self.parameters)]))[1:-1]
        return ", ".join([*first, listed] if listed else first)


def signature_of(call: ModuleCall) -> ForwardSignature:
    return declared_signature(call) or _as_called(call.forward, call.region)


def declared_signature(call: ModuleCall) -> ForwardSignature | None:
    """The forward's own signature, or None if that does not take the traced arguments."""
    region = call.region
    if is_operator(region.callee):
        return None
    try:
        is_method = inspect.ismethod(forward := call.forward)
        found = _of_method(forward.__func__) if is_method else inspect.signature(forward)
        bound = found.bind(*region.args, **region.kwargs)
    except (TypeError, ValueError):  # A decorator or hook takes other arguments.
        return None
    return ForwardSignature(list(found.parameters.values()), dict(bound.arguments))


@functools.lru_cache(maxsize=256)
def _of_method(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(types.MethodType(function, object()))


def _as_called(function: Any, region: Region) -> ForwardSignature:
    given: dict[str, Any] = {}
    names = positional_names(function, len(region.args))
    for name, argument in zip(names, region.args, strict=True):
        given[unused(identifier(name), given, region.kwargs)] = argument
    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in given]
    for name, argument in region.kwargs.items():
        if is_name(name):
            fixed = is_plain(argument) and not isinstance(argument, list | dict | torch.device)
            default = argument if fixed else Parameter.empty
            parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default))
            given[name] = argument
    if others := {key: value for key, value in region.kwargs.items() if not is_name(key)}:
        parameters.append(Parameter(unused("others", given), Parameter.VAR_KEYWORD))
        given[parameters[-1].name] = others
    return ForwardSignature(parameters, given)
