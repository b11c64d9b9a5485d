"""Plain Python functions that are recorded as one call, because a user gave them a rule.

While a trace runs, such a function's code is replaced by a detour to the tracer. Replacing the
code, not the name, reaches every reference to the function.
"""

import threading
import types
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
            free = ", ".join(f"free{index}" for index in range(len(fn.__code__.co_freevars)))
            scope: dict[str, Any] = {}
            exec(compile(_DETOUR.format(free=free, key=id(fn)), __file__, "exec"), scope)
            _functions[fn] = scope["outer"](*fn.__code__.co_freevars).__code__


def is_leaf_function(fn: Any) -> bool:
    return isinstance(fn, types.FunctionType) and fn in _functions


def detours() -> list[tuple[types.FunctionType, types.CodeType]]:
    """Each function with the code to give it. Call this while they still have their own."""
    with _lock:
        originals.clear()
        originals.update({id(fn): (fn, copy_of(fn)) for fn in _functions})
        return list(_functions.items())


def copy_of(fn: Any) -> types.FunctionType:
    copy = types.FunctionType(fn.__code__, fn.__globals__, None, fn.__defaults__, fn.__closure__)
    copy.__kwdefaults__ = fn.__kwdefaults__
    return copy
