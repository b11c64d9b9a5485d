"""What a format cannot express exactly, it refuses, and it names the cause."""

import threading

import pytest
import torch
from torch import nn

import hp_explore as hp
from hp_explore.exporters import ExportError
from tests.support.models import tiny_program
from tests.support.small_models import Stack

MESH = hp.Mesh(dp=2, tp=2)
COLUMN_THEN_ROW = {"*up.weight": "[tp, _]", "*up.bias": "[tp]", "*down.weight": "[_, tp]"}


class Around(nn.Module):
    """Two Linears with `middle(self, x)` between them."""

    def __init__(self, middle):
        super().__init__()
        self.up, self.down, self.middle = nn.Linear(8, 16), nn.Linear(16, 8), middle
        self.heads, self.centres, self.gain = 4, False, nn.Parameter(torch.ones(1))

    def forward(self, x, mask):
        return self.down(self.middle(self, self.up(x), mask))


def around(middle, batch=4, **sections):
    program = hp.trace(Around(middle), (torch.randn(batch, 8), torch.ones(batch, 1).long()))
    pins = {"inputs": ["[dp, _]"] * 2, "outputs": ["[dp, _]"], "params": COLUMN_THEN_ROW}
    return hp.infer(program, hp.Plan(MESH, **pins | sections))


def refusal(sharded, format, tmp_path):
    file = tmp_path / "kept"
    file.write_text("before")
    with pytest.raises(ExportError) as caught:
        sharded.export(file, format)
    assert file.read_text() == "before"
    return str(caught.value)


def is_on_stock_styles(sharded, tmp_path):
    """Whether the torch format leaves the model's code as it is. Else it generates forwards."""
    sharded.export(tmp_path / "parallel.py", "torch")
    return "GeneratedEngine" not in (tmp_path / "parallel.py").read_text()


def by_preset(program, mesh=MESH, **roles):
    return hp.infer(program, hp.preset(program, mesh, **roles))


def test_code_that_reads_its_sizes_from_its_tensors_is_exported(tmp_path):
    sharded = around(lambda self, h, mask: (h.view(len(h), -1, 4).softmax(-1)).flatten(1) * mask)
    sharded.export(tmp_path / "file", "hyperparallel")
    assert "up" in (tmp_path / "file").read_text()
    assert is_on_stock_styles(sharded, tmp_path)


@pytest.mark.parametrize(
    "middle",
    [
        lambda self, h, mask: h * 2 if len(h) > 64 else h,
        lambda self, h, mask: h - h.mean(0) if self.heads > 8 else h,
        lambda self, h, mask: h - h.mean(0) if self.centres else h,
        lambda self, h, mask: h if self.training else h - h.mean(0),
    ],
    ids=["size", "number", "flag", "mode"],
)
def test_a_branch_that_was_not_traced_gets_a_guard(middle, tmp_path):
    assert not is_on_stock_styles(around(middle), tmp_path)


@pytest.mark.parametrize(
    ("middle", "cause"),
    [
        (lambda self, h, mask: h.view(len(h), self.heads, -1).softmax(-1).flatten(1), "by view"),
        (lambda self, h, mask: h / h.shape[-1], "by div with 8"),
        (lambda self, h, mask: h / h.shape[0], "by div with 2"),
        (lambda self, h, mask: h + torch.arange(h.shape[-1]), "makes something else"),
        (lambda self, h, mask: h * torch.arange(len(h))[:, None], "makes something else"),
        (lambda self, h, mask: h * mask.max(), "all-reduce over dp"),
        (lambda self, h, mask: h * self.gain, "only a partial sum of its gradient"),
        (lambda self, h, mask: h * h.sum(-1, keepdim=True), "no hook on a module can reshard it"),
        (lambda self, h, mask: h + self.up.weight[:, 0], "up.weight is [tp, _] in a Around"),
    ],
)
def test_what_hooks_alone_would_get_wrong_in_silence_is_refused(middle, cause, tmp_path):
    sharded = around(middle)
    assert sharded.run(backward=True).ok
    assert cause in refusal(sharded, "hyperparallel", tmp_path)
    assert not is_on_stock_styles(sharded, tmp_path)


