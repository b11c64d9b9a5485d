"""The engine marks an answer, and the hint is about that answer's mistake."""

import re
import xml.etree.ElementTree as ET

import pytest
import torch
import torch.nn.functional as F
from bs4 import BeautifulSoup

import hp_explore as hp
from hp_explore import course
from tests.support.screens import Headless

MESH = hp.Mesh(dp=2, tp=2)


def product(left, right, result=None, gradients=False):
    tensors = [torch.randn(4, 4, requires_grad=gradients) for _ in range(2)]
    plan = hp.Plan(MESH, inputs=[left, right], outputs=[result])
    return hp.infer(hp.trace(torch.matmul, tuple(tensors)), plan)


@pytest.mark.parametrize(
    ("left", "right", "guess", "hint"),
    [
        ("[dp, tp]", "[tp, _]", "[_, _] sum(tp)", r"replicated over dp.*shape \[2, 4\]"),
        ("[dp, tp]", "[tp, _]", "[dp, _]", "seen enough of the inputs"),
        ("[dp, tp]", "[tp, _]", "[dp, tp]", "all 4 entries of dimension 1"),
        ("[dp, tp]", "[tp, _]", "[dp, _] max(tp)", "ranks' max is not the result"),
        ("[dp, _]", "[_, _]", "[dp, tp]", "No input is sharded over tp"),
        ("[dp, _]", "[_, tp]", "[dp, _] sum(tp)", "numbers are final"),
        ("[dp, _]", "[_, tp]", "[tp, dp]", "Dimension 1 is split, but not by dp"),
        ("[dp*tp, _]", "[_, _]", "[tp*dp, _]", r"rank 1 holds \[1\] of it.*would give it \[2\]"),
    ],
)
def test_each_wrong_layout_gets_its_own_hint(left, right, guess, hint):
    exercise = course.predict(product(left, right))
    mark = exercise.answer(guess)
    assert not mark.right and not exercise.solved
    assert re.search(hint, mark.hint), mark.hint


def test_a_right_answer_is_run_and_was_not_on_the_page_before():
    exercise = course.predict(product("[dp, tp]", "[tp, _]"))
    assert "sum(tp)" not in exercise._html
    assert exercise.answer("[dp, _] sum(tp)").right
    assert "4 ranks match the unsharded result" in exercise._html


@pytest.mark.parametrize(
    ("result", "answer", "hint"),
    [
        ("[_, _]", [], "A collective is needed"),
        ("[_, _]", ["all_gather"], "adds nothing. But in this plan, a tensor goes from"),
        ("[tp, _]", "all-reduce", "to [tp, _]"),
        ("[_, _]", ["all_reduce", "all_to_all"], "the rest of your answer is right"),
        (None, ["all_reduce"], "Does any rank lack something"),
        ("[_, _]", ["all_reduce"], ""),
    ],
)
def test_each_wrong_collective_gets_its_own_hint(result, answer, hint):
    mark = course.predict(product("[_, tp]", "[tp, _]", result), "forward").answer(answer)
    assert hint in mark.hint
    assert mark.right == (not hint)


def test_the_backward_pass_can_be_asked_for():
    exercise = course.predict(product("[dp, _]", "[_, _]", gradients=True), "backward")
    assert exercise.answer(["all_reduce"]).right
    assert "and gradients" in exercise._html


def test_a_teachers_question_stays_text():
    exercise = course.predict(product("[_, _]", "[_, _]"), question="<img src=x onerror=alert(1)>")
    assert "<img" not in exercise._html


def test_a_goal_follows_the_plan_and_cannot_be_met_by_changing_the_problem():
    model = torch.nn.Linear(1000, 1000, bias=False, device="meta")
    program = hp.trace(model, (torch.empty(4, 1000, device="meta"),))
    start = hp.Plan(hp.Mesh(dp=4), inputs=["[dp, _]"])
    # 16 bytes a parameter, of which ZeRO 2 leaves 7; its two halves of an all-reduce send 6.
    challenge = course.reach(program, start, memory=12e6, sent=6e6)
    assert "weight it is replicated on 4 devices" in challenge.hint
    challenge.plan = start.replace(grads={"weight": "[_, _]"}, optimizer={"weight": "[dp, _]"})
    assert "goes by all-gather over dp in the backward pass" in challenge.hint
    challenge.plan = hp.Plan(start.mesh, params={"weight": "[dp, _]"})
    assert "has to stay [dp, _]" in challenge.hint
    challenge.plan = hp.Plan(hp.Mesh(dp=4, tp=8), inputs=["[dp, _]"], params={"weight": "[tp, _]"})
    assert "you have only 4" in challenge.hint
    challenge.plan = hp.preset(program, start.mesh, data="dp", zero=2)
    assert challenge.solved


