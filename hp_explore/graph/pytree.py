"""Walking the arguments and results of calls.

A module's may be any pytree of torch's, or a dataclass: see `entries`. An operator's are plain
containers and slices, which `substitute` and `flat` walk without torch's registry of types.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from hp_explore.graph.torch_private import tree_children

ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None), torch.dtype, torch.device})
_PLAIN = (tuple, list, dict, slice)

Visit = Callable[[str, torch.Tensor], Any]


def entries(node: Any) -> tuple[dict[Any, Any], Callable[[list[Any]], Any]] | None:
    """A container's children by key, field or index, and a way to rebuild it; None for a leaf."""
    if (found := tree_children(node)) is None:
        return _fields(node) if _is_users_dataclass(node) else None
    children, rebuild = found
    keys: Iterable[Any] = getattr(node, "_fields", range(len(children)))
    if isinstance(node, Mapping) and len(node) == len(children):
        keys = node
    return dict(zip(keys, children, strict=True)), rebuild


def _is_users_dataclass(node: Any) -> bool:
    is_ours = type(node).__module__.startswith("hp_explore.")
    return dataclasses.is_dataclass(node) and not (is_ours or callable(node))


def _fields(node: Any) -> tuple[dict[Any, Any], Callable[[list[Any]], Any]]:
    names = [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
    before = {name: getattr(node, name) for name in names}

    def rebuild(children: list[Any]) -> Any:
        if all(new is old for new, old in zip(children, before.values(), strict=True)):
            return node
        rebuilt = copy.copy(node)
        for name, child in zip(names, children, strict=True):
            object.__setattr__(rebuilt, name, child)
        return rebuilt

    return before, rebuild


def map_named(tree: Any, path: str, visit: Visit, other: Callable[[Any], Any] | None = None) -> Any:
    """`tree` with `visit(dotted path, tensor)` for each tensor, and `other(leaf)` for objects."""
    if isinstance(tree, torch.Tensor):
        return visit(path or "0", tree)
    if type(tree) in ATOMS:
        return tree
    if (node := entries(tree)) is None:
        return other(tree) if other else tree
    children, rebuild = node
    prefix = f"{path}." if path else ""
    keyed = children.items()
    return rebuild([map_named(child, f"{prefix}{key}", visit, other) for key, child in keyed])


def map_arguments(
    names: Sequence[str],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    visit: Visit,
    other: Callable[[Any], Any] | None = None,
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """`map_named` over a call's arguments. `names` are those of the positional ones."""
    return (
        tuple(map_named(arg, name, visit, other) for name, arg in zip(names, args, strict=True)),
        {name: map_named(arg, name, visit, other) for name, arg in kwargs.items()},
    )


def map_only(tree: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """`tree` with `change(leaf)` for each leaf of that kind, in the tracer's order."""
    if isinstance(tree, kind):
        return change(tree)
    if (node := entries(tree)) is None:
        return tree
    children, rebuild = node
    return rebuild([map_only(child, kind, change) for child in children.values()])


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """The tensors of a module's arguments or result, in the tracer's order."""
    found: list[torch.Tensor] = []
    map_only(tree, torch.Tensor, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return found


def with_tensors(tree: Any, tensors: Iterable[Any]) -> Any:
    """`tree` with `tensors` in place of those that `tensors_in` gives."""
    given = iter(tensors)
    return map_only(tree, torch.Tensor, lambda _: next(given))


def substitute(tree: Any, fn: Callable[[Any], Any]) -> Any:
    """`tree` with `fn(leaf)` for each leaf, through tuples, lists, dicts and slices."""
    if not isinstance(tree, _PLAIN):
        return fn(tree)
    if isinstance(tree, tuple):
        items = [substitute(item, fn) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    if isinstance(tree, list):
        return [substitute(item, fn) for item in tree]
    if isinstance(tree, dict):
        return {key: substitute(item, fn) for key, item in tree.items()}
    return slice(*(substitute(end, fn) for end in (tree.start, tree.stop, tree.step)))


def flat(tree: Any) -> list[Any]:
    """The leaves that `substitute` visits, in its order."""
    leaves: list[Any] = []
    substitute(tree, leaves.append)
    return leaves


def unique(name: str, taken: Mapping[str, Any]) -> str:
    """`name`, or `name#1`, `name#2`, ... if that is taken."""
    candidate, count = name, 0
    while candidate in taken:
        count += 1
        candidate = f"{name}#{count}"
    return candidate
