"""Seeing module calls and `autograd.Function`s, which torch shows to no mode.

The patches stand only while some thread traces, and other threads pass straight through them.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, Protocol

from torch import nn

from hp_explore.graph.torch_private import FUNCTION_BASE


class Listener(Protocol):
    def call_module(self, module: nn.Module, args: Any, kwargs: Any) -> Any: ...

    def call_function(self, function: Any, args: Any, kwargs: Any) -> Any: ...


class _ThisThread(threading.local):
    listener: Listener | None = None


this_thread = _ThisThread()
_lock = threading.Lock()
_tracing = 0
_module_call = nn.Module.__call__


def _call_module(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if listener := this_thread.listener:
        return listener.call_module(self, args, kwargs)
    return _module_call(self, *args, **kwargs)


def _apply_function(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if listener := this_thread.listener:
        return listener.call_function(cls, args, kwargs)
    return super(FUNCTION_BASE, cls).apply(*args, **kwargs)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    global _tracing, _module_call
    with _lock:
        if not _tracing:
            _module_call = nn.Module.__call__
            nn.Module.__call__ = _call_module
            FUNCTION_BASE.apply = classmethod(_apply_function)
        _tracing += 1
    outer, this_thread.listener = this_thread.listener, listener
    try:
        yield
    finally:
        this_thread.listener = outer
        with _lock:
            _tracing -= 1
            if not _tracing:
                nn.Module.__call__ = _module_call
                del FUNCTION_BASE.apply
