"""Random stacks of layers that look alike, and read sizes, attributes and dtypes."""

HEADER = """import math

import torch
import torch.nn.functional as F
from torch import nn

GAIN = 1.5
"""
WIDTH = 8
# Many equal a size or a shard's, so that different code makes the same calls.
ATTRIBUTES = {
    "window": (None, 4, 8, 8),
    "dim": (0, 1, 2),
    "scale": (0.5, 1.0, 2.0, 8.0),
    "flag": (False, True),
    "mode": ("a", "b"),
}
_SIZES = (
    *("x.shape[0]", "x.size(1)", "x.shape[-1]", "y.shape[-1]", "len(x)", "x.numel()"),
    *("x.shape[self.dim]", "(self.window or x.shape[1])", "self.up.weight.shape[0]"),
    *("x.shape[0] * x.shape[1]", "y.shape[:2].numel()"),
)
_LIMITS = (1, 2, 3, 4, 6, 8, 12, 16, 20, 40, 100, 300)
_CHANGES = (
    *("y * 0.5", "y.tanh()", "y - y.mean(0)", "y.cumsum(1) / 4", "y.softmax(-1)", "y.flip(1)"),
    *("y + y.amax(1, keepdim=True)", "y.softmax(self.dim)", "y.float().double()", "y.double()"),
    *("y * self.scale", "y + self.scale", "y * GAIN", "F.leaky_relu(y, self.scale)"),
    *("y + torch.arange(y.shape[1]).view(-1, 1) / 8", "y.reshape(len(y), -1).view(y.shape)"),
)


def _number(rng):
    size, limit = rng.choice(_SIZES), rng.choice(_LIMITS)
    forms = [size] * 5 + [f"min({size}, {limit})", f"max({size}, {limit})", f"({size}) ** 0.5"]
    forms += [f"(({size}) % {limit} + 1)", f"(({size}) // {limit} + 1)", f"(1.0 * {size})"]
    forms += [f"math.sqrt({size})", f"math.ceil({size} / {limit})", f"int({size} * self.scale + 1)"]
    return rng.choice(forms)


def _condition(rng):
    test = rng.choice(("==", "!=", "<", "<=", ">", ">="))
    by_size = f"{_number(rng)} {test} {rng.choice((*_LIMITS, *_LIMITS, _number(rng)))}"
    by_state = ("self.flag", "self.mode == 'a'", "self.scale > 1", "self.window is None")
    return rng.choice([by_size] * 6 + [*by_state, "self.training", "y.dtype == torch.float64"])


def _statement(rng):
    change, kind = rng.choice(_CHANGES), rng.random()
    if kind < 0.3:
        return [f"y = y / ({_number(rng)})"]
    if kind < 0.65:
        return [f"if {_condition(rng)}:", f"    y = {change}"]
    return [f"y = {change}"] if kind < 0.95 else ["self.calls += 1"]


def random_layers(rng):
    """A file that defines `Model` and `inputs()`, whose one tensor is [batch, sequence, 8]."""
    body = [line for _ in range(rng.randint(1, 3)) for line in _statement(rng)]
    first = {name: rng.choice(values) for name, values in ATTRIBUTES.items()}
    layers = [
        {k: rng.choice(ATTRIBUTES[k]) if rng.random() < 0.4 else v for k, v in first.items()}
        for _ in range(rng.randint(1, 4))
    ]
    result = rng.choice(["x", "x", "x", "x.square().mean()", "x.sum(1)", "x.double().sum()"])
    shape = (rng.choice((4, 8)), rng.choice((4, 8, 16)), WIDTH)
    return f"""{HEADER}

class Layer(nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        self.up, self.down, self.calls = nn.Linear({WIDTH}, 8), nn.Linear(8, {WIDTH}), 0
        vars(self).update(attributes)

    def forward(self, x):
        y = self.up(x)
{chr(10).join(f"        {line}" for line in body)}
        return x + self.down(y)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer(**each) for each in {layers})
        self.double()

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return {result}


def inputs():
    return (torch.randn({shape}, dtype=torch.float64),)
"""
