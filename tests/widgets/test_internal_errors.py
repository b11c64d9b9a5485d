"""A bug shows as a bug, with a traceback to report, wherever it strikes."""

import pytest
import torch

import hp_explore as hp


def broken(*args, **kwargs):
    return {}["missing"]


def assert_reportable(text):
    assert "Internal error: KeyError: 'missing'" in text and "Copy the traceback" in text
    assert "Traceback (most recent call last)" in text and "in broken" in text
    assert f"torch {torch.__version__}" in text


@pytest.mark.parametrize(
    ("function", "control"),
    [
        ("widgets.plan_edits.toggled", "input dim 0 tp"),  # In an action,
        ("exporters.export_text", "Plan (YAML)"),  # a job,
        ("widgets.panes.rule.rule_text", "Rules"),  # a pane,
        ("widgets.workbench.summary.is_model", "input dim 0 tp"),  # a test of whether to draw one,
        ("widgets.workbench.common.estimate", "input dim 0 tp"),  # the estimate,
        ("targets.run", "input dim 0 tp"),  # and a run.
    ],
)
def test_a_bug_comes_with_its_traceback(opened, monkeypatch, function, control):
    screen = opened(torch.nn.Sequential(torch.nn.Linear(8, 8)), (torch.randn(4, 8),))
    monkeypatch.setattr(f"hp_explore.{function}", broken)
    screen.use(screen.find(control))
    assert_reportable(screen.text(".hpx-internal") + screen.raised)
    monkeypatch.undo()
    screen.click("Add an axis")
    assert not screen.select(".hpx-internal")


def test_a_users_mistake_has_no_traceback(opened):
    screen = opened()
    screen.type("Layout of a", "[dp, tq]")
    assert screen.raised == screen.problem


def test_a_bug_in_an_exercise_comes_with_its_traceback(monkeypatch):
    sharded = hp.infer(hp.trace(torch.neg, (torch.ones(2),)), hp.Plan(hp.Mesh(tp=2)))
    exercise = hp.course.predict(sharded)
    monkeypatch.setattr("hp_explore.course.questions.layout_hint", broken)
    exercise._receive(exercise, {"name": "check", "given": {}}, [])
    assert_reportable(exercise._html.replace("&#x27;", "'"))
