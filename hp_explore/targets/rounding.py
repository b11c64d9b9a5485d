"""How far rounding alone moves the unsharded answer.

A value that is mathematically zero, such as the gradient of a key's bias, is all rounding error,
so no tolerance relative to itself can hold. Nudging the result of every operator by about its
last place shows how large that error is, without looking at the shards.
"""

from collections.abc import Sequence
from typing import Any

import torch

from hp_explore.graph.torch_private import DispatchMode
from hp_explore.targets.compare import magnitudes, typical, widened
from hp_explore.targets.reductions import is_inexact

TRIALS = 3
_MARGIN = 8
# These only pick or copy elements, and their gradients look for the very same numbers.
_SELECTIONS = ("max", "min", "median", "kthvalue", "mode", "sort", "topk", "clone", "scatter")


class Nudged(DispatchMode):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__.replace("softmax", "")
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return result
        if "empty" in name or any(word in name for word in _SELECTIONS):
            return result
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if isinstance(tensor, torch.Tensor) and is_inexact(tensor.dtype):
                self._nudge(tensor)
        return result

    def _nudge(self, tensor: torch.Tensor) -> None:
        if tensor.layout != torch.strided or 0 in tensor.stride():
            return
        steps = torch.randint(-1, 2, tensor.shape, generator=self._generator).to(tensor.device)
        # Whole numbers are masks, counts and positions, which no plan rounds.
        steps = steps * (tensor.real.frac() != 0)
        tensor.add_(tensor * (steps.double() * torch.finfo(tensor.dtype).eps).to(tensor.dtype))


def slack(want: torch.Tensor, nudged: Sequence[torch.Tensor], most: float) -> torch.Tensor:
    """The allowance per element. More than `most` means that a nudge flipped a comparison."""
    moved = [magnitudes(widened(other) - widened(want)) for other in nudged]
    largest = torch.stack(moved).amax(0)
    return (_MARGIN * (largest + typical(largest))).clamp(max=most)
