"""Memory that `empty` and its kind leave unset, which has no value that shards could match."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from hp_explore.graph.program import Program
from hp_explore.graph.torch_private import DispatchMode
from hp_explore.graph.walk import calls_in
from hp_explore.targets.common.compare import widened
from hp_explore.targets.common.reductions import is_inexact

Key = TypeVar("Key")

_ALLOCATORS = frozenset(
    {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
)
_OTHER_FILLS = (-1e4, 1e4)


class _Filled(DispatchMode):
    def __init__(self, value: float) -> None:
        super().__init__()
        self._value = value

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in _ALLOCATORS:
            # 0 and 1 are indices into nearly anything.
            result.fill_(self._value if is_inexact(result.dtype) else self._value > 0)
        return result


def _allocates(program: Program) -> bool:
    names = {call.op.name for call in calls_in(program.root, into_bodies=True)}
    return "new" in names or not names.isdisjoint(_ALLOCATORS)


def unset_memory_filled(program: Program) -> contextlib.AbstractContextManager[Any]:
    """Fill uninitialised floats with NaN, so that a pass is repeatable and any read shows."""
    return _Filled(math.nan) if _allocates(program) else contextlib.nullcontext()


def unset_elements(
    program: Program,
    answer: Mapping[Key, torch.Tensor],
    compute: Callable[[], Mapping[Key, torch.Tensor]],
) -> dict[Key, torch.Tensor]:
    """Masks of the elements of `answer` that change with what unset memory happens to hold."""
    masks: dict[Key, torch.Tensor] = {}
    for value in _OTHER_FILLS if _allocates(program) else ():
        with _Filled(value):
            other = compute()
        for key, tensor in answer.items():
            changed = ~widened(tensor).isclose(widened(other[key]), equal_nan=True)
            if changed.any():
                masks[key] = changed | masks.get(key, False)
    return masks
