"""Estimated activations against what autograd really keeps, and against published formulas."""

import collections
import math

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import hp_explore as hp
from tests.support.models import FAMILIES, tiny


def really_kept(model, call, has_mask=False):
    """Bytes of the distinct blocks of memory that autograd holds, the model's own aside."""
    own = {t.untyped_storage().data_ptr() for t in (*model.parameters(), *model.buffers())}
    blocks = {}

    def pack(tensor):
        blocks[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    # In float32, a GPU has no fused attention for fewer KV heads than heads. The CPU has one.
    config = getattr(model, "config", None)
    is_grouped = getattr(config, "num_key_value_heads", 0) not in (
        0,
        getattr(config, "num_attention_heads", 0),
    )
    kernels = [SDPBackend.MATH] + [SDPBackend.FLASH_ATTENTION] * (has_mask or not is_grouped)
    with sdpa_kernel(kernels), torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
        call()
    return sum(block.nbytes() for address, block in blocks.items() if address not in own)


def estimated(program, plan=None, **options):
    plan = plan or hp.Plan(hp.Mesh(dp=1))
    return hp.infer(program, plan).cost(**options).memory["activations"]


# T5 learns its attention bias: the CPU's fused kernel refuses that, and a GPU's does not.
CASES = [(f, a) for f in FAMILIES for a in ("eager", "sdpa") if (f, a) != ("t5", "sdpa")]


@pytest.mark.parametrize(("family", "attention"), CASES)
def test_transformers_keep_what_is_estimated(family, attention):
    model, inputs = tiny(family, attn_implementation=attention)
    want = really_kept(model, lambda: model(**inputs))
    assert estimated(hp.trace(model, (), inputs)) == pytest.approx(want, rel=0.05)


def test_padding_mask_and_loss_are_counted():
    model, inputs = tiny("llama")
    mask = torch.ones_like(inputs["input_ids"])
    mask[0, :3] = 0
    inputs |= {"attention_mask": mask, "labels": inputs["input_ids"].clone()}
    want = really_kept(model, lambda: model(**inputs), has_mask=True)  # Which repeats the KV heads.
    assert estimated(hp.trace(model, (), inputs)) == pytest.approx(want, rel=0.05)


def test_convolutions_with_norms_pooling_and_writes_in_place():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 3),
        nn.GroupNorm(2, 8),
        nn.SiLU(),
        nn.Flatten(),
        nn.Linear(200, 10),
    )
    images = torch.randn(4, 3, 16, 16)
    want = really_kept(model, lambda: model(images))
    assert estimated(hp.trace(model, (images,))) == pytest.approx(want, rel=0.05)


def test_frozen_weights_need_no_inputs_kept():
    model, inputs = tiny("llama")
    everything = estimated(hp.trace(model, (), inputs))
    for name, weight in model.named_parameters():
        weight.requires_grad_("layers.1.self_attn.q_proj" in name)
    want = really_kept(model, lambda: model(**inputs))
    assert want < everything / 2
    assert estimated(hp.trace(model, (), inputs)) == pytest.approx(want, rel=0.05)


def test_a_data_parallel_rank_keeps_what_its_own_batch_would():
    model, inputs = tiny("llama")
    plan = hp.Plan(hp.Mesh(dp=2), inputs=["[dp, _]"])
    own = inputs | {"input_ids": inputs["input_ids"][:2].clone()}
    want = really_kept(model, lambda: model(**own))
    assert estimated(hp.trace(model, (), inputs), plan) == pytest.approx(want, rel=0.05)


