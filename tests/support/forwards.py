"""Forwards as people write them, each with a plan, for the tests of generated code."""

import collections
import dataclasses
import functools
import linecache

import torch
import torch.nn.functional as F
from torch import nn

import hp_explore as hp
from hp_explore.codegen.emit.listing import Form
from tests.support.exported import inferred
from tests.support.small_models import HOSTILE, Stack, hostile_model

MESH = hp.Mesh(dp=2, tp=2)
BATCH = {"inputs": ["[dp, _, _]"], "outputs": ["[dp, _, _]"]}
MEGATRON = {"*up.weight": "[tp, _]", "*up.bias": "[tp]", "*down.weight": "[_, tp]"}
GAIN = 0.5


def tokens(batch=4, length=6):
    return torch.randn(batch, length, 8, requires_grad=True)


def doubled(forward):
    @functools.wraps(forward)
    def call(*args, **kwargs):
        return 2 * forward(*args, **kwargs)

    return call


def softened(x):
    return (2 * x).softmax(-1) * 3


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


class Gated(Mlp):
    def __init__(self):
        super().__init__()
        self.gate_up = nn.Linear(8, 16)

    def forward(self, x: torch.Tensor, scale: "float" = GAIN) -> torch.Tensor:
        """Gated, größer und schöner."""
        # Both halves read the same x.
        größe = self.up(x) * torch.sigmoid(self.gate_up(x))  # trailing — comment
        return self.down(
            größe * scale,
        )


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.width = 4, 8
        self.qkv, self.down = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = self.qkv(x).split(self.width, dim=-1)
        q, k, v = (t.view(batch, length, self.heads, 2).transpose(1, 2) for t in (q, k, v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.down(y.transpose(1, 2).reshape(batch, length, width))


class Heads(Attention):
    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = self.qkv(x).split(self.width, dim=-1)
        shape = (batch, length, self.heads, width // self.heads)
        q = q.view(shape).transpose(1, 2)
        k = k.view(shape).transpose(1, 2)
        v = v.view(batch, length, self.heads, -1).transpose(1, 2)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.down(y.transpose(1, 2).reshape(batch, length, width))


class Inherits(Mlp):
    @doubled
    def forward(self, x):
        return super().forward(x).relu()


@dataclasses.dataclass
class Result:
    hidden: torch.Tensor
    note: str


Pair = collections.namedtuple("Pair", "first second")


class ReturnsByKey(Mlp):
    def both(self, x):
        hidden = self.up(x)
        return {"hidden": hidden, "pair": Pair(hidden.tanh(), 3)}

    def forward(self, x):
        return self.both(x)


class TakesContainers(Mlp):
    def forward(self, pair, *rest, **named):
        mixed = (pair[0] + pair[1]).cumsum(1) * rest[0] + named["extra"]
        return Result(self.up(mixed), "done")


class MovesInHelper(Mlp):
    def forward(self, x):
        return softened(self.up(x)) + 1


class DividesByBatch(Mlp):
    def forward(self, x):
        return self.up(x) / x.shape[0]


class BranchesOnBatch(Mlp):
    def forward(self, x):
        return self.up(x).tanh() if len(x) > 2 else self.up(x).sin()


class BranchesOnLength(Mlp):
    def forward(self, x):
        hidden = self.up(x)
        return self.down(hidden.flip(-1) if x.shape[1] > 16 else hidden)


class FixedBatch(Mlp):
    def forward(self, x):
        return self.down(self.up(x)) * torch.arange(4).view(4, 1, 1)


class SharesAModule(Mlp):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8, elementwise_affine=False)
        self.soft = nn.Softmax(-1)

    def forward(self, x):
        return self.down(self.soft(self.up(self.soft(self.norm(x)))))


class Loop(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(8, 8) / 3 for _ in range(3))

    def forward(self, x):
        for weight in self.weights:
            x = (x @ weight).softmax(-1)
        return x


class Counts(Mlp):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(6)
        self.register_buffer("steps", torch.ones(()))
        self.mask = torch.linspace(0, 1, 16)

    def forward(self, x):
        hidden = self.up(self.norm(x)) * self.steps * self.mask
        self.steps = self.steps + 1
        hidden[..., 0, :] *= 2
        return self.down(F.relu(hidden, inplace=True))


class ReadsAValue(Mlp):
    def forward(self, x):
        return self.down(self.up(x) if x.abs().max() < 100 else -self.up(x))


class IndexesInVain(Mlp):
    def __init__(self):
        super().__init__()
        self.rows = nn.Buffer(torch.tensor([3]))

    def forward(self, x):
        x.index_select(0, self.rows)
        return self.down(self.up(x))


class TakesTwo(nn.Module):
    def forward(self, y, x):
        return x - 2 * y


class PassesUnderItsInputsName(Mlp):
    def __init__(self):
        super().__init__()
        self.last = TakesTwo()

    def forward(self, x):
        return self.last(x, x=self.down(self.up(x)))


class Drops(Mlp):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(0.5)

    def forward(self, x):
        return self.drop(self.up(x).exp()), F.dropout(x.exp(), 0.5, self.training)


CELL = """\
import torch
SCALE = {"by": 3}
def shard(x): return x * SCALE["by"]
class Cell(torch.nn.Module):\r
\tdef __init__(self):\r
\t\tsuper().__init__(); self.up = torch.nn.Linear(8, 16); self.down = torch.nn.Linear(16, 8)\r
\tdef forward(self, x): return shard(self.down(self.up(x)).relu())  # one line\r
"""


def from_a_cell(has_source=True):
    """As in a notebook: nothing can import it, and it names a helper as our plumbing does."""
    name = f"<cell {has_source}>"
    if has_source:
        linecache.cache[name] = (len(CELL), None, CELL.splitlines(keepends=True), name)
    exec(compile(CELL, name, "exec"), scope := {"__name__": "__main__"})
    return scope["Cell"]()


def with_hooks():
    model = nn.Sequential(Mlp(), nn.Tanh())
    model[0].up.register_forward_hook(lambda module, args, out: out.softmax(-1))
    model.register_forward_pre_hook(lambda module, args: (args[0] * 2,))
    return model


def closure():
    weight, layer = torch.randn(8, 8), nn.Linear(8, 8)
    return lambda x: layer(x @ weight).sum(0)


def product(a, b):
    out = torch.matmul(a, b)  # the only call
    return out


def _megatron(build, **pins):
    return lambda: inferred(build(), (tokens(),), MESH, **BATCH | {"params": MEGATRON} | pins)


def _containers():
    args = ((tokens(), tokens()), tokens())
    pins = {"inputs": ["[dp, tp, _]", "[dp, _, _]", "[_, _, _]", "[dp, _, _]"]}
    return inferred(TakesContainers(), args, MESH, {"extra": tokens()}, **pins)


def _hostile():
    escaped = [hp.plan.patterns.escape(name) for name in HOSTILE]
    params = {f"{escaped[0]}.weight": "[tp, _]", f"{escaped[1]}.weight": "[_, tp]"}
    return inferred(*hostile_model(), MESH, inputs=["[dp, _]"], outputs=["[dp, _]"], params=params)


_COLUMN = {"up.weight": "[tp, _]", "up.bias": "[tp]"}
_FUSED = {"qkv.weight": "[3*tp, _]", "qkv.bias": "[3*tp]", "down.weight": "[_, tp]"}
_SEQUENCE = {"inputs": ["[dp, tp, _]"], "outputs": ["[dp, tp, _]"]}

# Each gives a `Sharded`, whose root module has the form that stands beside it.
CASES = {
    "data parallel": (Form.UNTOUCHED, _megatron(Mlp, params={})),
    "stack": (Form.UNTOUCHED, _megatron(Stack)),
    "row sum": (Form.EDITED, _megatron(Mlp)),
    "shared gather": (Form.EDITED, _megatron(Gated, **_SEQUENCE)),
    "fused heads": (Form.EDITED, _megatron(Heads, params=_FUSED)),
    "sizes in a generator": (Form.PRINTED, _megatron(Attention, params=_FUSED)),
    "decorated and inherited": (Form.EDITED, _megatron(Inherits)),
    "containers": (Form.EDITED, _containers),
    "divides by the batch": (Form.EDITED, _megatron(DividesByBatch, params={})),
    "loop": (Form.EDITED, _megatron(Loop, params={"weights.*": "[tp, _]"})),
    "notebook cell": (Form.EDITED, _megatron(from_a_cell)),
    "function": (
        Form.EDITED,
        lambda: inferred(
            product,
            (torch.randn(4, 6), torch.randn(6, 5, requires_grad=True)),
            MESH,
            inputs=["[dp, tp]", "[tp, _]"],
            outputs=["[dp, _]"],
        ),
    ),
    "result by key": (
        Form.WRAPPED,
        _megatron(ReturnsByKey, params=_COLUMN, outputs=["[dp, _, tp]", "[dp, _, _]"]),
    ),
    "no source": (Form.PRINTED, _megatron(lambda: from_a_cell(has_source=False))),
    "move in a helper": (Form.PRINTED, _megatron(MovesInHelper, params=_COLUMN)),
    "branch on the batch": (Form.PRINTED, _megatron(BranchesOnBatch, params={})),
    "one module in two layouts": (Form.PRINTED, _megatron(SharesAModule)),
    "buffers and writes": (None, _megatron(Counts)),
    "reads a value": (Form.PRINTED, _megatron(ReadsAValue)),
    "unused index": (Form.PRINTED, _megatron(IndexesInVain)),
    "hooks": (Form.PRINTED, _megatron(with_hooks)),
    "closure": (Form.PRINTED, _megatron(closure, params={}, outputs=["[_, _]"])),
    "returned twice": (
        None,
        _megatron(
            lambda: lambda x: (x.sin(),) * 2, params={}, outputs=["[dp, _, _]", "[_, tp, _]"]
        ),
    ),
    "hostile names": (None, _hostile),
}


@functools.cache
def case(name):
    torch.manual_seed(0)
    return CASES[name][1]()
