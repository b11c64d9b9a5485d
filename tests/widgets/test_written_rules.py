"""A rule written on screen is part of the plan; and the screen says whether the plan tries it."""

import pytest
import torch

import hp_explore as hp

NAME, RIGHT, WRONG = "written_rules::running", "i j -> i j | whole(j)", "i j -> i j"
FIELD = f"Rule of {NAME}"
PLAN = hp.Plan(hp.Mesh(dp=2, tp=4), inputs=["[dp, _]", "[_, tp]"])
ARGS = torch.randn(8, 16), torch.randn(16, 8)


@torch.library.custom_op(NAME, mutates_args=())
def running(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(-1)


running.register_fake(torch.empty_like)


def layer(x, w):
    return running(x @ w).relu()


@pytest.fixture
def screen(opened):
    screen = opened(layer, ARGS, plan=PLAN)
    screen.click("Rules")
    return screen


@pytest.mark.parametrize("file", ["plan.yaml", "plan.json"])
def test_a_written_rule_is_saved_with_the_plan_and_gives_the_same_screen(screen, opened, file):
    screen.type(FIELD, RIGHT)
    assert screen.layout("result") == "[dp*tp, _]"
    screen.click(f"Plan ({file[5:].upper()})")
    other = opened(layer, ARGS)
    assert other.layout("result") == "[_, _]" and "no rule" in other.text("#why")
    other.type("Path of a plan file", file)
    for restored in (other, opened(layer, ARGS, plan=file)):
        restored.click("Rules")
        assert restored.text("#tensors, #why, #tabs") == screen.text("#tensors, #why, #tabs")


def test_undo_takes_back_the_rule_and_not_the_click_before_it(screen):
    screen.click("x dim 0 none")
    plan, program = screen.explorer.plan, screen.explorer.program
    screen.type(FIELD, RIGHT)
    assert screen.explorer.program is program
    screen.click("Undo")
    assert screen.explorer.plan == plan and "no rule" in screen.text("#why")
    screen.click("Redo")
    assert screen.find(FIELD)["value"] == RIGHT
    screen.type(FIELD, "")
    assert screen.explorer.plan == plan


def test_the_call_in_focus_stays_there(screen):
    screen.click(NAME)
    screen.type(FIELD, RIGHT)
    assert screen.session.focus in screen.session.program.calls


def test_a_rule_outlasts_other_edits_and_is_named_when_its_operator_goes(opened, monkeypatch):
    monkeypatch.setattr("hp_explore.widgets.kernel.notebook_names", lambda: {"running": running})
    screen = opened()
    screen.type("Call", "running(a)")
    screen.click("Rules")
    screen.type(FIELD, RIGHT)
    screen.type("Type of a", "16x16")
    screen.click("Add an axis")
    screen.send("take_layouts", inputs=["[tp, _]"])
    assert screen.explorer.plan.rules == {NAME: RIGHT}
    screen.type("Type of a", "16x16x2")
    assert "2 names do not fit" in screen.notice and not screen.explorer.plan.rules
    screen.click("Undo")
    screen.type("Call", "a.relu()")
    assert f"Removed the rule of {NAME} ({RIGHT})" in screen.notice


def test_a_preset_and_a_search_use_the_rule_and_keep_it(opened):
    class Net(torch.nn.Sequential):
        def forward(self, x):
            return running(self[0](x))

    model, plan = Net(torch.nn.Linear(16, 16)), hp.Plan(hp.Mesh(dp=2), rules={NAME: RIGHT})
    screen = opened(model, ARGS[:1], plan=plan)
    screen.click("Start from data 2")
    assert screen.layout("result") == "[dp, _]"
    screen.click("Search")
    screen.send("start_search", devices="", memory="", seconds="30", keep_pins=False)
    screen.send("open_found", value=0)
    screen.click("Compare")
    assert screen.explorer.plan.rules == plan.rules and not screen.select(".hpx-problem")


def test_the_pane_says_how_much_of_a_rule_the_plan_tries(opened):
    screen = opened(lambda x: running(x), ARGS[:1])
    screen.click("Rules")
    screen.type(FIELD, WRONG)
    assert "not tried" in screen.text("#tabs") and "checks" not in screen.text("#tabs")
    screen.click("x dim 0 dp")
    assert "splits i, but never splits j" in screen.text("#tabs")
    screen.click("x dim 1 tp")
    assert "so a run checks it" in screen.text("#tabs") and "Wrong" in screen.text("#status")
    screen.type("Size of tp", "1")
    assert "but never splits j" in screen.text("#tabs")
    screen.type(FIELD, f"{RIGHT} linear(0)")
    assert "but never passes a" in screen.text("#tabs")


def test_a_rule_from_a_cell_stays_out_of_the_plan(screen):
    hp.register_rule(running, RIGHT)
    try:
        screen.click("Rules")
        assert "not saved with the plan" in screen.text("#tabs") and not screen.explorer.plan.rules
        screen.type(FIELD, "")
        assert "A cell registered this rule" in screen.problem
    finally:
        hp.register_rule(running, None)
