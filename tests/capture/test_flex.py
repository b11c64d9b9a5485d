"""`flex_attention` and attention over packed sequences, and what a window costs."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

import hp_explore as hp
from hp_explore.errors import TraceError

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
DOCUMENTS = torch.tensor([[0] * 3 + [1] * 5, [0] * 6 + [1] * 2])


def blocks(mask_mod, batch=None, tokens=8):
    return create_block_mask(mask_mod, batch, None, tokens, tokens, device="cpu")


class Attention(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.qkv, self.out, self.options = nn.Linear(32, 64), nn.Linear(32, 32), options
        self.slopes = nn.Parameter(torch.randn(4))

    def forward(self, x, documents):
        parts = self.qkv(x).split([32, 16, 16], -1)
        heads = [part.unflatten(-1, (-1, 8)).transpose(1, 2) for part in parts]
        mixed = flex_attention(*heads, enable_gqa=True, **self.options(self, documents))
        return x + self.out(mixed.transpose(1, 2).flatten(2))


WINDOW = blocks(lambda b, h, q, k: (q >= k) & (q - k < 3))
OPTIONS = {
    "window": lambda self, documents: {"block_mask": WINDOW},
    "documents of the batch": lambda self, documents: {
        "block_mask": blocks(lambda b, h, q, k: documents[b, q] == documents[b, k], 2)
    },
    "slopes by head": lambda self, documents: {
        "block_mask": WINDOW,
        "score_mod": lambda score, b, h, q, k: score + self.slopes[h] * (q - k),
    },
}


@pytest.mark.parametrize("name", OPTIONS)
def test_flex_attention_is_sharded_by_batch_and_heads(name):
    model = Attention(OPTIONS[name]).requires_grad_(False)  # The CPU has no backward for it.
    program = hp.trace(model, (torch.randn(2, 8, 32), DOCUMENTS))
    sharded = hp.infer(program, hp.preset(program, hp.Mesh(dp=2, tp=2), data="dp", tensor="tp"))
    assert str(sharded.params["qkv.weight"]) == "[(32+16+16)*tp, _]"
    assert {c.kind for c in sharded.collectives if c.bytes > 64} == {"all_reduce"}
    assert sharded.run().ok


def test_a_mask_function_that_broadcasting_would_change_is_refused():
    starts = torch.tensor([0, 1, 2, 3, 4, 5, 6, 6])

    def options(self, documents):
        return {"block_mask": blocks(lambda b, h, q, k: (starts <= q).sum() == (starts <= k).sum())}

    with pytest.raises(TraceError, match="works on more than single elements"):
        hp.trace(Attention(options), (torch.randn(2, 8, 32), DOCUMENTS))


def seconds(attend, *tensors):
    return hp.infer(hp.trace(attend, tensors), hp.Plan(hp.Mesh(tp=1))).cost("h100").compute


def test_a_window_costs_its_own_pairs_in_flex_and_packed_attention():
    query = torch.empty(64, 64, 2048, 128, dtype=torch.bfloat16, device="meta")
    masks = [
        blocks(lambda b, h, q, k, n=n: (q >= k) & (q - k < n), tokens=2048) for n in (2048, 512)
    ]
    causal, window = (
        seconds(lambda q, mask=mask: flex_attention(q, q, q, block_mask=mask), query)
        for mask in masks
    )
    assert 70 / 136 <= window / causal < 0.8  # Of 16 by 16 blocks; reading takes as long in both.
    packed = torch.empty(1 << 17, 32, 128, dtype=torch.bfloat16, device="meta")
    starts = torch.tensor([0, 1 << 16, 1 << 17], dtype=torch.int32)
    causal, window = (
        seconds(
            lambda q, at, n=n: varlen_attn(q, q, q, at, at, 1 << 16, 1 << 16, window_size=(n, 0)),
            packed,
            starts,
        )
        for n in (-1, 1 << 13)
    )
    assert window / causal == pytest.approx(1 - (7 / 8) ** 2, rel=0.15)


def test_a_sliding_window_saves_time_only_where_the_trainer_passes_it_to_the_kernel():
    def cost(window, trainer):
        config = transformers.MistralConfig(
            num_hidden_layers=1,
            sliding_window=window,
            architectures=["MistralForCausalLM"],
            dtype="bfloat16",
        )
        program = hp.trace(config, batch=1, tokens=65536)
        return hp.infer(program, hp.Plan(hp.Mesh(tp=1))).cost("h100", trainer=trainer).compute

    assert cost(4096, "megatron") < 0.75 * cost(None, "megatron")
    assert cost(4096, "torch") > cost(None, "torch")  # Under a mask, torch computes every pair.
