"""Recognises calls whose operands say more than their shapes, from how those were made."""

from typing import Any

import torch

from hp_explore.capture.calls.proxies import Proxies
from hp_explore.graph.known_values import is_range


def numbers_each_row(proxies: Proxies, tensor: torch.Tensor, index: Any) -> int | None:
    """If the subscript is like `[arange(batch)[:, None], columns]`, the range's dimensions."""
    if type(index) is not tuple or len(index) < 2 or not isinstance(index[0], torch.Tensor):
        return None
    rows, shape = proxies.traced(index[0]).value, proxies.traced(tensor).value.type.shape
    if not shape or rows.type.shape[:1] != shape[:1] or not is_range(rows, shape[0]):
        return None
    for entry in index[1:]:
        if isinstance(entry, torch.Tensor):
            kind = proxies.traced(entry).value.type
            if kind.dtype not in (torch.int32, torch.int64) or kind.ndim > rows.type.ndim:
                return None
            if kind.ndim == rows.type.ndim and kind.shape[0] not in (1, shape[0]):
                return None
        elif type(entry) is not int and not (isinstance(entry, slice) and entry == slice(None)):
            return None
    return rows.type.ndim
