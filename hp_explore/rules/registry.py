"""Which rule an operator has."""

import functools
import importlib
from collections.abc import Callable

from hp_explore.graph.program import Op
from hp_explore.rules.binding import Bound, NoRule
from hp_explore.rules.rule import Rule, gather_everything

Family = Callable[[Bound], Rule]

# The modules of `rules.families`, in the manual's order.
FAMILY_TITLES = {
    "elementwise": "Element by element",
    "products": "Products",
    "attention": "Attention",
    "reductions": "Reductions",
    "along": "Along a dimension",
    "reshapes": "Reshapes and repeats",
    "transposes": "Transposes and diagonals",
    "joining": "Joining and splitting",
    "indexing": "Subscripts and slices",
    "lookups": "Lookups and scatters",
    "norms": "Normalisation",
    "losses": "Losses",
    "convolution": "Convolution and pooling",
    "batched": "Linear algebra",
    "factories": "Factories",
}
_built_in: dict[str, Family] = {}
_registered: dict[str, Family] = {}


def rule(*names: str) -> Callable[[Family], Family]:
    """Give the operators of these names, which may be joined by spaces, the decorated rule."""

    def add(family: Family) -> Family:
        for name in " ".join(names).split():
            if _built_in.setdefault(name, family) is not family:
                raise RuntimeError(f"{name} has two rules.")
        return family

    return add


@functools.cache
def built_in() -> dict[str, Family]:
    for module in FAMILY_TITLES:
        importlib.import_module(f"hp_explore.rules.families.{module}")
    return _built_in


def set_rule(name: str, family: Family | None) -> None:
    """Use a user's rule for `name` from now on, or stop using it."""
    if family is None:
        _registered.pop(name, None)
    else:
        _registered[name] = family
    rule_for.cache_clear()


def registered() -> tuple[tuple[str, Family], ...]:
    """The users' rules. Whatever is derived from rules is stale once this changes."""
    return tuple(_registered.items())


@functools.lru_cache(maxsize=8192)
def rule_for(op: Op) -> Rule:
    family = _registered.get(op.name) or built_in().get(op.name)
    # One generator cannot serve several shards, and `out` may be resized.
    unsupported = any(op.kwargs.get(name) is not None for name in ("out", "generator"))
    if family is None or unsupported or not op.results:
        return gather_everything(op)
    try:
        return family(Bound(op))
    except NoRule:
        return gather_everything(op)
