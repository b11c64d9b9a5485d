"""The operators that have a rule, searchable, each with a small call to start from."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hp_explore.errors import LayoutError, suggest
from hp_explore.graph.op_names import op_name
from hp_explore.graph.properties import AS_FUNCTIONS
from hp_explore.graph.pytree import substitute
from hp_explore.graph.rewrites import count_each, index_each_row
from hp_explore.graph.torch_private import is_removed
from hp_explore.rules.example_calls import ARGUMENTS, ONE_MATRIX, Made
from hp_explore.rules.registry import FAMILY_TITLES, Family, built_in

_PACKAGES = ("linalg", "fft", "special")
_IN_FULL = {"F": "torch.nn.functional", "Tensor": "torch.Tensor"}
# torch.nn.functional has these too, but torch's own is the one that people know.
_BETTER_KNOWN = frozenset({"relu", "sigmoid", "tanh", "softmax", "log_softmax"})
_SPELT_OTHERWISE: dict[str, tuple[str, Callable[..., Any]]] = {
    "getitem": ("x[index]", operator.getitem),
    "setitem": ("x[index] = value", torch.Tensor.__setitem__),
    "index_each_row": ("x[arange(len(x)), index]", index_each_row),
    "count_each": ("bincount(choices, minlength)", count_each),
    "index": ("torch.ops.aten.index", torch.ops.aten.index),
    "unfold": ("Tensor.unfold", torch.Tensor.unfold),
    "rdiv": ("number / x", torch.Tensor.__rtruediv__),
    **{name: (f"Tensor.{name}", AS_FUNCTIONS[name]) for name in ("T", "mT", "H", "mH")},
}


class Operator(NamedTuple):
    name: str  # As calls have it in a program: "linalg_inv".
    title: str  # As a user writes it: "torch.linalg.inv".
    family: str
    description: str


class Example(NamedTuple):
    """The arguments of `trace`."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@functools.cache
def operators() -> list[Operator]:
    """Every operator with a built-in rule that this torch has, by name."""
    return [
        Operator(
            name,
            spelling[0],
            FAMILY_TITLES[family.__module__.rpartition(".")[2]],
            description_of(family),
        )
        for name, family in sorted(built_in().items())
        if (spelling := _spelling(name))
    ]


def description_of(family: Family) -> str:
    return " ".join((family.__doc__ or "").split())


def search_operators(text: str) -> list[Operator]:
    """The operators that mention every word of `text`, those with it in their name first."""
    words = text.lower().split()
    typed = "_".join(words)

    def rank(found: Operator) -> tuple[bool, ...]:
        name, title = found.name.lower(), found.title.lower()
        exact = typed in (name, title)
        return (not exact, ".aten." in title, not name.startswith(typed), typed not in title)

    def mentions(found: Operator) -> bool:
        said = " ".join(found).lower()
        return all(word in said for word in words)

    return sorted(filter(mentions, operators()), key=rank)


def example_of(name: str) -> Example:
    """A small call of the operator, with the same numbers every time."""
    spelling = _spelling(name) if name in built_in() else None
    if spelling is None:
        known = [found.name for found in operators()]
        raise LayoutError(f"No operator named {name!r:.80} has a rule.{suggest(name, known)}")
    generator = torch.Generator().manual_seed(0)
    args, kwargs = substitute(
        ARGUMENTS.get(name, ONE_MATRIX),
        lambda leaf: leaf.tensor(generator) if isinstance(leaf, Made) else leaf,
    )
    return Example(spelling[1], args, kwargs)


def written_as(name: str) -> str:
    """How code refers to the operator of this name, torch's or a user's."""
    if "::" in name:
        return f"torch.ops.{name.replace('::', '.')}"
    spelling = _spelling(name)
    if spelling is None:
        return name.rpartition(".")[2]
    prefix, _, attribute = spelling[0].rpartition(".")
    return f"{_IN_FULL.get(prefix, prefix)}.{attribute}"


def _spelling(name: str) -> tuple[str, Callable[..., Any]] | None:
    """The commonest way to call an operator."""
    if name in _SPELT_OTHERWISE:
        return _SPELT_OTHERWISE[name]
    if is_removed(name):
        return None
    package, _, rest = name.partition("_")
    places: list[tuple[str, Any, str]] = [
        ("F", None if name in _BETTER_KNOWN else torch.nn.functional, name),
        (f"torch.{package}", getattr(torch, package) if package in _PACKAGES else None, rest),
        ("torch", None if name.startswith("_") else torch, name),
        ("Tensor", torch.Tensor, name),
        ("Tensor", torch.Tensor, f"{name}_"),
        ("Tensor", torch.Tensor, f"__{name}__"),
        ("torch.ops.aten", torch.ops.aten, name),
    ]
    for prefix, owner, attribute in places:
        fn = getattr(owner, attribute, None)
        if callable(fn) and not isinstance(fn, type) and op_name(fn) == name:
            return f"{prefix}.{attribute}", fn
    return None
