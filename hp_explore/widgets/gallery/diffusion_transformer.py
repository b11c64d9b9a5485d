"""DiT, the diffusion transformer of Peebles and Xie (2022). transformers has none."""

import math

import torch
import torch.nn.functional as F
from torch import nn

_FREQUENCIES = 128


class Attention(nn.Module):
    def __init__(self, width: int, head_size: int) -> None:
        super().__init__()
        self.head_size = head_size
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.qkv(x).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (-1, self.head_size)).transpose(1, 2) for part in parts)
        return self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def _modulated(x: torch.Tensor, shift: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


class Block(nn.Module):
    def __init__(self, width: int, head_size: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(width, 6 * width)
        self.attn = Attention(width, head_size)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor, condition: torch.Tensor) -> torch.Tensor:
        shift, scale, gate, shift2, scale2, gate2 = self.modulation(condition).chunk(6, dim=-1)
        x = x + gate * self.attn(_modulated(x, shift, scale))
        return x + gate2 * self.mlp(_modulated(x, shift2, scale2))


class DiT(nn.Module):
    """Gives the noise and the variance of each 2 × 2 patch of a latent image."""

    def __init__(self, layers: int, width: int, heads: int, patches: int) -> None:
        super().__init__()
        self.patch = nn.Conv2d(4, width, 2, stride=2)
        self.positions = nn.Parameter(torch.zeros(patches, width), requires_grad=False)
        self.time = nn.Sequential(
            nn.Linear(2 * _FREQUENCIES, width), nn.SiLU(), nn.Linear(width, width)
        )
        self.classes = nn.Embedding(1001, width)
        self.blocks = nn.ModuleList(Block(width, width // heads) for _ in range(layers))
        self.modulation, self.head = nn.Linear(width, 2 * width), nn.Linear(width, 32)

    def forward(
        self, latents: torch.Tensor, steps: torch.Tensor, labels: torch.Tensor
    ) -> torch.Tensor:
        x = self.patch(latents).flatten(2).transpose(1, 2) + self.positions
        exponents = torch.arange(_FREQUENCIES, device=x.device) / _FREQUENCIES
        angles = steps[:, None] * torch.exp(-math.log(10_000) * exponents)
        time = self.time(torch.cat([angles.cos(), angles.sin()], dim=-1).to(x.dtype))
        condition = F.silu(time + self.classes(labels))[:, None]
        for block in self.blocks:
            x = block(x, condition)
        return self.head(_modulated(x, *self.modulation(condition).chunk(2, dim=-1)))
