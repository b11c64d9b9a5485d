"""Recognises calls whose operands say more than their shapes, from how those were made."""

from typing import Any

import torch

from hp_explore.capture.calls.proxies import Proxies
from hp_explore.graph.known_values import is_range

_MOST_PIECES = 32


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


def coarser_split(proxies: Proxies, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    """A larger size for a split into very many pieces, as in a loop that bounds memory."""
    pieces, dim = proxies.assumed.pieces, args[2] if args[2:] else kwargs.get("dim", 0)
    if not pieces or len(args) < 2 or type(args[1]) is not int or proxies.recorder.scope.in_body:
        return None
    size = proxies.traced(args[0]).value.type.shape[dim]
    return size // pieces + 1 if size > _MOST_PIECES * args[1] > 0 else None
