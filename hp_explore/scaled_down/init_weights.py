"""Random values for the weights and inputs of a scaled-down model."""

import math
from collections.abc import Callable

import torch
from torch import nn

from hp_explore.graph.torch_private import own_tensors

HALVES = (torch.float16, torch.bfloat16)


def change_tensors(model: nn.Module, change: Callable[[str, torch.Tensor], torch.Tensor]) -> None:
    """Replace each parameter and buffer by `change(name, tensor)`. Tied weights stay tied."""
    changed: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules():
        for tensors in own_tensors(module):
            for name, tensor in tensors.items():
                if tensor is None:
                    continue
                if tensor not in changed:
                    new = change(name, tensor).detach().requires_grad_(tensor.requires_grad)
                    is_weight = isinstance(tensor, nn.Parameter)
                    changed[tensor] = nn.Parameter(new, new.requires_grad) if is_weight else new
                tensors[name] = changed[tensor]


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` in float32 if it has 16 bits, whose rounding would hide a small fault."""
    if tensor.dtype not in HALVES:
        return tensor
    return tensor.detach().float().requires_grad_(tensor.requires_grad)


def random_weight(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Values that keep a layer's outputs near 1. No bias is zero and no norm weight is one."""
    if not tensor.is_meta:
        return tensor
    shape = tensor.shape
    if not tensor.is_floating_point():
        return torch.ones_like(tensor, device="cpu")
    if tensor.ndim > 1:
        terms = max(*shape[-2:], math.prod(shape[1:]) if tensor.ndim > 3 else 1)
        return (torch.randn(shape, device="cpu") * terms**-0.5).to(tensor.dtype)
    return (torch.randn(shape, device="cpu") / 8 + ("bias" not in name)).to(tensor.dtype)


def random_input(tensor: torch.Tensor, words: int) -> torch.Tensor:
    if not tensor.is_meta:
        return tensor
    if tensor.is_floating_point() or tensor.is_complex():
        data = torch.randn(tensor.shape, dtype=tensor.dtype, device="cpu")
        return data.requires_grad_(tensor.requires_grad)
    return torch.randint(words, tensor.shape, device="cpu").to(tensor.dtype)
