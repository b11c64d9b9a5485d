"""Patches for what no torch mode sees: module calls, attributes, `autograd.Function`s and `cond`.

They are installed only while some thread needs them, and other threads pass straight through.
"""

import contextlib
import inspect
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import nn

from hp_explore.capture import autograd_function, flex, index_functions, leaf_functions
from hp_explore.graph.torch_private import (
    APPLY_IS_NATIVE,
    DYNAMO,
    FUNCTION_BASE,
    RUN_VMAP,
    tree_map_only,
)

# Attributes whose reads are not recorded. `training` has a guard of its own, and checkpointing
# changes what is kept, not what is computed.
NO_STATE = frozenset(vars(nn.Module())) | {
    *("gradient_checkpointing", "_gradient_checkpointing_func"),
    *("_compiled_call_impl", "__dict__", "__class__"),
}


class Listener(index_functions.Tracing, Protocol):
    def call_module(self, module: nn.Module, args: Any, kwargs: Any) -> Any: ...

    def read_attribute(self, holder: Any, name: str) -> None: ...

    def call_function(self, function: Any, args: Any, kwargs: Any) -> Any: ...

    def __torch_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any: ...

    def cond(self, pred: Any, true_fn: Any, false_fn: Any, operands: Any) -> Any: ...

    def while_loop(self, cond_fn: Any, body_fn: Any, carried: Any) -> Any: ...


class _ThisThread(threading.local):
    listener: Listener | None = None
    plain = False


this_thread = _ThisThread()
_lock = threading.Lock()
_users = 0
_undo = contextlib.ExitStack()
_originals: dict[str, Callable[..., Any]] = {}


def listening(listener: Listener) -> contextlib.AbstractContextManager[None]:
    return _patched("listener", listener)


def plain_control_flow() -> contextlib.AbstractContextManager[None]:
    """Make `torch.cond` and `torch.while_loop` Python's `if` and `while` in this thread."""
    return _patched("plain", True)


def patches_kept() -> contextlib.AbstractContextManager[None]:
    """Keep the patches across many short traces: patching `nn.Module` updates every subclass."""
    return _patched("plain", this_thread.plain)


@contextlib.contextmanager
def _patched(switch: str, setting: Any) -> Iterator[None]:
    global _users
    with _lock:
        if not _users:
            _install()
        _users += 1
    before = getattr(this_thread, switch)
    setattr(this_thread, switch, setting)
    try:
        yield
    finally:
        setattr(this_thread, switch, before)
        with _lock:
            _users -= 1
            if not _users:
                _undo.close()


def _install() -> None:
    _originals["module"] = nn.Module.__call__
    _replace(nn.Module, "__call__", _call_module)
    _report_reads(nn.Module)
    _originals["script"] = torch.jit.ScriptFunction.__call__
    _replace(torch.jit.ScriptFunction, "__call__", _call_script)
    if APPLY_IS_NATIVE:
        _add(type(torch.autograd.Function), "__getattribute__", _attribute_of_function)
    else:
        _add(FUNCTION_BASE, "apply", classmethod(_apply_function))
    # Replacing the code, not the name, also reaches `from torch import cond`.
    for fn, entry in ((torch.cond, _enter_cond), (torch.while_loop, _enter_while_loop)):
        _originals[fn.__name__] = leaf_functions.copy_of(fn)
        _replace(fn, "__code__", entry.__code__)
    for fn, code in leaf_functions.detours(_stand_ins()):
        _replace(fn, "__code__", code)
    if DYNAMO in sys.modules:  # Until then, nothing has been compiled.
        _undo.enter_context(torch.compiler.set_stance("force_eager"))


def report_reads_of(kind: type) -> None:
    """Tell the listener of each attribute that is read from an instance of `kind`."""
    with _lock, contextlib.suppress(TypeError):  # A class that is written in C.
        _report_reads(kind)


def _report_reads(kind: Any) -> None:
    original = kind.__getattribute__
    if getattr(original, "reports_reads", False):
        return

    def attribute(holder: Any, name: str) -> Any:
        if name not in NO_STATE and (listener := this_thread.listener):
            listener.read_attribute(holder, name)
        return original(holder, name)

    vars(attribute)["reports_reads"] = True
    (_replace if "__getattribute__" in vars(kind) else _add)(kind, "__getattribute__", attribute)


def _add(owner: type, name: str, new: Any) -> None:
    setattr(owner, name, new)
    _undo.callback(delattr, owner, name)


def _replace(owner: Any, name: str, new: Any) -> None:
    before = vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)
    _undo.callback(setattr, owner, name, before)
    setattr(owner, name, new)


def _call_module(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if listener := this_thread.listener:
        return listener.call_module(self, args, kwargs)
    return _originals["module"](self, *args, **kwargs)


def _call_script(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if listener := this_thread.listener:
        return listener.__torch_function__(self, (), args, kwargs)
    return _originals["script"](self, *args, **kwargs)


def _apply_function(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if listener := this_thread.listener:
        return listener.call_function(cls, args, kwargs)
    return super(FUNCTION_BASE, cls).apply(*args, **kwargs)


def _attribute_of_function(cls: Any, name: str) -> Any:
    listener = this_thread.listener
    found = autograd_function.attribute_of(cls, name, listener.call_function if listener else None)
    if listener and name == "apply" and isinstance(found, types.BuiltinMethodType):
        return types.MethodType(_apply_function, cls)
    return found


def _stand_ins() -> dict[Any, Callable[..., Any]]:
    return {RUN_VMAP: index_functions.vmap, **flex.stand_ins()}


def call_leaf(key: int, args: Any, kwargs: Any) -> Any:
    fn, original = leaf_functions.originals[key]
    if listener := this_thread.listener:
        if not leaf_functions.is_leaf_function(fn):
            bound = inspect.signature(original).bind(*args, **kwargs)
            bound.apply_defaults()
            return _stand_ins()[fn](listener, **bound.arguments)
        return listener.__torch_function__(fn, (), args, kwargs)
    return original(*args, **kwargs)


# These two run with the globals of torch's functions, so they import what they need.
def _enter_cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    from hp_explore.capture.patches import _cond

    return _cond(pred, true_fn, false_fn, operands)


def _enter_while_loop(cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
    from hp_explore.capture.patches import _while_loop

    return _while_loop(cond_fn, body_fn, carried_inputs)


def _cond(pred: Any, true_fn: Any, false_fn: Any, operands: Sequence[Any]) -> Any:
    if isinstance(pred, torch.Tensor):
        if listener := this_thread.listener:
            return listener.cond(pred, true_fn, false_fn, operands)
        if this_thread.plain:
            return _fresh((true_fn if pred else false_fn)(*operands))
    return _originals["cond"](pred, true_fn, false_fn, operands)


def _while_loop(cond_fn: Any, body_fn: Any, carried: Any) -> Any:
    listener = this_thread.listener
    if not listener and not this_thread.plain:
        return _originals["while_loop"](cond_fn, body_fn, carried)

    def condition(*values: Any) -> Any:
        return _as_tensors(cond_fn(*values))

    def body(*values: Any) -> Any:
        return _as_tensors(body_fn(*values))

    carried = _as_tensors(carried)
    if listener:
        return listener.while_loop(condition, body, carried)
    while condition(*carried):
        carried = body(*carried)
        carried = (carried,) if isinstance(carried, torch.Tensor) else carried
    return _fresh(tuple(carried))


def _as_tensors(tree: Any) -> Any:
    """Make tensors of the integers that a loop carries, since they change as it runs."""
    return tree_map_only(int, torch.tensor, tree)


def _fresh(tree: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.clone, tree)
