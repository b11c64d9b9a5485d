"""The gallery: its featured calls, every operator's example, and calls that the user types."""

import subprocess
import sys

import pytest
import torch

import hp_explore as hp
from hp_explore.plan.model_record import ModelRecord
from hp_explore.rules.examples import example_of, operators
from hp_explore.widgets.gallery import examples
from hp_explore.widgets.gallery.typed_call import read_type, tensor_names
from tests.support.fake_cuda import FakeCuda


@pytest.mark.parametrize("title", [entry.title for entry in examples.FEATURED])
def test_a_featured_call_runs_right_and_every_tab_draws(opened, title):
    screen = opened()
    screen.click(title)
    for phase in ("Forward", "Backward")[: 1 + screen.session.index.has_gradients]:
        for tab in ("Code", "Values", "Free layouts", "Rules", "Plan"):
            screen.click(phase, tab)
            assert not screen.text(".hpx-problem, [data-waiting]")
        assert "8 ranks match" in screen.text("#status")


@pytest.mark.parametrize(
    ("mesh", "layout"),
    [
        (hp.Mesh(x=3), "[_, x]"),
        (hp.Mesh(x=2, y=2), "[x, y]"),
        (hp.Mesh(tp=2, dp=2), "[dp, tp]"),
        (hp.Mesh(dp=2), "[_, dp]"),
    ],
)
def test_the_gallery_opens_on_any_mesh(opened, mesh, layout):
    assert opened(mesh=mesh).layout("a") == layout


@pytest.mark.filterwarnings("ignore::UserWarning")  # Of operators that are deprecated or in beta.
def test_the_text_of_every_operators_example_calls_that_operator():
    for operator in operators():
        call = examples.call_of(operator.name)
        assert tensor_names(call.text) == list(call.tensors), call.text
        typed, direct = call.trace(), hp.trace(*example_of(operator.name))
        if typed.calls:  # A call that gives its operand back, as x.contiguous(), leaves none.
            assert {one.op.name for one in typed.calls} >= {one.op.name for one in direct.calls}
        made = {value.type.shape for value in typed.outputs.values()}
        assert made >= {value.type.shape for value in direct.outputs.values()}, call.text


def test_search_finds_an_operator_and_opens_it(opened):
    screen = opened()
    screen.type("Search operators", "cumsum")
    screen.click("torch.cumsum", "x dim 0 tp")
    assert screen.explorer.program.calls[0].op.name == "cumsum"
    assert "8 ranks match" in screen.text("#status")
    screen.type("Search operators", "no such thing")
    assert "No operator" in screen.text("#toolbar")


def test_shapes_that_must_agree_change_together_and_keep_the_pins(opened):
    screen = opened()
    screen.fill({"Type of a": "bf16[3, 5]", "Type of b": "bfloat16[5, 2]"})
    assert screen.text(".hpx-type").splitlines() == ["bf16[3, 5]", "bf16[5, 2]", "bf16[3, 2]"]
    assert screen.layout("result") == "[dp, _] sum(tp)"
    assert "empty on" in screen.text("#tensors")
    assert "8 ranks match" in screen.text("#status")


def test_a_huge_shape_takes_no_memory_and_does_not_run_by_itself(opened):
    screen = opened()
    screen.fill({"Type of a": "f32[1000000, 1000000]", "Type of b": "f32[1000000, 8]"})
    assert "500 GB" in screen.text("#tensors")
    assert "Not run yet" in screen.text("#status")


def test_an_operator_in_place_works_without_gradients(opened):
    screen = opened()
    screen.type("Call", "a.add_(1)")
    assert screen.layout("result") == "[dp, tp]"
    assert "8 ranks match" in screen.text("#status")


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("torch.softmax(q @ k.T / math.sqrt(4), dim=-1)", ["q", "k"]),
        ("torch.cat([t * 2 for t in (input, max)], dim=0).to(float)", ["input", "max"]),
        ("sum([x, abs(y)])", ["x", "y"]),
    ],
)
def test_free_names_are_the_tensors(text, names):
    assert tensor_names(text) == names


@pytest.mark.parametrize(
    ("text", "shape", "dtype"),
    [
        ("8, 16", (8, 16), torch.float32),
        ("8x16", (8, 16), torch.float32),
        ("I64 (8 × 16)", (8, 16), torch.int64),
        ("torch.bool[]", (), torch.bool),
    ],
)
def test_a_type_may_be_written_in_several_ways(text, shape, dtype):
    assert read_type("x", text, torch.float32) == (shape, dtype)


def test_the_call_named_in_a_plan_file_is_never_run(opened, tmp_path):
    call = "a + open('touched', 'w').write('')"
    hp.Plan(examples.MESH, model=ModelRecord(call)).save("plan.yaml")
    screen = opened()
    screen.type("Path of a plan file", "plan.yaml")
    assert "loading a file runs nothing" in screen.problem
    with pytest.raises(hp.PlanError, match="runs nothing"):
        hp.explore(plan="plan.yaml")
    assert not (tmp_path / "touched").exists()


def test_no_featured_call_meets_what_a_gpu_does_otherwise(monkeypatch):
    cases = [hp.infer(each.call().trace(), each.plan(examples.MESH)) for each in examples.FEATURED]
    with FakeCuda(monkeypatch, 1):
        for sharded in cases:
            run = sharded.run(backward=True)
            assert run.ok and not any("different unsharded" in note for note in run.notes)


def test_an_operator_that_gives_uninitialised_memory_opens_as_not_checked(opened):
    screen = opened()
    screen.type("Search operators", "empty_like")
    screen.click("torch.empty_like")
    assert "Not checked." in screen.text(".hpx-verdict.warn")


def test_the_first_screen_loads_neither_the_estimate_nor_a_library_of_models_or_plots():
    code = "import sys, hp_explore as hp; hp.explore(); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "hp_explore.widgets.panes.model_menu" in loaded
    assert not loaded & {"hp_explore.cost", "scipy", "transformers", "plotly"}