@pytest.mark.parametrize(
    "sections",
    [
        {"outputs": ["[dp, _] sum(tp)"]},
        {"outputs": ["[_, _]"]},
        {"batch": 5},
        {"injections": [{"match": "up", "inner_wrapper": "a.b"}]},
        {"module_overrides": [{"match": "up", "factory": "a.b"}]},
        {"params": COLUMN_THEN_ROW | {"up.bias": "[_]"}},
    ],
)
def test_what_torchs_styles_lack_is_generated(sections, tmp_path):
    assert not is_on_stock_styles(around(lambda self, h, mask: h, **sections), tmp_path)


def test_a_model_that_cannot_be_tried_on_shards_is_refused(tmp_path):
    sharded = around(lambda self, h, mask: h)
    sharded.program.root.callee.lock = threading.Lock()
    assert "cannot be copied" in refusal(sharded, "hyperparallel", tmp_path)


def test_one_all_reduce_for_two_branches_is_not_exported_as_two(tmp_path):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return (self.left(x) + self.right(x)).relu()

    plan = hp.Plan(hp.Mesh(tp=2), inputs=["[_, tp]"], params={"*.weight": "[_, tp]"})
    sharded = hp.infer(hp.trace(Branches(), torch.randn(4, 8)), plan.replace(outputs=["[_, _]"]))
    assert [each.phase for each in sharded.collectives].count("forward") == 1
    assert "would add" in refusal(sharded, "hyperparallel", tmp_path)


@pytest.mark.parametrize("format", ["hyperparallel", "tensor-maps", "jax"])
def test_pipeline_stages_are_refused(format, tmp_path):
    sharded = by_preset(hp.trace(Stack(), torch.randn(4, 4, 8)), hp.Mesh(pp=2), pipeline="pp")
    assert "pipeline stages" in refusal(sharded, format, tmp_path)


@pytest.mark.parametrize("format", ["transformers", "hyperparallel", "tensor-maps", "jax"])
def test_a_fused_weight_is_refused_once_for_all_layers(format, tmp_path):
    text = refusal(by_preset(tiny_program("phi3"), hp.Mesh(tp=2), tensor="tp"), format, tmp_path)
    assert "(32+16+16)*tp" in text and "layers.1" not in text and "1 more like it" in text


def test_a_tp_plan_cannot_treat_one_layer_apart(tmp_path):
    params = {"*.0.mlp.{gate,up}_proj.weight": "[tp, _]", "*.0.mlp.down_proj.weight": "[_, tp]"}
    sharded = hp.infer(tiny_program("llama"), hp.Plan(hp.Mesh(tp=2), params=params))
    assert "A rule holds for every layer" in refusal(sharded, "transformers", tmp_path)
    sharded.export(tmp_path / "script.py", "torch")
    assert '"model.layers.0.mlp.up_proj"' in (tmp_path / "script.py").read_text()


def test_transformers_cannot_put_the_tensor_axis_outermost(tmp_path):
    sharded = by_preset(tiny_program("llama"), hp.Mesh(tp=2, dp=2), data="dp", tensor="tp")
    assert "in the order dp, tp" in refusal(sharded, "transformers", tmp_path)


def test_a_style_that_the_installed_transformers_lacks_is_not_written(tmp_path, monkeypatch):
    from transformers.distributed.tensor_parallel import ParallelInterface

    monkeypatch.delitem(ParallelInterface._global_mapping, "unit_colwise")
    sharded = by_preset(tiny_program("llama"), hp.Mesh(tp=4), tensor="tp")
    assert "unit_colwise, which the installed" in refusal(sharded, "transformers", tmp_path)


@pytest.mark.parametrize("format", ["hyperparallel", "transformers"])
def test_a_function_has_no_modules_to_hook(format, tmp_path):
    sharded = hp.infer(hp.trace(torch.relu, torch.randn(4)), hp.Plan(MESH))
    assert "relu is" in refusal(sharded, format, tmp_path)


def test_tokens_that_travel_to_their_experts_are_refused_by_hooks(tmp_path):
    program = tiny_program("mixtral")
    plan = hp.preset(program, hp.Mesh(dp=2, ep=2), data="dp", expert="ep")
    with pytest.raises(hp.PlanError, match="cannot express"):
        hp.infer(program, plan).export(tmp_path / "plan.json", "transformers")
