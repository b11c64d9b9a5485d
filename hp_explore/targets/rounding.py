"""How far rounding alone moves the unsharded answer.

A value that is mathematically zero, such as the gradient of a key's bias, is all rounding error,
so no tolerance relative to itself can hold. Nudging the result of every operator by about its
last place shows how large that error is, without looking at the shards.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch

from hp_explore.graph.torch_private import DispatchMode
from hp_explore.targets.compare import magnitudes, typical, widened
from hp_explore.targets.reductions import is_inexact

Key = TypeVar("Key")

TRIALS = 3
_PERIOD = 65_521  # A prime, so that no row of a tensor repeats another's nudges.
_MARGIN = 8
_NARROW = 1e-3  # The tolerances of 16-bit dtypes lie above it.
# These only pick or copy elements, and their gradients look for the very same numbers.
_SELECTIONS = ("max", "min", "median", "kthvalue", "mode", "sort", "topk", "clone", "scatter")
# These subtract a mean. Of equal elements that leaves only rounding, which no result's nudge shows.
_CENTRING = re.compile(r"native_(batch|layer|group)_norm|cudnn_batch_norm|(var|std)(_mean)?")


class Nudged(DispatchMode):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = func.overloadpacket.__name__.replace("softmax", "")
        if _CENTRING.fullmatch(name):
            args = (args[0].clone(), *args[1:])
            self._nudge(args[0])
        result = func(*args, **(kwargs or {}))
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
        # Drawing a number for each element of a weight would take longer than the model does.
        count = tensor.numel()
        steps = torch.randint(-1, 2, (min(count, _PERIOD),), generator=self._generator)
        factors = (1 + steps.double() * torch.finfo(tensor.dtype).eps).to(
            tensor.device, tensor.dtype
        )
        factors = factors.repeat(count // _PERIOD + 1)[:count].view(tensor.shape)
        # Whole numbers are masks, counts and positions, which no plan rounds.
        tensor.mul_(factors.masked_fill_(tensor.real.frac() == 0, 1))


def largest_moves(
    answer: Mapping[Key, torch.Tensor], nudged: Iterable[Mapping[Key, torch.Tensor]]
) -> dict[Key, torch.Tensor]:
    """For each element of the answer, the farthest that it went."""
    largest: dict[Key, torch.Tensor] = {}
    for trial in nudged:
        for key, other in trial.items():
            if other.shape == answer[key].shape:
                moved = magnitudes(widened(other) - widened(answer[key]))
                largest[key] = torch.maximum(largest.get(key, moved), moved, out=moved)
    return largest


def slack(moved: torch.Tensor, tolerance: float, size: float) -> torch.Tensor:
    """The allowance per element, in a tensor of this `size`. No flipped comparison widens it."""
    # A few trials leave some elements unmoved by chance; wide dtypes can assume the worst.
    usual = moved.max() if tolerance < _NARROW else typical(moved)
    return (_MARGIN * (moved + usual)).clamp(max=tolerance * size)


def around_zero(dtype: torch.dtype, size: float) -> float:
    """The allowance where all is exactly 0, as `x - x` is however `x` of this `size` is nudged."""
    last_place = torch.finfo(dtype).eps
    return _MARGIN * last_place * size if _MARGIN * last_place < _NARROW else 0
