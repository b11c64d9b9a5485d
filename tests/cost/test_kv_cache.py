import pytest
import torch
import transformers

import hp_explore as hp
from hp_explore.views.workbench import charts

LAYERS, KV_HEADS, HEAD, BATCH, TOKENS = 2, 2, 8, 4, 16
CONFIG = transformers.LlamaConfig(
    num_hidden_layers=LAYERS,
    hidden_size=4 * HEAD,
    num_attention_heads=4,
    num_key_value_heads=KV_HEADS,
    intermediate_size=64,
    vocab_size=64,
)
MODEL = transformers.LlamaForCausalLM(CONFIG).eval()
IDS = torch.zeros(BATCH, TOKENS, dtype=torch.int64)


def cache_bytes(tokens):
    return LAYERS * 2 * BATCH * KV_HEADS * tokens * HEAD * 4


def cost_of(program, mesh, **roles):
    return hp.infer(program, hp.preset(program, mesh, **roles)).cost(training=False)


@pytest.fixture(scope="module")
def prefill():
    return hp.trace(MODEL, (), {"input_ids": IDS, "use_cache": True})


@pytest.mark.parametrize(
    ("mesh", "roles", "shards"),
    [
        (hp.Mesh(x=1), {}, 1),
        (hp.Mesh(dp=2, tp=2), {"data": "dp", "tensor": "tp"}, 4),
        (hp.Mesh(dp=1), {"data": "dp", "precision": "bf16"}, 2),
        (hp.Mesh(pp=2), {"pipeline": "pp", "microbatches": 4}, 2),
    ],
)
def test_a_returned_cache_holds_the_entire_batch_in_shards(prefill, mesh, roles, shards):
    cost = cost_of(prefill, mesh, **roles)
    assert cost.memory["kv_cache"] == cache_bytes(TOKENS) / shards
    assert "KV cache" in [bar["name"] for bar in charts.memory_figure({"plan": cost})["data"]]


@pytest.mark.parametrize("static", [False, True])
def test_a_filled_cache_counts_once_and_not_as_parameters(prefill, static):
    cache = transformers.StaticCache(CONFIG, 64) if static else transformers.DynamicCache()
    with torch.no_grad():
        MODEL(IDS, past_key_values=cache)
    decode = hp.trace(MODEL, (), {"input_ids": IDS[:, :1], "past_key_values": cache})
    size = cache_bytes(64 if static else TOKENS + 1)
    memory = cost_of(decode, hp.Mesh(x=1)).memory
    assert memory["kv_cache"] == size
    weights = cost_of(prefill, hp.Mesh(x=1)).memory["params"]
    assert memory["params"] == pytest.approx(weights, abs=64)  # A static cache has counters too.
    sharded = cost_of(decode, hp.Mesh(dp=2, tp=2), data="dp", tensor="tp")
    assert sharded.memory["kv_cache"] == size / 4


def test_a_cache_of_plain_tensors_is_not_an_activation_too():
    def decode(x, kv_cache):
        keys = torch.cat([kv_cache, x], 1)
        return {"scores": (keys @ x.mT).sum(), "kv_cache": keys}

    program = hp.trace(decode, (torch.ones(2, 1, 64), torch.ones(2, 99, 64)))
    memory = hp.infer(program, hp.Plan(hp.Mesh(x=1))).cost(training=False).memory
    assert memory["kv_cache"] == 2 * 100 * 64 * 4
    assert memory["activations"] < 2000
