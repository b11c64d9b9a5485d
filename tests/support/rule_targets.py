"""Targets for source rules, for `forwards.Mlp`."""

import torch.nn.functional as F
from torch import nn


def fused_mlp(module, x):
    """Calls the layers' own forwards, so that their collectives stay."""
    return module.down(F.gelu(module.up(x)))


def wrong_mlp(module, x):
    return module.down(F.relu(module.up(x)))


def checkpointed(body):
    from torch.utils.checkpoint import checkpoint

    return lambda module, *args: checkpoint(body, module, *args, use_reentrant=False)


class Rebuilt(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.up, self.down = module.up, module.down

    def forward(self, x):
        return fused_mlp(self, x)
