"""Choosing layouts and meshes on screen, and what the explorer's `plan` says of it."""

import pytest
import torch

import hp_explore as hp

MESH = hp.Mesh(dp=2, tp=4)


def mlp():
    layers = [torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 8)]
    return torch.nn.Sequential(*layers), (torch.randn(4, 8),)


def test_pinning_the_result_of_a_split_product_brings_an_all_reduce(opened):
    screen = opened()
    assert screen.layout("result") == "[dp, _] sum(tp)"
    assert "no communication" in screen.text("#why")
    screen.click("result partial none")
    assert screen.layout("result") == "[dp, _]"
    # Twice 3/4 of a rank's 4 x 8 floats.
    assert "all-reduce over tp 192 B" in screen.text("#why")
    assert "all_reduce" in screen.text(".hpx-line:is(.added, .changed)")
    assert "8 ranks match" in screen.text("#status")


def test_axes_nest_in_the_order_of_the_clicks_and_an_axis_stands_once(opened):
    screen = opened(lambda input: input.relu(), (torch.randn(8, 8),))
    screen.click("input dim 0 tp", "input dim 0 dp")
    assert screen.layout("input") == "[tp*dp, _]"
    screen.click("input dim 1 tp")
    assert screen.layout("input") == "[dp, tp]"
    screen.click("input partial dp")
    assert screen.layout("input") == "[_, tp] sum(dp)"
    screen.click("input dim 1 tp", "input partial dp")
    assert screen.layout("input") == "[_, _]"


@pytest.mark.parametrize("typed", ["[dp, _]", " [ dp,None ] ", "(1, -1)"])
def test_a_layout_is_typed_in_the_notation_or_as_a_tensor_map(opened, typed):
    screen = opened()
    screen.type("Layout of a", typed)
    assert screen.explorer.plan.inputs["a"] == MESH.layout("[dp, _]")


def test_an_unpinned_result_goes_back_to_inference(opened):
    screen = opened()
    first = screen.explorer.plan
    screen.type("Layout of result", "[_, tp]")
    assert "pinned" in screen.find("Layout of result")["class"]
    screen.click("Unpin result")
    assert "pinned" not in screen.find("Layout of result")["class"]
    assert screen.explorer.plan == first


@pytest.mark.parametrize(
    ("label", "typed", "cause", "place"),
    [
        ("Layout of a", "[dp, tq]", "no axis 'tq'", "tensor input a"),
        ("Layout of a", "[tp, tp]", "twice", "tensor input a"),
        ("Layout of b", "[tp]", "needs 2", "tensor input b"),
        ("Layout of b", "(7, -1)", "entry 7", "tensor input b"),
        ("Layout of b", "(tp", "Cannot read", "tensor input b"),
        ("Layout of result", "[3*tp, _]", "do not fit", "tensor result result"),
        ("Size of tp", "0", "size 0", "mesh"),
        ("Size of tp", "2.5", "whole number", "mesh"),
        ("Size of tp", "", "whole number", "mesh"),
        ("Size of tp", "99999999", "limit", "mesh"),
        ("Name of axis tp", "dp", "already has", "mesh"),
        ("Name of axis tp", "t p", "needs a name", "mesh"),
        ("Name of axis tp", "ranks", "reserved", "mesh"),
        ("Ranks", "0 1 2", "8 numbers", "ranks"),
        ("Call", "torch.matmul(a, a)", "cannot be multiplied", "call"),
        ("Call", "torch.argsort(a, dim=2)", "out of range", "call"),
        ("Call", "torch.matmul(a, ", "Cannot read the call", "call"),
        ("Call", "relu(a)", "torch.relu", "call"),
        ("Call", "torch.matmull(a, b)", "matmull", "call"),
        ("Call", "a", "calls no operator", "call"),
        ("Type of a", "f32[8, -16]", "integer sizes", "call"),
        ("Type of a", "f33[8, 16]", "no dtype", "call"),
        ("Type of a", "f32[99999999999, 99999999999]", "limits", "call"),
    ],
)
def test_bad_input_names_its_cause_in_place_and_the_last_good_state_stays(
    opened, label, typed, cause, place
):
    screen = opened()
    plan, stage = screen.explorer.plan, screen.text("#tensors, #why, #tabs")
    screen.type(label, typed)
    assert cause in screen.problem
    assert screen.session.problem.place == place
    assert screen.explorer.plan is plan
    assert screen.text("#tensors, #why, #tabs") == stage
    assert screen.find("Undo").has_attr("disabled")
    screen.click("a dim 0 none")  # Which also takes the message away.


def test_pins_follow_their_axes_through_edits_of_the_mesh(opened):
    screen = opened()
    screen.type("Name of axis tp", "model")
    screen.type("Size of model", "3")
    screen.click("Add an axis")
    assert screen.explorer.plan.mesh == hp.Mesh(tp=2, dp=2, model=3)
    assert screen.layout("a") == "[dp, model]"
    assert "12 ranks match" in screen.text("#status")
    screen.click("Remove model")
    assert (screen.layout("a"), screen.layout("result")) == ("[dp, _]", "[dp, _]")
    screen.type("Ranks", "[7, 5, 3, 1]")
    assert screen.explorer.plan.mesh == hp.Mesh(tp=2, dp=2, ranks=[7, 5, 3, 1])
    assert "4 ranks match" in screen.text("#status")