class Layer(nn.Module):
    """The layer of Korthikanti et al. 2022, figure 2, with its attention scores stored."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        normed = self.norm1(x)
        q, k, v = (
            project(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        scores = self.dropout((q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1))
        x = x + self.dropout(self.out((scores @ v).transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(nn.functional.gelu(self.up(self.norm2(x)))))


S, B, H, A, LAYERS = 2048, 4, 6144, 64, 3  # Their 22B model, but for its depth.


@pytest.fixture(scope="module")
def stack():
    with torch.device("meta"):
        model = nn.Sequential(*(Layer(H, A) for _ in range(LAYERS))).bfloat16()
        return hp.trace(model, (torch.empty(B, S, H, dtype=torch.bfloat16, requires_grad=True),))


def megatron(t):
    params = {"*.{q,k,v,up}.weight": "[tp, _]", "*.{q,k,v,up}.bias": "[tp]"}
    params |= {"*.{out,down}.weight": "[_, tp]"}
    outputs = {"*.{out,down}": {0: "[_, _, _]"}}
    return hp.Plan(hp.Mesh(tp=t), params=params, module_outputs=outputs)


def test_korthikanti_unsharded(stack):
    want = S * B * H * (34 + 5 * A * S / H)
    assert estimated(stack) / LAYERS == pytest.approx(want, rel=0.005)


@pytest.mark.parametrize("t", [2, 8])
def test_korthikanti_under_tensor_parallelism(stack, t):
    want = S * B * H * (10 + 24 / t + 5 * A * S / (H * t))
    assert estimated(stack, megatron(t)) / LAYERS == pytest.approx(want, rel=0.005)


@pytest.mark.parametrize(("recompute", "scores"), [(None, 5 * A * S / H), ("attention", 0)])
def test_korthikanti_under_megatrons_sequence_parallelism(stack, recompute, scores):
    plan = hp.preset(stack, hp.Mesh(tp=8), tensor="tp", sequence=True, recompute=recompute)
    modules = hp.infer(stack, plan).cost(trainer="megatron").memory_by_module()
    second_layer = sum(own["activations"] for name, own in modules.items() if name[:1] == "1")
    assert second_layer == pytest.approx(S * B * H * (34 + scores) / 8, rel=0.005)


def test_recomputing_pointwise_calls_drops_the_results_of_norms_and_activations(stack):
    two_norms_and_gelu = S * B * H * (2 + 2 + 8)
    assert estimated(stack) - estimated(stack, recompute="pointwise") >= LAYERS * two_norms_and_gelu


def test_a_model_without_numbered_modules_recomputes_its_children():
    blocks = {name: nn.Sequential() for name in ("down", "up")}
    for block in blocks.values():
        block.add_module("linear", nn.Linear(64, 64))
        block.add_module("gelu", nn.GELU())
    program = hp.trace(nn.Sequential(collections.OrderedDict(blocks)), (torch.randn(8, 64),))
    # Each block saves its input and the GELU's. Recomputed, only one has the GELU's at a time.
    assert (estimated(program), estimated(program, recompute=True)) == (4 * 2048, 3 * 2048)


def test_full_recomputation_keeps_each_input_and_one_whole_layer(stack):
    inputs, layer = 2 * S * B * H, S * B * H * (34 + 5 * A * S / H)
    want = LAYERS * inputs + layer - inputs
    assert estimated(stack, recompute=True) == pytest.approx(want, rel=0.005)


def test_recomputing_by_pattern_keeps_what_torch_checkpoint_does():
    model, inputs = tiny("llama", num_hidden_layers=4)
    program = hp.trace(model, (), inputs)
    mlps = [layer.mlp for layer in model.model.layers]
    hidden = torch.randn(*inputs["input_ids"].shape, model.config.hidden_size, requires_grad=True)
    one_inside = really_kept(model, lambda: mlps[0](hidden)) - hidden.nbytes
    for mlp in mlps:
        mlp.forward = lambda x, inner=mlp.forward: torch.utils.checkpoint.checkpoint(
            inner, x, use_reentrant=True
        )
    want = really_kept(model, lambda: model(**inputs)) + one_inside
    assert estimated(program, recompute="*.mlp") == pytest.approx(want, rel=0.02)


def test_inference_holds_only_what_is_alive_together():
    model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 32), nn.Linear(32, 4))
    program = hp.trace(model, (torch.randn(10, 8),))
    # The caller's input, and the operand and result of the ReLU.
    assert estimated(program, training=False) == 10 * (8 + 64 + 64) * 4
