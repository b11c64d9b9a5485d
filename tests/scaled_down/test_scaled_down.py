"""Scaled-down models: the same calls, the same plan, and small enough to run."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import hp_explore as hp
from hp_explore.scaled_down.build import scale_down
from tests.support.models import llama3_program

MESH = hp.Mesh(dp=2, tp=2)


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def layers_in(program, prefix="model.layers."):
    names = (name.removeprefix(prefix) for name in program.params if name.startswith(prefix))
    return sorted({int(name.partition(".")[0]) for name in names})


def moves(program, plan, module):
    found = hp.infer(program, plan).collectives
    return [(c.phase, c.kind, c.axes) for c in found if f"{c.module}.".startswith(f"{module}.")]


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.width, self.n_heads, self.head_dim = width, heads, width // heads
        self.norm = nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        parts = self.qkv(self.norm(x)).split(self.width, dim=-1)
        heads = [p.unflatten(-1, (self.n_heads, self.head_dim)).transpose(1, 2) for p in parts]
        return x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


def test_the_scaled_down_model_of_llama_3_8b_is_small_real_and_communicates_as_the_original():
    program = llama3_program("8b", layers=8)
    plan = hp.preset(program, MESH, data="dp", tensor="tp")
    small = scale_down(program, plan)
    assert not any(value.data.is_meta for value in small.program.sources)
    assert sum(value.type.numel for value in small.program.params.values()) < 2_000_000
    assert layers_in(small.program) == [0, 7]
    assert moves(small.program, small.plan, "model.layers.7") == moves(
        program, plan, "model.layers.7"
    )
    config = small.program.root.callee.config
    assert (config.num_attention_heads, config.num_key_value_heads) == (32, 8)
    assert "scaled-down twin" in small.note and "6 of the repeated layers" in small.note
    run = hp.infer(small.program, small.plan).run(backward=True)
    assert run.ok and run.max_error < 1e-3  # As bfloat16 could not show.


def test_a_run_of_a_model_on_meta_says_that_it_used_a_scaled_down_model():
    program = llama3_program("8b", layers=8)
    run = hp.infer(program, hp.preset(program, MESH, tensor="tp")).run()
    assert run.ok
    assert any("scaled-down twin" in note for note in run.notes)
    assert all(value.data.is_meta for value in program.params.values())


def test_layers_that_the_plan_treats_apart_stay_with_their_numbers():
    program = llama3_program("8b", layers=8)
    plan = hp.Plan(
        hp.Mesh(pp=2, tp=2),
        params={"*.up_proj.weight": "[tp, _]", "*.layers.{2,3}.mlp.up_proj.weight": "[_, tp]"},
        values={"model.layers.3.mlp:mul": "[_, _, _]"},
        pipeline={"axis": "pp", "starts": ["model.layers.5"], "microbatches": 4},
    )
    small = scale_down(program, plan)
    assert {0, 2, 3, 4, 5, 7} <= set(layers_in(small.program)) and 1 not in layers_in(small.program)
    sharded = hp.infer(small.program, small.plan)
    assert str(sharded.params["model.layers.2.mlp.up_proj.weight"]) == "[_, tp]"
    assert str(sharded.params["model.layers.4.mlp.up_proj.weight"]) == "[tp, _]"
    assert small.plan.pipeline == plan.pipeline
    assert small.program.inputs["input_ids"].type.shape[0] % 4 == 0
    assert sharded.run().ok


def test_a_pin_on_a_layer_that_is_left_out_goes_with_it():
    program = llama3_program("8b", layers=8)
    pins = {f"model.layers.{n}.mlp.up_proj.weight": "[tp, _]" for n in range(8)}
    small = scale_down(program, hp.Plan(MESH, params=pins))
    assert list(small.plan.params) == [f"model.layers.{n}.mlp.up_proj.weight" for n in (0, 7)]


def test_fused_blocks_shrink_with_their_weight():
    config = transformers.Phi3Config(num_hidden_layers=3, num_key_value_heads=8)
    program = hp.trace(config, batch=2, tokens=64)
    plan = hp.Plan(MESH, params={"*.qkv_proj.weight": "[(3072+768+768)*tp, _]"})
    small = scale_down(program, plan)
    rows, width = small.program.params["model.layers.0.self_attn.qkv_proj.weight"].type.shape
    assert width < 3072 and rows == width * 3 // 2
    (layout,) = small.plan.params.values()
    assert str(layout) == f"[({width}+{width // 4}+{width // 4})*tp, _]"


def test_even_splits_stay_even_and_an_odd_vocabulary_stays_odd():
    program = hp.trace(transformers.GPT2Config(n_layer=3), batch=48, tokens=512)
    mesh = hp.Mesh(dp=16, tp=4)
    pins = {"*.ln_1.weight": "[dp*tp]", "*.wte.weight": "[tp, _]"}
    small = scale_down(program, hp.Plan(mesh, ["[dp, tp]"], params=pins))
    words, width = small.program.params["transformer.wte.weight"].type.shape
    batch, tokens = small.program.inputs["input_ids"].type.shape
    assert words < 1000 and words % 4 == 50257 % 4
    assert width < 768 and width % 64 == 0
    assert (batch, tokens) == (16, 8)


def test_a_sliding_window_still_slides_in_the_scaled_down_model():
    config = transformers.MistralConfig(num_hidden_layers=3, sliding_window=256)
    small = scale_down(hp.trace(config, batch=2, tokens=512), hp.Plan(MESH))
    assert small.program.root.callee.config.sliding_window == 4
    assert small.program.inputs["input_ids"].type.shape == (2, 8)


def test_a_module_without_a_config_has_a_scaled_down_model():
    with torch.device("meta"):
        model = nn.Sequential(*(Block(8192, 64) for _ in range(6)))
    program = hp.trace(model, meta(16, 4096, 8192))
    pins = {"*.qkv.weight": "[3*tp, _]", "*.qkv.bias": "[3*tp]", "*.out.weight": "[_, tp]"}
    small = scale_down(program, hp.Plan(MESH, ["[dp, _, _]"], params=pins))
    block = small.program.root.callee[0]
    assert block.n_heads == 64 and block.width == 64 * block.head_dim <= 512
    assert (model[0].width, len(model[3].qkv.weight)) == (8192, 3 * 8192)
    assert hp.infer(small.program, small.plan).run(backward=True).ok


def test_an_operator_on_huge_operands_has_a_scaled_down_model():
    program = hp.trace(torch.matmul, (meta(1 << 17, 1 << 16), meta(1 << 16, 100_001)))
    small = scale_down(program, hp.Plan(MESH, ["[dp, tp]", "[tp, _]"]))
    (rows, inner), (same, columns) = (v.type.shape for v in small.program.inputs.values())
    assert inner == same and rows == 2 * inner <= 64 and columns % 4 == 1
    assert hp.infer(small.program, small.plan).run().ok


def test_a_model_that_computes_something_else_when_small_has_no_scaled_down_model():
    class Fickle(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y.sin() if y.shape[-1] > 30_000 else y.cos()

    program = hp.trace(Fickle(32768, 32768, device="meta"), meta(2, 32768))
    with pytest.raises(hp.TraceError, match=r"cannot be scaled down: .* Fickle makes other calls"):
        scale_down(program, hp.Plan(MESH))


def test_a_path_that_only_a_large_batch_takes_is_said_to_be_unchecked():
    class Chunked(nn.Linear):
        def forward(self, x):
            return torch.cat([super(Chunked, self).forward(part).sin() for part in x.split(1024)])

    model = nn.Sequential(nn.ReLU(), Chunked(4096, 4096, device="meta"))
    notes = [
        scale_down(hp.trace(model, meta(rows, 4096)), hp.Plan(MESH)).note for rows in (64, 4096)
    ]
    assert "not checked" not in notes[0]
    assert notes[1].endswith("other calls are made in module 1. Those were not checked.")


def test_a_scaled_down_model_follows_its_seed_and_leaves_the_generator_alone():
    program = hp.trace(nn.Linear(4096, 4096, device="meta"), meta(2, 4096))
    state = torch.get_rng_state()
    a, b, c = (
        scale_down(program, hp.Plan(MESH), seed=s).program.params["weight"] for s in (1, 1, 2)
    )
    assert torch.equal(a.data, b.data) and not torch.equal(a.data, c.data)
    assert torch.equal(state, torch.get_rng_state())
