"""A proxy, which traced code gets in place of a tensor: a meta tensor marked with its cell.

It has no values, so whatever is computed from it out of the tracer's sight has none either, and
cannot pass for a constant. The mark is on its storage, which `Variable(x)` and the like share.
"""

from typing import Any

import torch

_MARK = "_hp_explore_cell"
_META = torch.device("meta")


def new_proxy(like: torch.Tensor, cell: Any) -> torch.Tensor:
    proxy = torch.empty(like.shape, dtype=like.dtype, device=_META)
    setattr(proxy.untyped_storage(), _MARK, cell)
    return proxy


def mark_of(tensor: torch.Tensor) -> Any:
    """The cell of the proxy whose memory `tensor` shares, or None."""
    is_plain = tensor.is_meta and tensor.layout == torch.strided
    return getattr(tensor.untyped_storage(), _MARK, None) if is_plain else None


def give_values(proxy: torch.Tensor, data: torch.Tensor) -> None:
    """Give its values to a proxy that outlives the trace, as in a cache of masks."""
    delattr(proxy.untyped_storage(), _MARK)
    torch.utils.swap_tensors(proxy, data)
