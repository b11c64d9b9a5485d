"""Functions that are recorded in place of an idiom, because they say more than its calls do.

Exported code copies these by their source, so each uses only torch.
"""

from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function_unary


def index_each_row(tensor: torch.Tensor, ndim: int, *indices: Any) -> torch.Tensor:
    """`tensor[arange(len(tensor))[:, None, ...], *indices]`, with a range of `ndim` dimensions."""
    if has_torch_function_unary(tensor):
        return handle_torch_function(index_each_row, (tensor,), tensor, ndim, *indices)
    rows = torch.arange(tensor.size(0), device=tensor.device)
    return tensor[(rows.view(-1, *[1] * (ndim - 1)), *indices)]
