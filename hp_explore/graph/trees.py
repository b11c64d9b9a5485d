"""The tensors inside arguments and results, by name and in pytree order."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from hp_explore.graph.torch_private import tree_children

ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None), torch.dtype, torch.device})

Visit = Callable[[str, torch.Tensor], Any]


def child_keys(node: Any, count: int) -> Sequence[Any]:
    """What the children of a container are called: keys, fields or indices."""
    if isinstance(node, Mapping) and len(node) == count:
        return list(node)
    return node._fields if hasattr(node, "_fields") else range(count)


def map_named(tree: Any, path: str, visit: Visit, other: Callable[[Any], Any] | None = None) -> Any:
    """`tree` with `visit(dotted path, tensor)` for each tensor, and `other(leaf)` for objects."""
    if isinstance(tree, torch.Tensor):
        return visit(path or "0", tree)
    if type(tree) in ATOMS:
        return tree
    if (node := tree_children(tree)) is None:
        return other(tree) if other else tree
    children, rebuild = node
    prefix = f"{path}." if path else ""
    keyed = zip(child_keys(tree, len(children)), children, strict=True)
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


def unique(name: str, taken: Mapping[str, Any]) -> str:
    """`name`, or `name#1`, `name#2`, ... if that is taken."""
    candidate, count = name, 0
    while candidate in taken:
        count += 1
        candidate = f"{name}#{count}"
    return candidate
