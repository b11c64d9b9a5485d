"""An edit keeps what it can of the user's work, and names at the top what it cannot."""

import pytest
import torch
from torch import nn

import hp_explore as hp
from hp_explore.widgets import kernel

MESH = hp.Mesh(dp=2, tp=4)
INJECTION = {"match": "0", "inner_wrapper": "my_kernels.wrap"}


@pytest.fixture
def model(opened):
    layers = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))
    return opened(layers, (torch.randn(8, 8),), plan=hp.Plan(MESH, injections=[INJECTION]))


@pytest.mark.parametrize("shape", ["f32[16, 8]", "f32[8, 8]"])
def test_an_inner_pin_outlasts_an_edit_of_a_shape(opened, shape):
    screen = opened()
    screen.click("MLP", "relu", "result of relu dim 1 none")
    plan = screen.explorer.plan
    screen.type("Type of x", shape)
    assert screen.explorer.plan.values == plan.values != {}
    assert (screen.layout("result"), screen.notice) == ("[dp, _]", "")


def test_only_the_pin_that_stops_fitting_goes(opened):
    screen = opened()
    screen.click("result partial none")
    screen.type("Layout of a", "[2*dp, tp]")
    before = screen.explorer.plan
    screen.type("Type of a", "7x16")
    assert screen.explorer.plan == before.replace(inputs={"b": "[tp, _]"})
    assert screen.notice.startswith("Removed the pin of a ([2*dp, tp]). ") and "7" in screen.notice
    screen.click("Values")
    assert screen.notice
    screen.click("Undo this")
    assert (screen.explorer.plan, screen.notice) == (before, "")


def test_pins_that_another_dimension_rules_out_are_named(opened):
    screen = opened()
    screen.click("result partial none")
    screen.type("Type of a", "2x8x16")
    assert "the pin of a ([dp, tp]) and the pin of result ([dp, _])" in screen.notice
    assert screen.layout("b") == "[tp, _]"


def test_another_operator_names_the_users_pins_and_not_the_examples(opened):
    screen = opened()
    screen.click("argsort")
    assert screen.notice == ""
    screen.click("x dim 1 tp", "embedding")
    assert screen.notice == "Removed the pin of x ([dp, tp])."


def test_removing_an_axis_names_the_pins_that_it_changes(opened):
    screen = opened()
    screen.click("Remove dp")
    assert screen.notice == "Changed the pin of a from [dp, tp] to [_, tp]."
    screen.type("Name of axis tp", "model")
    assert screen.notice == ""


def test_listed_ranks_stay_with_their_devices(opened):
    screen, listed = opened(), (7, 6, 5, 4, 3, 2, 1, 0)
    screen.type("Ranks", str(listed))
    screen.click("Add an axis")
    assert screen.explorer.plan.mesh.ranks == (*listed, *range(8, 16))
    screen.click("Remove cp")
    screen.type("Name of axis dp", "data")
    assert screen.explorer.plan.mesh.ranks == listed
    screen.type("Size of tp", "2")
    assert screen.notice == "Changed the ranks from 7, 6, 5, 4, 3, 2, 1, 0 to 7, 6, 3, 2."
    screen.type("Size of tp", "64")
    assert screen.notice == "Removed the ranks (7, 6, 3, 2)."


def test_a_pipeline_that_goes_with_its_axis_is_named(opened):
    layers = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    plan = hp.Plan(hp.Mesh(pp=2, dp=2), pipeline={"axis": "pp", "starts": ["1"]})
    screen = opened(layers, (torch.randn(4, 8),), plan=plan)
    screen.click("Remove pp")
    assert screen.notice.startswith("Removed the pipeline (over pp, split at 1")
    moved = opened(screen.explorer.program, plan=plan, mesh=hp.Mesh(dp=2))
    assert "This mesh has no pp" in moved.notice


@pytest.mark.parametrize("control", ["preset", "Remove every pin", "free layout", "load"])
def test_a_ready_made_plan_names_the_pins_that_it_replaces(model, control):
    model.click("input dim 1 tp")
    if control == "preset":
        model.send("apply_preset", data="dp")
    elif control == "free layout":
        model.send("take_layouts", inputs=["[dp, _]"])
    elif control == "load":
        hp.Plan(MESH).save("plan.yaml")
        model.type("Path of a plan file", "plan.yaml")
    else:
        model.click(control)
    assert "the pin of input" in model.notice and "[_, tp]" in model.notice
    assert bool(model.explorer.plan.injections) != ("source rule for 0" in model.notice)
    assert bool(model.explorer.plan.injections) == (control != "load")


def test_one_preset_after_another_has_nothing_to_report(model):
    model.send("apply_preset", data="dp")
    model.send("apply_preset", tensor="tp")
    assert model.explorer.plan.params and model.notice == ""


def test_a_preset_that_finds_no_room_under_compare_says_so(model, monkeypatch):
    monkeypatch.setattr("hp_explore.widgets.workbench.common.MOST_KEPT", 1)
    model.send("apply_preset", data="dp")
    model.send("apply_preset", tensor="tp")
    assert "not kept for Compare" in model.notice


def test_work_that_an_edit_stops_is_named(opened):
    screen = opened()
    with kernel.TORCH:
        screen.click("argsort", "a dim 0 none", wait=False)
    assert screen.notice == "Tracing: stopped by this edit."


def test_undo_takes_back_a_setting_and_not_the_click_before_it(model):
    model.click("input dim 0 dp")
    plan = model.explorer.plan
    model.send("choose_step", value="inference")
    model.click("Undo")
    assert model.explorer.plan == plan
    assert model.text("[aria-label='Kind of step'] [selected]") == "training"


def test_the_users_hardware_figures_can_be_chosen_again(model):
    model.type("Memory, GB", "24")
    model.send("choose_hardware", value="a100")
    model.send("choose_hardware", value="custom")
    assert model.find("Memory, GB")["value"] == "24"
