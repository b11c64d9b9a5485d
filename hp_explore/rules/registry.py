"""Finds the rule of an operator: the plan's, the user's, or the built-in one."""

import functools
import importlib
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hp_explore.errors import warn_of_bug
from hp_explore.graph.op_names import function_class, is_users_operator
from hp_explore.graph.program import Op, Operand
from hp_explore.graph.torch_private import tree_leaves
from hp_explore.rules import kernels
from hp_explore.rules.binding import Bound, NoRule
from hp_explore.rules.derived import derived_rule
from hp_explore.rules.dims import is_tensor
from hp_explore.rules.per_rank import LocalCall
from hp_explore.rules.rule import Rule, gather_everything

Family = Callable[[Bound], Rule]
Key = str | Callable[..., Any]  # A plain function stands for itself, as lambdas share one name.

# The modules of `rules.families`, in the manual's order.
FAMILY_TITLES = {
    "elementwise": "Element by element",
    "products": "Products",
    "attention": "Attention",
    "recurrent": "Recurrent layers",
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
    "whole": "Unsharded operands only",
}
_READ_AND_WRITTEN = frozenset({"input", "self", "tensor", "weight", "running_mean", "running_var"})
_built_in: dict[str, Family] = {}
_registered: dict[Key, Family] = {}


def rule(*names: str) -> Callable[[Family], Family]:
    """Gives the operators of these names, which may be joined by spaces, the decorated rule."""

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


def set_rule(key: Key, family: Family | None) -> None:
    """Uses a user's rule from now on; None stops that."""
    if family is None:
        _registered.pop(key, None)
    else:
        _registered[key] = family
    rule_for.cache_clear()


def registered() -> tuple[tuple[Key, Family], ...]:
    """The users' rules. Whatever is derived from rules is stale once this changes."""
    return tuple(_registered.items())


def users_rule(op: Op) -> Family | None:
    """The plan's rule (see `from_plans`), or else the registered one."""
    return getattr(op, "plans_rule", None) or _registered.get(op.fn) or _registered.get(op.name)


@functools.lru_cache(maxsize=8192)
def rule_for(op: Op) -> Rule:
    if (family := users_rule(op)) and op.results:
        return _derive(op, family)
    built_in()  # Outside the `try`, which must not hide a family that fails to load.
    try:
        return built_in_rule(op)
    except Exception as error:
        warn_of_bug(f"The rule of {op.name} raised, so its operands are gathered.", error)
        raised = f"{type(error).__name__}: {error!s:.120}"
        return gather_everything(op, f"has a rule that fails with a bug in hp_explore ({raised})")


def built_in_rule(op: Op) -> Rule:
    family = built_in().get(op.name)
    if op.results and function_class(op.fn):
        return derived_rule(op, rule_for)
    made = _derive(op, family) if family and op.results else gather_everything(op)
    return _reading_nothing(op) if _gathers_for_nothing(made) else made


def _gathers_for_nothing(made: Rule) -> bool:
    op = made.op
    if len(op.results) != 1 or op.results[0].numel or not op.operands or is_users_operator(op.name):
        return False
    return not (made.known or op.mutates or op.random or op.shapes_depend_on_data)


def _reading_nothing(op: Op) -> Rule:
    """The rule of a call whose result is empty, and so needs no operand's elements."""
    (result,), first = op.results, op.operands[0]
    local = LocalCall(kernels.empty_result, (first, result.shape, result.dtype))
    made = replace(gather_everything(op), because="its result has no elements", known=True)
    return made.reading_only_shape_of(*op.operands).adapted(lambda splits: local)


def _derive(op: Op, family: Family) -> Rule:
    try:
        if op.kwargs and not is_users_operator(op.name) and (outs := _outs(op)):
            return _into(op, outs, family)
        return family(Bound(op))
    except NoRule as reason:
        return gather_everything(op, f"has no rule for this form of the call ({reason})")


def _outs(op: Op) -> dict[str, list[Operand]]:
    """The keyword arguments that only receive results: `out`, or aten's `values` and `indices`."""
    written = [name for name in op.kwargs if name not in _READ_AND_WRITTEN] if op.mutates else ()
    outs = {name: tree_leaves(op.kwargs.get(name)) for name in dict.fromkeys([*written, "out"])}
    return {
        name: leaves
        for name, leaves in outs.items()
        if any(is_tensor(leaf) and (name == "out" or leaf.index in op.mutates) for leaf in leaves)
    }


def _into(op: Op, outs: dict[str, list[Operand]], family: Family) -> Rule:
    """The rule of the same call without `out=`. Each `out` is split like its result."""
    targets = tuple(itertools.chain(*outs.values()))
    if targets != op.operands[-len(op.results) :] or len(op.mutates) != len(targets):
        raise NoRule("a tensor argument after `out`, or an `out` that torch does not write")
    kwargs = {name: value for name, value in op.kwargs.items() if name not in outs}
    made = family(Bound(replace(op, kwargs=kwargs, operands=op.operands[: -len(targets)])))
    pairs = zip(targets, op.results, strict=True)
    if made.adapt or any(target.shape != result.shape for target, result in pairs):
        raise NoRule("the local call differs, or `out` is resized")
    operands = made.operands + made.results
    made = replace(made, op=op, operands=operands, expansion=None, implementations=())
    return made.reading_only_shape_of(*targets)
