"""`torch.autocast` is traced as explicit casts, with the dtypes that torch itself gives."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hp_explore as hp
from hp_explore.graph.autocast_state import autocasting
from hp_explore.graph.replay import interpret
from hp_explore.graph.walk import regions_in

BF16 = torch.bfloat16
CALLS = {
    "lower precision": lambda a, b: a @ b,
    "attention": lambda a, b: F.scaled_dot_product_attention(a[None], a[None], b[None]),
    "float32": lambda a, b: F.mse_loss(b, b * 2),
    "widest": lambda a, b: torch.stack([a, b]),
    "untouched": lambda a, b: b.softmax(0),
    "composite": lambda a, b: torch.einsum("ij,jk->ik", a, a),
    "labels": lambda a, b: F.cross_entropy(b, torch.arange(4)),
    "in place": lambda a, b: a.clone().add_(b),
}


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.exact, self.down = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 8)

    def forward(self, x):
        with torch.autocast(x.device.type, BF16):
            x = self.up(x)
            with torch.autocast(x.device.type, enabled=False):
                x = self.exact(x.float())
            return self.down(x)


def output_dtypes(program):
    return {r.name: [v.type.dtype for v in r.outputs.values()] for r in regions_in(program.root)}


@pytest.mark.parametrize("kind", CALLS)
def test_the_recorded_calls_give_what_autocast_does(kind):
    a, b = torch.randn(4, 4), torch.randn(4, 4).bfloat16()
    with torch.autocast("cpu", BF16):
        want = CALLS[kind](a, b)
        program, on_meta = (hp.trace(CALLS[kind], (a.to(d), b.to(d))) for d in ("cpu", "meta"))
    torch.testing.assert_close(interpret(program)[program.outputs["0"]], want)
    assert on_meta.outputs["0"].type.dtype == want.dtype


def test_a_meta_model_takes_cudas_dtypes_under_cudas_autocast():
    def block(a):  # torch's "CUDA Ops that can autocast" lists these.
        y = a @ a
        return y, y.softmax(0), F.layer_norm(y, (4,)), y.sum(), y.relu()

    with autocasting("cuda", torch.float16):
        program = hp.trace(block, (torch.empty(4, 4, device="meta"),))
    half, full = torch.float16, torch.float32
    assert output_dtypes(program)[""] == [half, full, full, full, half]
    assert hp.infer(program, hp.Plan(hp.Mesh(dp=2), ["[dp, _]"])).run().ok


def test_autocast_inside_the_model_and_a_region_without_it():
    program = hp.trace(Mixed(), (torch.randn(4, 8),))
    dtypes = output_dtypes(program)
    assert [dtypes[name] for name in ("up", "exact", "down")] == [[BF16], [torch.float32], [BF16]]
    sharded = hp.infer(program, hp.Plan(hp.Mesh(dp=2), ["[dp, _]"]))
    assert sharded.run(backward=True).ok
    with torch.autocast("cpu", torch.float16):
        assert sharded.run(backward=True).ok


def test_a_trace_under_autocast_is_sharded_and_run_outside_it():
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
    with torch.autocast("cpu", BF16):
        program = hp.trace(model, (torch.randn(4, 8),))
    sharded = hp.infer(program, hp.preset(program, hp.Mesh(tp=2), tensor="tp"))
    assert [str(sharded.params[f"{n}.weight"]) for n in (0, 2)] == ["[tp, _]", "[_, tp]"]
    assert sharded.run(backward=True).ok
    program.autocast = None  # The unsharded model then runs in float32.
    assert not sharded.run().ok


def test_each_module_of_a_llama_gives_torchs_dtype():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=32, use_cache=False)
    model, ids, want = transformers.LlamaForCausalLM(config), torch.randint(32, (4, 8)), {}
    inputs = {"input_ids": ids, "labels": ids.where(ids > 8, -100)}
    with torch.autocast("cpu", BF16):
        program = hp.trace(model, (), inputs)
        plan = hp.preset(program, hp.Mesh(tp=2), tensor="tp", microbatches=2)
        sharded = hp.infer(program, plan)
        run = sharded.run(backward=True)
        for name, module in model.named_modules():
            module.register_forward_hook(lambda _, x, y, name=name: want.update({name: y}))
        model(**inputs)
        on_meta = hp.trace(transformers.LlamaForCausalLM(config).to("meta"), (), inputs)
    assert run.ok, run
    assert str(sharded.params["model.layers.0.self_attn.o_proj.weight"]) == "[_, tp]"
    want = {name: [y.dtype] for name, y in want.items() if isinstance(y, torch.Tensor)}
    assert want.items() <= output_dtypes(program).items()
    assert output_dtypes(on_meta) == output_dtypes(program)


def test_a_users_function_that_changes_dtype_inside_is_refused():
    class Residual(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x @ x + x

    with torch.autocast("cpu", BF16), pytest.raises(hp.TraceError, match="several dtypes"):
        hp.trace(lambda x: Residual.apply(x), (torch.randn(4, 4),))
