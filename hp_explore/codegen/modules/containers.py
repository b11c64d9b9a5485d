"""The leaves of arguments and results, with the paths by which generated code reaches them.

Unlike `graph.pytree`, this opens only the containers that `[key]` or `.field` can index.
"""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from hp_explore.codegen.emit.expressions import Refer, Unprintable, literal
from hp_explore.graph import pytree
from hp_explore.graph.program import Operand, Value

_DEEPEST_STATE = 4
_LEAVES = pytree.ATOMS | {Value, Operand}


class Field(str):
    """A step of a path that is an attribute, not an index or key."""


Path = tuple[Any, ...]


def entries(tree: Any) -> list[tuple[Any, Any]] | None:
    """What a container holds, each with its index, key or field. None for anything else."""
    if type(tree) in _LEAVES:
        return None
    if isinstance(tree, tuple | list):
        return list(enumerate(tree))
    if isinstance(tree, Mapping):
        return list(tree.items())
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return [(Field(f.name), getattr(tree, f.name, None)) for f in dataclasses.fields(tree)]
    return None


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if (inside := entries(tree)) is None:
        yield path, tree
    for key, item in inside or ():
        yield from leaves(item, (*path, key))


def values_in(tree: Any) -> list[tuple[Path, Value]]:
    return [(path, leaf) for path, leaf in leaves(tree) if isinstance(leaf, Value)]


def path_text(path: Path, refer: Refer) -> str:
    parts = (f".{key}" if isinstance(key, Field) else f"[{literal(key, refer)}]" for key in path)
    return "".join(parts)


def is_plain(leaf: Any) -> bool:
    """Whether a value can be written as a literal."""
    try:
        literal(leaf)
    except Unprintable:
        return False
    return True


def holds_tensors(item: Any, depth: int = 0) -> bool:
    """Whether an object that the tracer did not look into, such as a cache, has tensors in it."""
    if isinstance(item, torch.Tensor | Value):
        return True
    if depth > _DEEPEST_STATE or callable(item) or inspect.ismodule(item):
        return False
    node = pytree.entries(item)
    inside = entries(item) or (node[0] if node else getattr(item, "__dict__", {})).items()
    return any(holds_tensors(each, depth + 1) for _, each in inside)
