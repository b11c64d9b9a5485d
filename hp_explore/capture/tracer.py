"""The mode that traced code runs under: it turns calls into nodes and module calls into regions."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from hp_explore.capture.call_handlers import Handler, handler_for
from hp_explore.capture.calls.proxies import Proxies
from hp_explore.capture.calls.recorder import Scope
from hp_explore.capture.calls.refusal import Refusal
from hp_explore.capture.control import ControlFlow
from hp_explore.capture.index_functions import NO_TRANSFORMS
from hp_explore.capture.patches import this_thread
from hp_explore.capture.state.reads import StateRecorder
from hp_explore.errors import TraceError
from hp_explore.graph.autocast_state import autocast_dtype, autocasting
from hp_explore.graph.op_names import positional_names
from hp_explore.graph.program import Region, Value
from hp_explore.graph.pytree import map_arguments, map_named, unique
from hp_explore.graph.torch_private import (
    DisableTorchFunction,
    call_module,
    has_backward_hooks,
    in_transform,
    is_any_autocast_enabled,
)
from hp_explore.graph.wording import module_words


class Tracer(TorchFunctionMode):
    def __init__(self, proxies: Proxies) -> None:
        super().__init__()
        self.proxies = proxies
        self.recorder = proxies.recorder
        self.refusal: TraceError | None = None  # Kept, since traced code may catch it.
        self.failed_in: tuple[BaseException, str] | None = None
        self.state = StateRecorder(self.recorder.scope.region.callee)
        control = ControlFlow(proxies, self.unobserved)
        self.cond, self.while_loop = control.cond, control.while_loop
        self._handlers: dict[Any, Handler] = {}
        self._signatures: dict[Any, tuple[list[str], Any]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = _refuse_transform if in_transform() else self._handlers.get(func)
        if handler is None:
            handler = self._handlers[func] = handler_for(func)
        scope = self.recorder.scope
        outer, scope.caller = scope.caller, sys._getframe(1)
        try:
            return self.unobserved(handler, self.proxies, func, args, kwargs or {})
        finally:
            scope.caller = outer

    def unobserved(self, work: Callable[..., Any], *args: Any) -> Any:
        """Do the tracer's own work, which is no part of the program."""
        listener, this_thread.listener = this_thread.listener, None
        try:
            with DisableTorchFunction():
                self.proxies.autocast = None
                if not (is_any_autocast_enabled() or torch.is_inference_mode_enabled()):
                    return work(*args)
                with self._modes_set_aside():
                    return work(*args)
        except Refusal as refusal:
            self.refusal = TraceError(f"{self.recorder.place()}{refusal}")
            raise self.refusal from None
        finally:
            this_thread.listener = listener

    @contextlib.contextmanager
    def _modes_set_aside(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if is_any_autocast_enabled():
                self._note_autocast()
                stack.enter_context(autocasting())  # Its casts are recorded as calls.
            if torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.no_grad())
            yield

    def _note_autocast(self) -> None:
        proxies = self.proxies
        proxies.autocast = autocast_dtype(proxies.device.type)
        region: Region | None = self.recorder.scope.region if proxies.autocast else None
        while region and not region.has_autocast:
            region.has_autocast, region = True, region.parent
        if proxies.is_on_meta and proxies.device.type == "cpu" and not proxies.autocast:
            raise Refusal(
                "autocast is on for a GPU, but a model on the meta device is traced as on the CPU. "
                "Enter torch.autocast('cuda') around hp.trace too, or name x.device.type."
            )

    def read_attribute(self, holder: Any, name: str) -> None:
        if (reads := self.state.known(holder, name)) is None:
            reads = self.unobserved(self.state.read, holder, name)
        for read in reads:
            self.recorder.scope.region.state[read] = None

    def call_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function is CheckpointFunction:  # It changes what is kept, not what is computed.
            return args[0](*args[2:])
        apply = self.unobserved(getattr, function, "apply")
        return self.__torch_function__(apply, (), args, kwargs)

    def call_module(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        region = self.unobserved(self._open_region, module)
        if region is None:
            return call_module(module, args, kwargs)
        return self.run_region(region, args, kwargs)

    def _open_region(self, module: nn.Module) -> Region | None:
        name = self.proxies.sources.module_name(module)
        if name is None:
            return None
        return Region(name, module, self.recorder.scope.region, spans=self.recorder.spans())

    def run_region(self, region: Region, args: Any, kwargs: Any) -> Any:
        """Call the region's module or function, and note what goes in and comes out."""
        callee, outer = region.callee, self.recorder.scope
        is_module = isinstance(callee, nn.Module)
        region.training = callee.training if is_module else None
        code = self.unobserved(self._note_inputs, region, args, kwargs)
        if region.parent is not None:
            outer.nodes.append(region)
        self.recorder.scope = Scope(region, region.nodes, sys._getframe(), code, outer.in_body)
        try:
            result = call_module(callee, args, kwargs) if is_module else callee(*args, **kwargs)
            region.result = self.unobserved(map_named, result, "", self._noting(region.outputs))
            return result
        except Exception as error:
            if self.failed_in is None or self.failed_in[0] is not error:
                self.failed_in = (error, region.name)
            raise
        finally:
            self.recorder.scope = outer

    def signature(self, callee: Any, count: int) -> tuple[list[str], Any]:
        """Names for `count` positional arguments, and the code that takes them."""
        fn = callee.forward if isinstance(callee, nn.Module) else callee
        key = (id(getattr(fn, "__func__", fn)), count)
        if key not in self._signatures:
            code = getattr(inspect.unwrap(fn), "__code__", None)
            self._signatures[key] = (positional_names(fn, count), code)
        return self._signatures[key]

    def _note_inputs(self, region: Region, args: Any, kwargs: Any) -> Any:
        if isinstance(region.callee, nn.Module) and has_backward_hooks(region.callee):
            raise Refusal(
                f"{module_words(region.name)} has a backward hook, which shards would not run. "
                "Remove it first."
            )
        if isinstance(region.callee, torch.jit.ScriptModule):
            raise Refusal(
                f"{module_words(region.name)} is TorchScript, whose calls cannot be seen. "
                "Trace the module that it was made from."
            )
        names, code = self.signature(region.callee, len(args))
        region.args, region.kwargs = map_arguments(names, args, kwargs, self._noting(region.inputs))
        return code

    def _noting(self, values: dict[str, Value]) -> Callable[[str, torch.Tensor], Value]:
        def note(path: str, tensor: torch.Tensor) -> Value:
            value = values[unique(path, values)] = self.proxies.traced(tensor).value
            return value

        return note


def _refuse_transform(*call: Any) -> Any:
    raise Refusal(NO_TRANSFORMS)
