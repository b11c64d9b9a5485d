"""A trace in which sizes and Python state are tracked, to learn what the code decides by them."""

import builtins
import contextlib
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hp_explore.capture.calls.proxies import Proxies
from hp_explore.capture.patches import this_thread
from hp_explore.capture.state.reads import value_of
from hp_explore.capture.state.tracked import (
    DecisionLog,
    Provenance,
    is_tracked,
    note_rounding,
    plain,
    tracked,
    tracked_container,
)
from hp_explore.capture.tracer import Tracer
from hp_explore.graph.op_names import op_name
from hp_explore.graph.program import Call, Region, StateRead
from hp_explore.graph.pytree import map_named, substitute
from hp_explore.graph.spans import PACKAGE

_SIZES = frozenset({"size", "numel", "nelement", "stride", "storage_offset"})
_len, _len_lock = len, threading.RLock()


class ArgumentUse(NamedTuple):
    """A number from Python state is an argument of a torch call. `call` is None for a no-op."""

    read: StateRead
    value: Any
    module: str
    call: Call | None


class Watch:
    """The log of what traced code decides by. Pass `tracer` to `record`, any number of times."""

    def __init__(self, *, hashable: bool = False, follows_len: bool = False) -> None:
        self.log = DecisionLog(hashable=hashable, is_open=False)
        self.uses: list[ArgumentUse] = []
        self.follows_len, self.called_len = follows_len, False

    def tracer(self, proxies: Proxies) -> Tracer:
        return _WatchingTracer(proxies, self)

    @contextlib.contextmanager
    def tracking(self, reads: Sequence[StateRead]) -> Iterator[set[StateRead]]:
        """Put tracked values in place of these variables, and yield those where that worked."""
        done = set()
        with contextlib.ExitStack() as undo:
            for read in reads:
                now, put = value_of(read), _setter(read)
                if put and type(now) in (int, float) and type(read.value) in (int, float):
                    put(tracked(read.value, Provenance(self.log, frozenset({read}))))
                elif put and type(now) in (list, dict, set):
                    put(tracked_container(now, read, self.log))
                else:
                    continue
                undo.callback(put, now)
                done.add(read)
            yield done


def _setter(read: StateRead) -> Callable[[Any], None] | None:
    holder = read.holder
    if isinstance(holder, types.CellType):
        return functools.partial(setattr, holder, "cell_contents")
    own: Any = holder if type(holder) is dict else getattr(holder, "__dict__", None)
    can_be_set = type(own) is dict and read.key in own
    return functools.partial(own.__setitem__, read.key) if can_be_set else None


class _WatchingTracer(Tracer):
    def __init__(self, proxies: Proxies, watch: Watch) -> None:
        super().__init__(proxies)
        self.watch, self._size = watch, Provenance(watch.log, has_size=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        numbers: list[Any] = []

        def untracked(leaf: Any) -> Any:
            numbers.extend([leaf] if is_tracked(leaf) else [])
            return plain(leaf)

        given = substitute((args, kwargs), untracked)
        nodes, count = self.recorder.scope.nodes, _len(self.recorder.scope.nodes)
        result = super().__torch_function__(func, types, *(given if numbers else (args, kwargs)))
        name = "" if isinstance(result, torch.Tensor) else op_name(func)
        for number in numbers:
            self._note_use(number, nodes[count:], isinstance(result, torch.Tensor))
        is_size = name in _SIZES or type(result) is torch.Size
        if not (is_size or name == "len") or _is_asked_by_us():
            return result
        if name == "len":  # It can give only a plain int.
            self.watch.called_len = True
            return tracked(result, self._size)
        if isinstance(result, tuple):
            return type(result)([tracked(size, self._size) for size in result])
        return tracked(result, self._size)

    def unobserved(self, work: Callable[..., Any], *args: Any) -> Any:
        log = self.watch.log
        was_open, log.is_open = log.is_open, False
        try:
            return super().unobserved(work, *args)
        finally:
            log.is_open = was_open

    def _note_use(self, number: Any, made: list[Any], gives_tensor: bool) -> None:
        note_rounding(number)
        state = number.provenance.state
        if number.provenance.has_size or not gives_tensor:
            self.watch.log.decided_by |= state
        call = next((node for node in made if not node.implicit), None)
        module = self.recorder.scope.region.name
        self.watch.uses += [ArgumentUse(read, number.value, module, call) for read in state]

    def run_region(self, region: Region, args: Any, kwargs: Any) -> Any:
        def untracked(tree: Any) -> Any:
            def leaf(item: Any) -> Any:
                self.watch.log.decided_by |= item.provenance.state if is_tracked(item) else set()
                return plain(item)

            return map_named(tree, "", lambda _, tensor: tensor, leaf)

        with self._logging() if region.parent is None else contextlib.nullcontext():
            result = super().run_region(region, args, kwargs)
        held = self.unobserved(untracked, (region.args, region.kwargs, region.result))
        region.args, region.kwargs, region.result = held
        return result

    @contextlib.contextmanager
    def _logging(self) -> Iterator[None]:
        self.watch.log.is_open = not self.proxies.assumed.is_repeat
        try:
            with _len_followed() if self.watch.follows_len else contextlib.nullcontext():
                yield
        finally:
            self.watch.log.is_open = False


def _is_asked_by_us() -> bool:
    """Whether this package's own code asks for the size, as when it stands in for a module."""
    frame: Any = sys._getframe(2)
    while frame.f_code.co_name in ("__len__", "handle_torch_function", "_tracked_len"):
        frame = frame.f_back
    return frame.f_code.co_filename.startswith(PACKAGE)


def _tracked_len(item: Any, /) -> int:
    if isinstance(item, torch.Tensor) and isinstance(this_thread.listener, _WatchingTracer):
        return item.size(0) if item.dim() else _len(item)
    return _len(item)


@contextlib.contextmanager
def _len_followed() -> Iterator[None]:
    """Replace the built-in `len`. Other threads pass straight through it."""
    with _len_lock:
        before, builtins.len = builtins.len, _tracked_len
        try:
            yield
        finally:
            builtins.len = before
