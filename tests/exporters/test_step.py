"""Each format expresses a section of the step, refuses it, or says what is left to the user."""

import json

import pytest
import torch
from torch import nn

import hp_explore as hp

INTERLEAVED = {"axis": "pp", "starts": ["1", "2", "3"], "schedule": "interleaved"}


def sharded(mesh=None, dtype=torch.float32, **sections):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))).to(dtype)
    program = hp.trace(model, (torch.randn(4, 4, dtype=dtype),))
    return hp.infer(
        program, hp.Plan(mesh or hp.Mesh(dp=2), None if mesh else ["[dp, _]"], **sections)
    )


def text_of(made, format, folder, **options):
    made.export(folder / "file", format, **options)
    return (folder / "file").read_text()


def test_what_would_change_the_numbers_is_refused(tmp_path):
    with pytest.raises(hp.PlanError, match=r"casts to torch\.bfloat16"):
        text_of(sharded(precision="bf16"), "hyperparallel", tmp_path)
    with pytest.raises(hp.PlanError, match="2 virtual stages"):
        text_of(sharded(hp.Mesh(pp=2), pipeline=INTERLEAVED), "hyperparallel", tmp_path)


def test_the_code_of_a_refused_plan_can_be_read_but_not_run():
    program = hp.trace(lambda x: x.relu() @ x, torch.randn(4, 4))
    code = hp.infer(program, hp.Plan(hp.Mesh(dp=2), ["[dp, _]"], precision="bf16")).code
    assert "group=" in code and "need a module" in code and "def parallelize" not in code


@pytest.mark.parametrize("format", ["torch", "python"])
def test_our_own_files_name_only_what_they_leave_out(format, tmp_path):
    step = {"microbatches": 2, "recompute": "1", "precision": "bf16"}
    assert "not in 2 chunks" in text_of(sharded(loss_chunks=2, **step), format, tmp_path)
    text = text_of(sharded(**step), format, tmp_path)
    assert "chunks" not in text and "MICROBATCHES = 2" in text


@pytest.mark.parametrize("format", ["hyperparallel", "tensor-maps", "jax"])
def test_the_header_says_what_is_left_to_the_user(format, tmp_path):
    step = {"microbatches": 2, "recompute": "1", "loss_chunks": 2, "precision": "bf16"}
    text = text_of(sharded(dtype=torch.bfloat16, **step), format, tmp_path)
    for part in ("Microbatches", "Recomputation", "Loss", "Master weights", "Gradients"):
        assert f"# - {part}: " in text
    assert "not exported" not in text_of(sharded(), format, tmp_path)


def test_a_config_without_a_header_warns(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=32)
    program = hp.trace(transformers.LlamaForCausalLM(config), batch=2, tokens=4)
    plan = hp.preset(program, hp.Mesh(tp=2), tensor="tp")
    with pytest.warns(UserWarning, match="Microbatches: split"):
        text_of(hp.infer(program, plan.replace(microbatches=2)), "transformers", tmp_path)
    with pytest.raises(hp.PlanError, match="precision"):
        text_of(hp.infer(program, plan.replace(precision="bf16")), "transformers", tmp_path)


def test_a_notebook_has_the_entire_plan_and_the_trainer(tmp_path):
    made = sharded(
        hp.Mesh(pp=2), pipeline=INTERLEAVED, microbatches=2, precision="bf16", recompute="1"
    )
    cells = json.loads(text_of(made, "notebook", tmp_path, trainer="megatron"))["cells"]
    names = {"display": print}
    for cell in [cell for cell in cells if cell["cell_type"] == "code"][:-1]:
        exec("".join(cell["source"]), names)
    assert names["plan"] == made.plan and names["run"].ok
    assert names["program"].params["0.weight"].type.dtype == torch.float32
    assert (
        names["sharded"].cost(**names["setting"]).seconds == made.cost(trainer="megatron").seconds
    )


def test_a_report_names_the_plans_recomputation_and_the_trainer(tmp_path):
    text = text_of(sharded(recompute="1", precision="bf16"), "report", tmp_path, trainer="megatron")
    assert "recompute" in text.partition("training step (")[2].partition(")")[0]
    assert "trainer megatron" in text


class Block(nn.Module):
    def __init__(self, gated):
        super().__init__()
        self.linear, self.gated = nn.Linear(4, 4), gated

    def forward(self, x):
        return self.linear(x) * x if self.gated else self.linear(x)


def test_a_layer_that_differs_from_the_others_is_gathered_alone_too(tmp_path):
    model = nn.Sequential(Block(False), Block(True), Block(True), nn.LayerNorm(4))
    program = hp.trace(model, (torch.randn(4, 4),))
    made = hp.infer(program, hp.preset(program, hp.Mesh(dp=2), data="dp", zero=3))
    assert 'fully_shard(model, numbered("", range(3)),' in text_of(made, "torch", tmp_path)
