"""A bug in a built-in rule is reported as one, with its traceback, and the plan stays right."""

import pytest
import torch

import hp_explore as hp
from hp_explore.cost import saved_tensors
from hp_explore.errors import BugWarning
from hp_explore.rules.registry import built_in


def divides_by_zero(call):
    return 1 // 0


def misspells_an_argument(call):
    return call.dimm


def split_cumsum():
    program = hp.trace(torch.cumsum, (torch.randn(4, 6, requires_grad=True), 1))
    return hp.infer(program, hp.Plan(hp.Mesh(a=2), ["[a, _]"]))


@pytest.mark.parametrize(
    ("family", "error"),
    [(divides_by_zero, "ZeroDivisionError"), (misspells_an_argument, "no argument 'dimm'")],
)
def test_a_rule_that_raises_gives_its_traceback_and_is_not_called_missing(
    family, error, monkeypatch
):
    monkeypatch.setitem(built_in(), "cumsum", family)
    with pytest.warns(BugWarning, match=f"(?s)Please report.*in {family.__name__}.*{error}"):
        sharded = split_cumsum()
    why = sharded.collectives[0].why
    assert "a bug in hp_explore" in why and error in why and "no rule" not in why
    assert sharded.run().ok


def test_a_form_that_a_rule_does_not_cover_is_named():
    program = hp.trace(torch.nn.functional.one_hot, (torch.arange(4),))
    (collective,) = hp.infer(program, hp.Plan(hp.Mesh(a=2), ["[a]"])).collectives
    assert "this form of the call (the number of classes depends on all the ids)" in collective.why


def test_a_bug_in_the_memory_estimate_gives_its_traceback(monkeypatch):
    monkeypatch.setattr(saved_tensors, "_as_on_a_gpu", divides_by_zero)
    with pytest.warns(BugWarning, match="(?s)what cumsum saves.*in divides_by_zero"):
        split_cumsum().cost()
