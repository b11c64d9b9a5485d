"""Timing the calls and collectives that generated code really makes on one rank."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hp_explore.graph.op_names import op_name
from hp_explore.targets.common.clock import Clock
from hp_explore.targets.job import Timing


class CallProfiler(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.phase = "forward"
        self._clock = Clock([device])
        self._marked: list[tuple[Timing, Any, Any]] = []
        self._modules = [""]
        self._in_collective = False

    def spans(self) -> list[Timing]:
        return [
            dataclasses.replace(span, seconds=self._clock.seconds(start, end))
            for span, start, end in self._marked
        ]

    @contextlib.contextmanager
    def timing(
        self, kind: str, name: str, axes: tuple[str, ...] = (), sent: int = 0
    ) -> Iterator[None]:
        start = self._clock.mark()
        yield
        span = Timing(kind, name, self._modules[-1], self.phase, 0.0, axes, sent)
        self._marked.append((span, start, self._clock.mark()))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = self._clock.mark()
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple | list) and result else result
        if isinstance(first, torch.Tensor) and not self._in_collective:
            span = Timing("call", op_name(func), self._modules[-1], self.phase, 0.0)
            self._marked.append((span, start, self._clock.mark()))
        return result

    def follow_modules(self, model: nn.Module) -> None:
        def leave(*_: Any) -> None:
            self._modules.pop()

        for name, module in model.named_modules():
            module.register_forward_pre_hook(lambda *_, name=name: self._modules.append(name))  # type: ignore[misc]
            module.register_forward_hook(leave)

    def around(self, issue: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the generated file's `issue`, through which every collective goes, with a clock."""

        def timed(kind: str, group: Any, function: Any, *tensors: Any, **how: Any) -> Any:
            axes, sent = tuple(group.axes.split("*")), _sent(kind, group, tensors, how)
            self._in_collective = True
            try:
                with self.timing(kind, function.__name__, axes, sent):
                    return issue(kind, group, function, *tensors, **how)
            finally:
                self._in_collective = False

        return timed


def _sent(kind: str, group: Any, tensors: tuple[torch.Tensor, ...], how: dict[str, Any]) -> int:
    """The bytes that this rank sends to others, in a ring."""
    if "input_split_sizes" in how:
        sizes = how["input_split_sizes"]
        return (sum(sizes) - sizes[group.ranks[group.position]]) * tensors[-1].itemsize
    largest, members = max(tensor.nbytes for tensor in tensors), len(group.ranks)
    if kind in ("send", "recv", "permute"):
        return 0 if kind == "recv" else largest
    return -(-largest * (members - 1) * (2 if kind == "all_reduce" else 1) // members)