def test_undo_and_redo_walk_through_plans_and_calls(opened):
    screen = opened()
    plans = [screen.explorer.plan]
    for name in ("a dim 0 none", "Add an axis", "argsort"):
        screen.click(name)
        plans.append(screen.explorer.plan)
    for plan in reversed(plans[:-1]):
        screen.click("Undo")
        assert screen.explorer.plan == plan
        assert screen.find("Call")["value"] == "torch.matmul(a, b)"
    screen.click("Redo", "Redo", "Redo")
    assert screen.find("Call")["value"] == "torch.argsort(x, dim=-1)"
    screen.click("Undo", "b dim 0 none")
    assert screen.find("Redo").has_attr("disabled")


def test_the_plan_can_be_set_and_observed(opened):
    screen, seen = opened(), []
    screen.explorer.observe(lambda change: seen.append(change["new"]), "plan")
    plan = hp.Plan(hp.Mesh(x=2), inputs=["[x, _]", None])
    screen.explorer.plan = plan
    assert screen.layout("result") == "[x, _]"
    screen.click("Values", "b dim 1 x")
    assert seen == [plan, hp.Plan(plan.mesh, inputs=["[x, _]", "[_, x]"])]
    assert screen.explorer.sharded.plan == seen[-1]


@pytest.mark.parametrize("plan", ["plan.yaml", hp.Plan(MESH, params={"weight": "[tp, _]"})])
def test_setting_a_plan_that_does_not_fit_raises_and_changes_nothing(opened, plan):
    explorer = opened().explorer
    before = explorer.plan
    with pytest.raises(hp.PlanError):
        explorer.plan = plan
    assert explorer.plan is before


def test_every_free_layout_can_be_taken_and_sends_nothing(opened):
    screen = opened(torch.matmul, (torch.randn(8, 16), torch.randn(16, 8)), mesh=hp.Mesh(tp=4))
    screen.click("result dim 0 tp", "Free layouts")
    taken = set()
    for row in screen.select(".hpx-choice"):
        screen.use(row)
        assert screen.explorer.sharded.collectives == []
        assert screen.text(".hpx-choice.chosen") == row.get_text(" ")
        taken.add((screen.layout("input"), screen.layout("other")))
    # Nothing split, or one of the three factors i, j and k.
    whole, rows, columns = "[_, _]", "[tp, _]", "[_, tp]"
    assert taken == {(whole, whole), (rows, whole), (whole, columns), (columns, rows)}


def test_backward_shows_the_gradients_and_compares_them(opened):
    screen = opened()
    screen.click("Backward")
    # b is the same on both dp groups, which see different rows of a.
    assert screen.text(".hpx-card header b").split() == ["a.grad", "b.grad", "result.grad"]
    assert "all-reduce over dp" in screen.text("#why")
    assert "result and gradients" in screen.text("#status")
    screen.click("argsort")
    assert screen.find("Forward")["aria-pressed"] == "true"
    assert screen.find("Backward").has_attr("disabled")


def test_one_of_many_tensors_is_brought_on_stage_and_pinned(opened):
    screen = opened(*mlp())
    assert screen.text(".hpx-card header b").split() == ["input", "0.weight", "result"]
    screen.click("2.weight", "2.weight dim 1 tp")
    assert screen.explorer.sharded.params["2.weight"] == MESH.layout("[_, tp]")
    screen.click("All cards")
    assert len(screen.select(".hpx-card")) == 6


def test_a_changed_pin_keeps_its_place_in_the_plan(opened):
    screen = opened()
    screen.click("a dim 0 none")
    assert list(screen.explorer.plan.inputs) == ["a", "b"]


def test_unpinning_one_name_of_a_pattern_keeps_the_others(opened):
    screen = opened(*mlp(), plan=hp.Plan(MESH, params={"*.weight": "[tp, _]"}))
    screen.click("Unpin 0.weight")
    stored = screen.explorer.sharded.params
    assert (str(stored["0.weight"]), str(stored["2.weight"])) == ("[_, _]", "[tp, _]")


def test_a_line_of_code_opens_its_collective_and_is_lit(opened):
    screen = opened()
    screen.click("result partial none")
    line = next(line for line in screen.select(".hpx-line") if "all_reduce" in line.text)
    screen.use(line)
    assert "2 groups of 4 along tp: (0, 1, 2, 3) (4, 5, 6, 7)" in screen.text(
        "[data-place=collective]"
    )
    assert "all_reduce" in screen.text(".hpx-line[aria-current]")


def test_a_value_inside_a_function_can_be_pinned(opened):
    screen = opened()
    screen.click("MLP", "relu")
    screen.type("Layout of result of relu", "[dp, _]")
    assert dict(screen.explorer.plan.values) == {":relu": MESH.layout("[dp, _]")}
    assert "all_gather" in [collective.kind for collective in screen.explorer.sharded.collectives]
    assert "all-gather over tp" in screen.text("#why")
    screen.click("← All calls")
    assert "8 ranks match" in screen.text("#status")


def test_explore_takes_a_program_a_sharded_a_file_and_another_mesh(opened):
    program, plan = hp.trace(torch.relu, (torch.randn(8, 8),)), hp.Plan(MESH, inputs=["[dp, tp]"])
    plan.save("plan.json")
    assert opened(program, plan="plan.json").explorer.plan == plan
    assert opened(hp.infer(program, plan)).explorer.plan == plan
    assert opened(program, plan=plan, mesh=hp.Mesh(tp=2)).layout("result") == "[_, tp]"
    with pytest.raises(hp.TraceError, match="by name"):
        hp.explore(program, plan)
    with pytest.raises(hp.LayoutError, match="takes a Mesh"):
        hp.explore(program, mesh=(2, 4))