def test_naive_code_is_wrong_exactly_when_its_numbers_are():
    x, weight, bias = torch.randn(2, 4), torch.randn(3, 4), torch.randn(3)
    by_rows, mesh = ["[_, tp]", "[_, tp]", "[_]"], hp.Mesh(tp=2)
    twice = course.naive(F.linear, (x, weight, bias), mesh, by_rows, "[_, _] sum(tp)")
    assert not twice.ok
    assert twice._repr_html_().count("hpx-wrong") == 6
    assert course.naive(F.linear, (x, weight), mesh, by_rows[:2], "[_, _] sum(tp)").ok
    with pytest.raises(hp.RunError, match=r"shape \[2, 3\], but its part"):
        course.naive(F.linear, (x, weight), mesh, by_rows[:2], "[tp, _]")


def test_naive_code_is_not_called_right_where_nan_hides_its_error():
    losses, mesh = torch.tensor([1.0, 1, 1, 6, torch.nan]), hp.Mesh(tp=2)
    attempt = course.naive(torch.mean, (losses,), mesh, ["[tp]"], "[] avg(tp)")
    assert not attempt.ok
    assert "Not checked." in attempt._repr_html_() and "not checked" in repr(attempt)
    assert course.naive(torch.neg, (losses,), mesh, ["[tp]"], "[tp]").ok


def test_every_picture_saves_as_a_file_that_stands_alone(tmp_path):
    sharded, layout = product("[dp, tp]", "[tp, _]"), MESH.layout("[dp, _] sum(tp)")
    subjects = [(MESH,), (layout,), (layout, (5, 3)), (layout, torch.ones(4, 2)), (sharded,)]
    for subject in [*subjects, (sharded.run(),), (sharded.run(), "other")]:
        course.picture(*subject).save(tmp_path / "picture.svg")
        root = ET.parse(tmp_path / "picture.svg").getroot()
        assert root.tag == "{http://www.w3.org/2000/svg}svg"
        assert {"0", "1", "2", "3"} <= {each.text for each in root.iter()}
        assert (root[0].get("fill"), root[1].get("color")) == ("white", "black")
    attempt = course.naive(torch.sum, (torch.ones(4),), hp.Mesh(x=2), ["[x]"], "[]")
    attempt.save(tmp_path / "picture.svg")
    assert "this is not the unsharded result" in (tmp_path / "picture.svg").read_text()


@pytest.mark.parametrize("ranks, groups", [(3, "1.33"), (6, "0.667"), (8, "0.5")])
def test_why_explains_heads_that_do_not_divide(ranks, groups):
    program = hp.trace(lambda x: x.view(2, 4, 3), (torch.ones(2, 12),))
    (collective,) = hp.infer(program, hp.Plan(hp.Mesh(tp=ranks), inputs=["[_, tp]"])).collectives
    assert f"4 groups of 3, and {ranks} ranks would hold {groups} groups" in collective.why


def send(exercise, name, **given):
    exercise._receive(exercise, {"name": name, "given": given}, [])


@pytest.mark.parametrize("typed", ["tp, dp", "[TP, DP]", "[banana", "[tp]", ""])
@pytest.mark.parametrize("earlier", ["[_, _]", "[tp, dp]"])
def test_the_typed_answer_is_the_one_that_is_marked(typed, earlier):
    mesh = hp.Mesh(dp=2, tp=2)
    sharded = hp.infer(hp.trace(torch.t, (torch.ones(4, 4),)), hp.Plan(mesh, inputs=["[dp, tp]"]))
    exercise = hp.course.predict(sharded)
    exercise.answer(earlier)
    with pytest.raises(hp.LayoutError) as refusal:
        exercise.answer(typed)
    assert not exercise.solved
    send(exercise, "type", value=typed)
    send(exercise, "check")
    page = BeautifulSoup(exercise._html, "html.parser")
    assert page.select_one(".hpx-mark").get_text() == f"Not yet. {refusal.value}"
    assert page.input["value"] == typed and not exercise.solved
    send(exercise, "type", value="[tp, dp]")
    send(exercise, "check")
    assert exercise.solved


def test_an_unknown_collective_does_not_leave_an_exercise_solved():
    sharded = hp.infer(hp.trace(torch.neg, (torch.ones(2),)), hp.Plan(hp.Mesh(tp=2)))
    exercise = hp.course.predict(sharded, "forward")
    assert exercise.answer([]).right
    with pytest.raises(hp.LayoutError):
        exercise.answer(["banana"])
    assert not exercise.solved and "Right" not in exercise._html


def test_a_goal_does_not_mark_an_entry_that_was_refused_or_a_changed_rule():
    plan = hp.Plan(hp.Mesh(tp=2), inputs=["[tp]"])
    screen = Headless(hp.course.reach(hp.trace(torch.neg, (torch.ones(2),)), plan, sent=0))
    assert "Reached" in screen.text(".hpx-mark")
    screen.type("Layout of input", "[banana")
    assert "Not marked" in screen.text(".hpx-mark")
    screen.explorer.plan = plan.replace(rules={"neg": "i -> i"})
    assert "rules have to stay" in screen.text(".hpx-mark")
    screen.explorer.close()
