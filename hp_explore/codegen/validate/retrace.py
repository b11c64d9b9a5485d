"""Retracing one forward alone: on a copy of its module, with meta tensors and stub submodules."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from hp_explore.codegen.modules.containers import leaves, values_in
from hp_explore.codegen.modules.module_call import ModuleCall
from hp_explore.codegen.validate.on_shards import Rejected, copy_modules, trace_on_shards
from hp_explore.graph.program import Call, Value
from hp_explore.graph.pytree import map_only
from hp_explore.inference.steps import Reshard, ShardedValue


class Marker(NamedTuple):
    """A point in the trace that `Retrace.mark` tagged, with the value that a tensor had there."""

    tag: Any
    value: Value


class TensorSlot:
    """A tag that takes a tensor's place among a submodule's arguments or in the result."""


def meta_tensor(local: ShardedValue, shape: Any = None, dtype: Any = None) -> torch.Tensor:
    """A meta tensor like the unsharded value, or with another shape or dtype."""
    kind = local.value.type
    shape, dtype = kind.shape if shape is None else shape, dtype or kind.dtype
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=kind.requires_grad)


class Retrace:
    """One trace of a forward, whose inputs are its arguments and what submodules and reshards give.

    `make` gives the tensor to use for each input, parameter and buffer.
    """

    def __init__(
        self, call: ModuleCall, make: Callable[[ShardedValue], torch.Tensor] = meta_tensor
    ) -> None:
        self.module_call, self._make = call, make
        made = (x for i in call.items if isinstance(i, ModuleCall | Reshard) for x in i.makes)
        self.inputs = [*call.arguments.values(), *made]
        self.tensors: dict[ShardedValue, torch.Tensor] = {}
        self.locals: dict[Value, ShardedValue] = {}  # Of the trace's sources.
        self.passed: list[tuple[ModuleCall | None, Any]] = []  # To each child, then the result.
        self.updates: Mapping[Value, Value] = {}
        self._stored: dict[ShardedValue, torch.Tensor] = {}
        self._marked: list[tuple[Any, torch.Tensor]] = []
        self._children = iter(call.children)

    def mark(self, tag: Any, tensor: torch.Tensor | None = None) -> None:
        """Puts a `Marker` in the trace, for `tensor` as it is now, or only for this moment."""
        self._marked.append((tag, (self._dummy if tensor is None else tensor).clone()))

    def run(self, forward: Callable[..., Any], **options: Any) -> Iterator[Call | Marker]:
        """The calls and markers of the unbound `forward`, in order. `options` go to `record`."""
        options.setdefault("device_type", self.module_call.ranks.program.device_type)
        root = _Root(self._run, forward, self._stubbed_module())
        tensors = [self._make(local).clone() for local in self.inputs]
        program = trace_on_shards(root, (torch.empty((), device="meta"), *tensors), {}, **options)
        self.locals = dict(zip([*program.inputs.values()][1:], self.inputs, strict=True))
        stored = {id(tensor): local for local, tensor in self._stored.items()}
        self.locals |= {v: stored[id(v.data)] for v in program.sources if id(v.data) in stored}
        self.updates = program.updates
        marked = zip(program.outputs.values(), self._marked, strict=True)
        tags = {value.producer: tag for value, (tag, _) in marked}
        return (Marker(tags[c], c.operands[0]) if c in tags else c for c in program.calls)

    def _stubbed_module(self) -> nn.Module | None:
        call = self.module_call
        if call.module is None:
            return None
        copies = copy_modules(call.module, [x.region for x in (call, *call.children)], self._shard)
        for inner in list(call.module.modules())[1:]:
            vars(copies[id(inner)])["forward"] = self._stub(id(inner))
        return copies[id(call.module)]

    def _shard(self, tensor: torch.Tensor) -> torch.Tensor:
        if (value := self.module_call.paths.value_of(tensor)) is None:
            return tensor
        if (local := self.module_call.ranks.sources[value].local) not in self._stored:
            made = self._make(local)
            is_parameter = isinstance(tensor, nn.Parameter)
            self._stored[local] = nn.Parameter(made, made.requires_grad) if is_parameter else made
        return self._stored[local]

    def _stub(self, module: int) -> Callable[..., Any]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            child = next(self._children, None)
            if child is None or id(child.module) != module:
                raise Rejected("on shards it calls other modules")
            self._pass(child, (args, kwargs))
            region, given = child.region, dict(leaves((args, kwargs)))
            traced = values_in((region.args, region.kwargs))
            tensors = self.tensors | {child.arguments[value]: given[path] for path, value in traced}
            self.mark(child)
            return map_only(region.result, Value, lambda value: tensors[child.results[value]])

        return forward

    def _pass(self, child: ModuleCall | None, tree: Any) -> None:
        def marked(tensor: torch.Tensor) -> TensorSlot:
            self.mark(slot := TensorSlot(), tensor)
            return slot

        self.passed.append((child, map_only(tree, torch.Tensor, marked)))

    def _run(self, forward: Callable[..., Any], module: Any, *tensors: torch.Tensor) -> Any:
        call, self._dummy = self.module_call, tensors[0]
        self.tensors.update(zip(self.inputs, tensors[1:], strict=True))
        traced = call.region.args, call.region.kwargs
        args, kwargs = map_only(traced, Value, lambda value: self.tensors[call.arguments[value]])
        self._pass(None, forward(*([] if module is None else [module]), *args, **kwargs))
        if next(self._children, None):
            raise Rejected("on shards it calls fewer modules")
        return [tensor for _, tensor in self._marked]


class _Root(nn.Module):
    """Holds the copy, so that the tracer knows its tensors by name and sees writes to buffers."""

    def __init__(self, run: Any, function: Any, module: nn.Module | None) -> None:
        super().__init__()
        self.run, self.function, self.module = run, function, module

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.run(self.function, self.module, *tensors)
