"""Plain Python functions that are recorded as one call, because a user gave them a rule.

While a trace runs, such a function's code is replaced by a detour to the tracer. Replacing the
code, not the name, reaches every reference to the function.
"""

import functools
import threading
import types
from collections.abc import Iterable
from typing import Any

# `free` only gives the detour as many free variables as the function has.
_DETOUR = """
def outer({free}):
    def detour(*args, **kwargs):
        from hp_explore.capture.patches import call_leaf
        lambda: [{free}]
        return call_leaf({key}, args, kwargs)
    return detour
"""

_lock = threading.Lock()
_functions: dict[types.FunctionType, types.CodeType] = {}
originals: dict[int, tuple[types.FunctionType, types.FunctionType]] = {}  # Each, and its copy.


def set_leaf_function(fn: types.FunctionType, is_leaf: bool) -> None:
    with _lock:
        if not is_leaf:
            _functions.pop(fn, None)
        elif fn not in _functions:
            _functions[fn] = _detour(fn)


@functools.cache
def _detour_code(key: int, free: tuple[str, ...]) -> types.CodeType:
    names = ", ".join(f"free{index}" for index in range(len(free)))
    scope: dict[str, Any] = {}
    exec(compile(_DETOUR.format(free=names, key=key), __file__, "exec"), scope)
    return scope["outer"](*free).__code__


def _detour(fn: types.FunctionType) -> types.CodeType:
    return _detour_code(id(fn), fn.__code__.co_freevars)


def is_leaf_function(fn: Any) -> bool:
    return isinstance(fn, types.FunctionType) and fn in _functions


def detours(others: Iterable[Any]) -> list[tuple[types.FunctionType, types.CodeType]]:
    """Each function, and `others`, with the code to give it. They must still have their own."""
    with _lock:
        found = {fn: _detour(fn) for fn in others} | _functions
        originals.clear()
        originals.update({id(fn): (fn, copy_of(fn)) for fn in found})
        return list(found.items())


def copy_of(fn: Any) -> types.FunctionType:
    copy = types.FunctionType(fn.__code__, fn.__globals__, None, fn.__defaults__, fn.__closure__)
    copy.__kwdefaults__ = fn.__kwdefaults__
    return copy
