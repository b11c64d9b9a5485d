"""Tracing one forward alone: on a copy of its module, with meta tensors and stub submodules."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hp_explore.capture.record import record
from hp_explore.codegen.modules.containers import values_in
from hp_explore.codegen.modules.module_call import ModuleCall
from hp_explore.codegen.modules.module_calls import ModuleCalls
from hp_explore.errors import TraceError
from hp_explore.graph.program import Call, Value
from hp_explore.graph.pytree import map_only
from hp_explore.inference.steps import Reshard, ShardedValue

Shapes = Callable[[ShardedValue], tuple[int, ...]]


class Unproved(Exception):
    """A form cannot be written, or does not do what the per-rank program does. It says why."""


def copy_of(module: nn.Module, tensor: Callable[[torch.Tensor], Any]) -> dict[int, nn.Module]:
    """A copy of each module of a tree, by the original's id. They share all but containers."""
    copies: dict[int, nn.Module] = {}

    def copied(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return tensor(item)
        if not isinstance(item, nn.Module):
            return item
        if id(item) not in copies:
            copies[id(item)] = made = object.__new__(type(item))
            for name, held in vars(item).items():
                if isinstance(held, dict) and type(held).__module__ in ("builtins", "collections"):
                    held = held.copy()
                    held.update({key: copied(each) for key, each in held.items()})
                vars(made)[name] = [*map(copied, held)] if type(held) is list else copied(held)
        return copies[id(item)]

    copied(module)
    return copies


@dataclass(frozen=True)
class SetAside:
    """A tensor that was set aside while the forward ran, to see afterwards what it was."""

    subject: Any
    value: Value


@dataclass(frozen=True)
class BorderTensors:
    """The arguments of a call of a submodule, or the forward's result, with a mark per tensor."""

    child: ModuleCall | None
    tree: Any


class Retrace:
    """Whatever comes into the frame from outside, or out of a move, is an input of the trace."""

    def __init__(self, outline: ModuleCalls, frame: ModuleCall, shape_of: Shapes) -> None:
        self.outline, self.frame, self.shape_of = outline, frame, shape_of
        self.given = list(frame.arguments.values())
        self.given += [
            x for i in frame.items if isinstance(i, ModuleCall | Reshard) for x in i.makes
        ]
        self.handles: dict[ShardedValue, torch.Tensor] = {}
        self.locals: dict[Value, ShardedValue] = {}  # Of the trace's sources.
        self.crossings: list[BorderTensors] = []
        self.updates: Mapping[Value, Value] = {}
        self._stored: dict[ShardedValue, torch.Tensor] = {}
        self._noted: list[tuple[Any, torch.Tensor]] = []
        self._children = iter(frame.children)

    def note(self, subject: Any, tensor: torch.Tensor | None = None) -> None:
        """Set `tensor` aside as it is now. Without one, this only marks the moment."""
        self._noted.append((subject, (self._moment if tensor is None else tensor).clone()))

    def run(self, forward: Callable[..., Any], **options: Any) -> Iterator[Call | SetAside]:
        """The calls that `forward` makes, and the notes between them. It takes the module first.

        `options` are those of `record`.
        """
        options.setdefault("device_type", self.outline.ranks.program.device_type)
        stage = _Stage(self._perform, forward, self._module())
        tensors = [self._empty(local).clone() for local in self.given]
        try:
            program = record(stage, (torch.empty((), device="meta"), *tensors), {}, **options)
        except TraceError as error:
            if isinstance(error.__cause__, Unproved):
                raise error.__cause__ from None
            said = str(error.__cause__ or error).strip().partition("\n")[0][:160].rstrip(".")
            raise Unproved(f"as written, it fails on shards ({said})") from None
        self.locals = dict(zip([*program.inputs.values()][1:], self.given, strict=True))
        stored = {id(tensor): local for local, tensor in self._stored.items()}
        self.locals |= {v: stored[id(v.data)] for v in program.sources if id(v.data) in stored}
        self.updates = program.updates
        noted = zip(program.outputs.values(), self._noted, strict=True)
        subjects = {value.producer: subject for value, (subject, _) in noted}
        return (SetAside(subjects[c], c.operands[0]) if c in subjects else c for c in program.calls)

    def _empty(self, local: ShardedValue) -> torch.Tensor:
        kind = local.value.type
        made = torch.empty(self.shape_of(local), dtype=kind.dtype, device="meta")
        return made.requires_grad_(kind.requires_grad)

    def _module(self) -> nn.Module | None:
        module = self.frame.module
        if module is None:
            return None
        copies = copy_of(module, self._shard)
        for inner in list(module.modules())[1:]:
            vars(copies[id(inner)])["forward"] = self._stub(id(inner))
        for each in (self.frame, *self.frame.children):
            copies[id(each.module)].training = bool(each.region.training)
        return copies[id(module)]

    def _shard(self, tensor: torch.Tensor) -> torch.Tensor:
        if (local := self.outline.stored(tensor)) is None:
            return tensor
        if local not in self._stored:
            made = self._empty(local)
            is_parameter = isinstance(tensor, nn.Parameter)
            self._stored[local] = nn.Parameter(made, made.requires_grad) if is_parameter else made
        return self._stored[local]

    def _stub(self, module: int) -> Callable[..., Any]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            child = next(self._children, None)
            if child is None or id(child.module) != module:
                raise Unproved("on shards it calls other modules")
            self._cross(child, (args, kwargs))
            traced = values_in((child.region.args, child.region.kwargs))
            passed = {child.arguments[value]: _at((args, kwargs), path) for path, value in traced}
            self.note(child)
            return _filled(child.region.result, child.results, self.handles | passed)

        return forward

    def _cross(self, child: ModuleCall | None, tree: Any) -> None:
        def marked(tensor: torch.Tensor) -> object:
            self.note(mark := TensorSlot(), tensor)
            return mark

        self.crossings.append(BorderTensors(child, map_only(tree, torch.Tensor, marked)))

    def _perform(self, forward: Callable[..., Any], module: Any, *tensors: torch.Tensor) -> Any:
        region, self._moment = self.frame.region, tensors[0]
        self.handles.update(zip(self.given, tensors[1:], strict=True))
        args, kwargs = _filled((region.args, region.kwargs), self.frame.arguments, self.handles)
        self._cross(None, forward(*([] if module is None else [module]), *args, **kwargs))
        if next(self._children, None):
            raise Unproved("on shards it calls fewer modules")
        return [tensor for _, tensor in self._noted]


class TensorSlot:
    """Stands where a tensor stood."""


class _Stage(nn.Module):
    """Holds the copy, so that the tracer knows its tensors by name and sees writes to buffers."""

    def __init__(self, perform: Any, subject: Any, module: nn.Module | None) -> None:
        super().__init__()
        self.perform, self.subject, self.module = perform, subject, module

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.perform(self.subject, self.module, *tensors)


def _filled(
    tree: Any, locals_: Mapping[Value, ShardedValue], handles: Mapping[ShardedValue, Any]
) -> Any:
    return map_only(tree, Value, lambda value: handles[locals_[value]])


def _at(tree: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        tree = tree[key] if isinstance(tree, Mapping | tuple | list) else getattr(tree, key)
    return tree
