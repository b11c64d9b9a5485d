"""Presets on models whose names say nothing, written in ways that transformers does not use."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hp_explore as hp
from tests.support.kinds import assert_runs_right, kinds, under_preset

WIDTH, HEADS, SIZE = 32, 4, 8


def three_blocks(fused):
    v, k, q = fused.chunk(3, -1)
    return [each.unflatten(-1, (HEADS, SIZE)).transpose(1, 2) for each in (q, k, v)]


def head_by_head(fused):
    return fused.unflatten(-1, (HEADS, 3 * SIZE)).transpose(1, 2).split(SIZE, -1)


def unbound(fused):
    return fused.reshape(*fused.shape[:2], 3, HEADS, SIZE).permute(2, 0, 3, 1, 4).unbind(0)


def indexed(fused):
    stacked = fused.view(*fused.shape[:2], 3, HEADS, SIZE).permute(2, 0, 3, 1, 4)
    return stacked[0], stacked[1], stacked[2]


def grouped(fused):
    groups = fused.unflatten(-1, (2, 6, SIZE))
    q = groups[:, :, :, :4].flatten(2, 3)
    k, v = groups[:, :, :, 4], groups[:, :, :, 5]
    repeated = [each.repeat_interleave(4, 2) for each in (k, v)]
    return [each.transpose(1, 2) for each in (q, *repeated)]


class Layer(nn.Module):
    def __init__(self, unpack, written_out=False, side_by_side=False):
        super().__init__()
        self.unpack, self.written_out, self.side_by_side = unpack, written_out, side_by_side
        self.a = nn.Linear(WIDTH, 3 * WIDTH)
        self.b = nn.Linear(WIDTH * (2 if unpack is grouped else 1), WIDTH)
        self.c = nn.Parameter(torch.randn(WIDTH, 96) / 6)
        self.d = nn.Parameter(torch.randn(48, WIDTH) / 6)

    def forward(self, x):
        q, k, v = self.unpack(self.a(F.rms_norm(x, (WIDTH,))))
        if self.written_out:
            mixed = torch.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        attended = self.b(mixed.transpose(1, 2).flatten(2))
        stream = x if self.side_by_side else x + attended
        wide = (stream * stream.square().mean(-1, keepdim=True).rsqrt()) @ self.c
        fed = (wide[..., :48] * wide[..., 48:].sigmoid()) @ self.d
        return x + (attended + fed) if self.side_by_side else stream + fed


def traced(*layers, shape=(4, 6, WIDTH)):
    return hp.trace(nn.Sequential(*layers), (torch.randn(shape),))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("unpack", [three_blocks, head_by_head, unbound, indexed, grouped])
@pytest.mark.parametrize("written_out", [False, True])
def test_fused_qkv_is_followed_in_whatever_order_the_model_cuts_it(unpack, written_out):
    program = traced(nn.Linear(WIDTH, WIDTH), *(Layer(unpack, written_out) for _ in range(2)))
    sharded = under_preset(program, {"dp": 2, "tp": 2}, data="dp", tensor="tp")
    assert kinds(sharded) == ["all_reduce"] * 4
    assert str(sharded.params["0.weight"]) == "[_, _]"
    assert_runs_right(sharded)


@pytest.mark.parametrize("written_out", [False, True])
@pytest.mark.parametrize("roles", [{"tensor": "x", "sequence": True}, {"context": "x"}])
def test_tokens_are_split_where_no_module_marks_the_border(written_out, roles):
    program = traced(*(Layer(three_blocks, written_out) for _ in range(2)))
    sharded = under_preset(program, {"x": 2}, **roles)
    expected = {"all_to_all"} if "context" in roles else {"all_gather", "reduce_scatter"}
    assert (set(kinds(sharded)), str(sharded.outputs[0])) == (expected, "[_, x, _]")
    assert_runs_right(sharded)


def test_attention_beside_the_mlp_needs_one_all_reduce():
    program = traced(Layer(three_blocks, side_by_side=True))
    assert kinds(under_preset(program, {"tp": 2}, tensor="tp")) == ["all_reduce"]


def test_a_plain_stack_is_paired_column_then_row():
    layers = [each for _ in range(4) for each in (nn.Linear(WIDTH, WIDTH), nn.GELU())]
    sharded = under_preset(traced(*layers), {"tp": 4}, tensor="tp")
    assert [str(sharded.params[f"{n}.weight"]) for n in (0, 2, 4, 6)] == ["[tp, _]", "[_, tp]"] * 2


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x**3


class Between(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def test_gate_and_up_may_be_interleaved():
    gated = Between(lambda x: x[..., ::2].sigmoid() * x[..., 1::2])
    program = traced(nn.Linear(WIDTH, 48), gated, nn.Linear(24, WIDTH))
    sharded = under_preset(program, {"tp": 4}, tensor="tp")
    assert (str(sharded.params["0.weight"]), kinds(sharded)) == ("[tp, _]", ["all_reduce"])
    assert_runs_right(sharded)


@pytest.mark.parametrize("size", [6, 8, 9, 12])
@pytest.mark.parametrize("taken", [slice(1, None, 2), slice(2, None, 2), slice(-3, None, 3)])
def test_a_stride_is_right_wherever_the_shards_end(size, taken):
    program = hp.trace(lambda x: x[taken], (torch.randn(size, requires_grad=True),))
    for layout in ("[a]", "[b]", "[a*b]", f"[(2+{size - 2})*a]", f"[(3+{size - 3})*a]"):
        assert_runs_right(hp.infer(program, hp.Plan(hp.Mesh(a=2, b=3), inputs=[layout])))


def test_weights_are_split_around_an_activation_without_a_rule():
    program = traced(nn.Linear(WIDTH, 48), Between(Cube.apply), nn.Linear(48, WIDTH))
    sharded = under_preset(program, {"tp": 2}, tensor="tp")
    assert [str(sharded.params[f"{n}.weight"]) for n in (0, 2)] == ["[tp, _]", "[_, tp]"]
    assert_runs_right(sharded, backward=False)


def test_a_lone_projection_is_split_by_columns():
    sharded = under_preset(traced(nn.Linear(WIDTH, 8)), {"tp": 4}, tensor="tp")
    assert (str(sharded.outputs[0]), kinds(sharded)) == ("[_, _, tp]", [])


def test_convolutions_pair_up_through_a_batch_norm():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3)
    program = traced(*layers, shape=(4, 3, 8, 8))
    sharded = under_preset(program, {"dp": 2, "tp": 2}, data="dp", tensor="tp")
    assert (str(sharded.params["1.weight"]), str(sharded.inputs[0])) == ("[tp]", "[dp, _, _, _]")
    assert_runs_right(sharded)


class Adapted(nn.Linear):
    def __init__(self, inner, outer):
        super().__init__(inner, outer)
        self.a, self.b = nn.Linear(inner, 4, bias=False), nn.Linear(4, outer, bias=False)

    def forward(self, x):
        return super().forward(x) + self.b(self.a(x))


def test_low_rank_adapters_follow_the_projections_that_they_adapt():
    program = traced(Adapted(WIDTH, 64), nn.GELU(), Adapted(64, WIDTH))
    sharded = under_preset(program, {"tp": 2}, tensor="tp")
    assert [str(sharded.params[name]) for name in ("0.weight", "2.weight")] == [
        "[tp, _]",
        "[_, tp]",
    ]
    assert kinds(sharded) == ["all_reduce"]
    assert_runs_right(sharded)


@pytest.mark.parametrize(("batch_first", "batch"), [(True, "[dp, _, _]"), (False, "[_, dp, _]")])
def test_torchs_own_transformer_is_split_on_its_real_batch(batch_first, batch):
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 64, dropout=0.0, batch_first=batch_first)
    sharded = under_preset(traced(layer), {"dp": 2, "tp": 2}, data="dp", tensor="tp")
    assert str(sharded.inputs[0]) == batch
    assert str(sharded.params["0.self_attn.in_proj_weight"]) == "[3*tp, _]"
    assert kinds(sharded) == ["all_reduce"] * 2
    assert_runs_right(sharded)


def test_a_mask_that_has_the_batchs_size_by_chance_stays_whole():
    def attend(x, mask):
        return F.scaled_dot_product_attention(x, x, x, mask)

    program = hp.trace(attend, (torch.randn(4, 2, 4, 8), torch.randn(4, 4)))
    sharded = under_preset(program, {"dp": 2}, data="dp")
    assert [str(layout) for layout in sharded.inputs] == ["[dp, _, _, _]", "[_, _]"]


def test_a_model_without_weights_has_nothing_to_split():
    with pytest.raises(hp.PlanError, match="nothing for tensor= to do"):
        hp.preset(traced(nn.ReLU()), hp.Mesh(tp=2), tensor="tp")


class Unusual(nn.Module):
    """Attention, a gated MLP and a linear layer with no residual between them."""

    def __init__(self, values=None, biased=False):
        super().__init__()
        self.q, self.k, self.o = (nn.Linear(WIDTH, size) for size in (WIDTH, 2 * SIZE, WIDTH))
        self.v = nn.ModuleList(nn.Linear(WIDTH, size) for size in values or [2 * SIZE])
        self.bias = nn.Linear(2 * SIZE, 2) if biased else None
        self.norm, self.last = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gate, self.up, self.down = (nn.Linear(*x) for x in [(WIDTH, 64)] * 2 + [(64, WIDTH)])

    def forward(self, x):
        values = torch.cat([v(x) for v in self.v], -1) if len(self.v) > 1 else self.v[0](x)
        q, k, v = (
            y.unflatten(-1, (-1, SIZE)).transpose(1, 2) for y in (self.q(x), self.k(x), values)
        )
        mask = None
        if self.bias:
            by_head = self.bias(v.transpose(1, 2).flatten(2)).transpose(1, 2)
            mask = by_head.repeat_interleave(2, 1)[:, :, None]
        mixed = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        y = self.norm(self.o(mixed.transpose(1, 2).flatten(2)))
        return x + self.last(self.down(self.gate(y).sigmoid() * self.up(y)))


@pytest.mark.parametrize(
    ("options", "special"),
    [
        ({}, {"v.0": "[tp, _]"}),
        ({"values": [SIZE, SIZE]}, {}),
        ({"biased": True}, {"bias": "[_, tp]"}),
    ],
    ids=["no residuals", "a weight for each KV head", "a mask from the values"],
)
def test_each_block_is_paired_as_in_megatron_and_nothing_is_gathered(options, special):
    program = traced(Unusual(**options))
    sharded = hp.infer(program, hp.preset(program, hp.Mesh(tp=2), tensor="tp"))
    expected = dict.fromkeys(["q", "k", "gate", "up"], "[tp, _]") | special
    expected |= dict.fromkeys(["o", "down"], "[_, tp]")
    assert {name: str(sharded.params[f"0.{name}.weight"]) for name in expected} == expected
    assert "all_gather" not in {c.kind for c in sharded.collectives if c.phase == "forward"}
    assert sharded.run(backward=True).ok
