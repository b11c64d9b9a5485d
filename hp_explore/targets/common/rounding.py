"""Telling rounding from an error: the same calls in float64, or on inputs perturbed by ULPs."""

import contextlib
import itertools
from typing import Any

import torch

from hp_explore.graph.program import Program
from hp_explore.graph.pytree import substitute
from hp_explore.graph.torch_private import DispatchMode, tree_map_only, written_arguments
from hp_explore.graph.walk import calls_in
from hp_explore.targets.common.reductions import is_inexact


def narrowest_dtype(program: Program) -> torch.dtype:
    """The float type of the program that rounds most."""
    made = (value for call in calls_in(program.root, into_bodies=True) for value in call.results)
    dtypes = {value.type.dtype for value in (*program.sources, *made)} | {torch.float64}
    return max(filter(is_inexact, dtypes), key=lambda dtype: torch.finfo(dtype).eps).to_real()


def cast_floats(item: Any, real: torch.dtype = torch.float64) -> Any:
    """A float tensor or dtype as `real`, or as its complex form. Anything else stays as it is."""
    if isinstance(item, torch.Tensor):
        dtype = cast_floats(item.dtype, real)
        return item if dtype == item.dtype else item.to(dtype)
    if isinstance(item, torch.dtype) and is_inexact(item):
        return real.to_complex() if item.is_complex else real
    return item


def computing_in_float64(wanted: bool) -> contextlib.AbstractContextManager[Any]:
    return _Float64() if wanted else contextlib.nullcontext()


class _Float64(DispatchMode):
    """Every kernel takes and gives float64, whatever dtype it is asked for."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = substitute((args, kwargs or {}), cast_floats)
        if func is torch.ops.aten._grouped_mm.default:
            return _grouped_product(*args, **kwargs)
        try:
            result = func(*args, **kwargs)
        except RuntimeError:  # Some kernels have no float64 form.
            if func.is_view or written_arguments(func, args, kwargs):
                raise
            args, kwargs = substitute((args, kwargs), lambda x: cast_floats(x, torch.float32))
            result = func(*args, **kwargs)
        return tree_map_only(torch.Tensor, cast_floats, result)


def _grouped_product(
    a: torch.Tensor, b: torch.Tensor, offs: Any = None, bias: None = None, out_dtype: Any = None
) -> torch.Tensor:
    """`grouped_mm`, which has no float64 form. In float32, its rounding would pass for an error."""
    if offs is None:
        return a @ b
    groups = [slice(*ends) for ends in itertools.pairwise([0, *offs.tolist()])]
    if a.ndim == b.ndim:
        return torch.stack([a[:, group] @ b[group] for group in groups])
    if a.ndim == 3:
        return _grouped_product(b.T, a.mT, offs).T.contiguous()
    result = a.new_zeros(len(a), b.size(-1))
    for group, matrix in zip(groups, b, strict=True):
        result[group] = a[group] @ matrix
    return result


def shrunk(tensor: torch.Tensor, fraction: float) -> torch.Tensor:
    """`tensor` times `1 - fraction`, so that all that is computed from it rounds differently.

    One common factor preserves ties and probabilities. Integral values stay as they are, since they
    may be masks, counts or positions.
    """
    if not fraction or not is_inexact(tensor.dtype):
        return tensor
    exact = cast_floats(tensor.detach())
    return exact.where(exact.real.frac() == 0, exact * (1 - fraction)).to(tensor.dtype)
