"""Models of a few lines, for tests of exports and of the command line."""

from collections import OrderedDict

import torch
from torch import nn

HOSTILE = (
    "<img src=x onerror=alert(1)>",
    'a"b\'c"""\nimport sys; raise SystemExit  # </script><script>alert(2)</script> [*]{x}\\',
)


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        nn.init.normal_(self.norm.weight, 1, 0.2)

    def forward(self, x):
        return x + self.down(torch.relu(self.up(self.norm(x))))


class Stack(nn.Module):
    def __init__(self, width=8, depth=2):
        super().__init__()
        self.layers = nn.ModuleList(Block(width) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def hostile_model():
    """The arguments of `trace` for an MLP whose modules have `HOSTILE` names."""
    torch.manual_seed(0)
    layers = {HOSTILE[0]: nn.Linear(8, 16), "act": nn.ReLU(), HOSTILE[1]: nn.Linear(16, 8)}
    return nn.Sequential(OrderedDict(layers)), (torch.randn(4, 8),)
