"""One name for all spellings of an operator, and names for a callable's arguments."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch

from hp_explore.graph.torch_private import TorchOperator, qualified_name, schemas

_ARITHMETIC = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "div": "div",
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "matmul": "matmul",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
_DUNDERS = {
    **_ARITHMETIC,
    **{f"i{symbol}": name for symbol, name in _ARITHMETIC.items()},
    **{f"r{symbol}": _ARITHMETIC[symbol] for symbol in ("add", "mul", "and", "or", "xor")},
    "rtruediv": "rdiv",
    "invert": "bitwise_not",
    "pos": "positive",
}
RESHAPES = frozenset(
    {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "_unsafe_view"}
    | {"squeeze", "unsqueeze", "atleast_1d", "atleast_2d", "atleast_3d", "alias"}
)
FLOAT_CASTS = frozenset({"to", "type", "type_as", "float", "double", "half", "bfloat16"})
CASTS = FLOAT_CASTS | {"int", "long"}
_OWN_PACKAGES = ("torch", "hp_explore")
# Functions that torch defines under another name than the one that users call.
_DEFINED_AS = {"_threshold": "threshold", "log_sigmoid": "logsigmoid"}


def function_class(fn: Any) -> type[torch.autograd.Function] | None:
    """The `autograd.Function` that `fn` is, or whose `apply` it is."""
    owner = fn if isinstance(fn, type) else getattr(fn, "__self__", None)
    return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else None


def op_name(fn: Any) -> str:
    """The name that calls of `fn` have in a program, and that rules are found by."""
    if owner := function_class(fn):
        return f"{owner.__module__}.{owner.__qualname__}"
    if isinstance(fn, torch.jit.ScriptFunction):
        return fn.qualified_name
    if inspect.isfunction(fn) and str(fn.__module__).partition(".")[0] not in _OWN_PACKAGES:
        return f"{fn.__module__}.{fn.__qualname__}"  # A user's `relu` is not torch's.
    if isinstance(fn, TorchOperator):
        namespace, _, name = qualified_name(fn).partition("::")
        if namespace != "aten":
            return f"{namespace}::{name}"
    else:
        name = getattr(fn, "__name__", type(fn).__name__)
    if name.startswith("__") and name.endswith("__"):
        return _DUNDERS.get(name[2:-2], name[2:-2])
    name = name.removesuffix("_")
    return _DEFINED_AS.get(name, name)


def is_users_operator(name: str) -> bool:
    """Whether `name` is that of a custom operator, an `autograd.Function` or a user's function."""
    return "::" in name or "." in name


def positional_names(fn: Callable[..., Any], count: int) -> list[str]:
    """A name for each of `count` positional arguments."""
    names, rest = _parameters(fn)
    extra = range(len(names), count)
    if rest in (None, "args"):
        return [*names[:count], *(f"arg{index}" for index in extra)]
    return [*names[:count], *(f"{rest}.{index - len(names)}" for index in extra)]


def _parameters(fn: Any) -> tuple[list[str], str | None]:
    """The names of the positional parameters, and of the one that takes the rest."""
    if owner := function_class(fn):
        names, rest = _parameters(owner.forward)
        takes_context = owner.setup_context is torch.autograd.Function.setup_context
        return names[takes_context:], rest
    if isinstance(fn, TorchOperator):
        listed = [[a.name for a in s.arguments if not a.kwarg_only] for s in schemas(fn)]
        return ["input" if name == "self" else name for name in listed[0]], None
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return _documented_parameters(fn)
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None)
    return ["input" if name == "self" else name for name in names], rest


def _documented_parameters(fn: Any) -> tuple[list[str], str | None]:
    """The parameters of a built-in torch function, which only its docstring gives."""
    names = ["input"] if inspect.ismethoddescriptor(fn) else []
    if found := re.match(r"\s*[\w.]+\((.*?)\)", fn.__doc__ or ""):
        for text in found[1].split(","):
            name = text.partition("=")[0].partition(":")[0].strip()
            if not name.isidentifier() or name in names:
                break
            names.append(name)
    return names, None
