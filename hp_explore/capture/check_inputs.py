"""Checking that other arguments differ from the traced ones only in their tensors' values."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from hp_explore.capture.calls.shape_prop import type_of
from hp_explore.capture.calls.sources import check_source, check_written_apart
from hp_explore.capture.entry import checked_arguments
from hp_explore.errors import TraceError, suggest
from hp_explore.graph.op_names import positional_names
from hp_explore.graph.program import Program, Value
from hp_explore.graph.pytree import ATOMS, entries

_AGAIN = "Pass what was traced, or trace again with these inputs."
_DEEPEST_OBJECT = 8


def bind_inputs(
    program: Program, args: Any, kwargs: Mapping[str, Any] | None
) -> dict[Value, torch.Tensor]:
    """The tensor for each of `program.inputs`. An argument may come by position or by name."""
    root = program.root
    fn = root.callee.forward if isinstance(root.callee, nn.Module) else root.callee
    traced = _by_name(fn, root.args, root.kwargs)
    given = _by_name(fn, *checked_arguments(args, kwargs))
    defaults = _defaults(fn)
    for name in [*given, *traced]:
        if name not in traced and name not in defaults:
            raise TraceError(
                f"{name} is given, and was not when {program.name} was traced."
                f"{suggest(name, traced.keys() - given.keys())} {_AGAIN}"
            )
        if name not in given and name not in defaults:
            raise TraceError(
                f"{name} is missing, and was {_shown(traced[name])} when traced. {_AGAIN}"
            )
    bound: dict[Value, torch.Tensor] = {}
    for name in traced | given:
        _match(name, (defaults | traced)[name], (defaults | given)[name], bound)
    check_written_apart(program.updates, bound)
    return {value: bound[value] for value in program.inputs.values()}


def _by_name(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    named = dict(zip(positional_names(fn, len(args)), args, strict=True))
    for name in named.keys() & kwargs.keys():
        raise TraceError(f"{name} is given twice, by position and by name.")
    return named | dict(kwargs)


def _defaults(fn: Any) -> dict[str, Any]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):  # torch's built-in functions have no signature.
        return {}
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def _match(path: str, traced: Any, given: Any, bound: dict[Value, torch.Tensor]) -> None:
    if isinstance(traced, Value):
        if not isinstance(given, torch.Tensor):
            raise _differs(path, traced, given)
        check_source(path, given)
        if (tuple(given.shape), given.dtype) != (traced.type.shape, traced.type.dtype):
            what = "shape" if tuple(given.shape) != traced.type.shape else "dtype"
            raise _differs(f"The {what} of {path} differs: it", traced, given)
        bound[traced] = given
        return
    was, now = _entries(traced), _entries(given)
    if was is None or now is None:
        if not _is_same_constant(traced, given, _DEEPEST_OBJECT):
            raise _differs(path, traced, given)
    elif type(traced) is not type(given) or list(was) != list(now):
        raise _differs(f"The structure of {path} differs: it", traced, given)
    else:
        for key in was:
            _match(f"{path}.{key}", was[key], now[key], bound)


def _entries(node: Any) -> dict[Any, Any] | None:
    found = entries(node)
    return None if found is None else found[0]


def _is_same_constant(traced: Any, given: Any, depth: int) -> bool:
    """Compare more strictly than `==`: 1, 1.0 and True give results of different dtypes."""
    if traced is given:
        return True
    if type(traced) is not type(given) or isinstance(traced, torch.Tensor | nn.Module):
        return False
    if type(traced) in ATOMS:
        return repr(traced) == repr(given)
    if hasattr(traced, "__array_interface__"):
        return bool(traced.dtype == given.dtype and traced.tolist() == given.tolist())
    was, now = _entries(traced), _entries(given)
    if was is None and hasattr(traced, "__dict__") and not callable(traced):
        was, now = vars(traced), vars(given)
    if not was or not now:
        return (traced == given) is True
    same = (_is_same_constant(was[key], now[key], depth - 1) for key in was)
    return depth > 0 and was.keys() == now.keys() and all(same)


def _differs(what: str, traced: Any, given: Any) -> TraceError:
    return TraceError(f"{what} is {_shown(given)}, and was {_shown(traced)} when traced. {_AGAIN}")


def _shown(item: Any) -> str:
    if isinstance(item, Value | torch.Tensor):
        return (item.type if isinstance(item, Value) else type_of(item)).text
    if isinstance(item, Mapping):
        return f"a {type(item).__name__} with keys {list(item)!r:.120}"
    if (children := _entries(item)) is not None:
        return f"a {type(item).__name__} of {len(children)}"
    return f"{item!r:.80}"
