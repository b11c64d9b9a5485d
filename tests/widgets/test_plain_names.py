"""The screen names values and parts of axes in words, and not by the keys that plans use."""

import torch
from torch import nn

import hp_explore as hp

MODEL = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)), (torch.randn(4, 8),)
PARAMS = {"0.weight": "[tp, _]", "2.weight": "[_, tp]"}


def test_values_are_named_by_their_calls_and_modules(opened):
    plan = hp.Plan(hp.Mesh(tp=2), params=PARAMS, values={"0:linear": "[_, _]"})
    screen = opened(*MODEL, plan=plan)
    assert "output of module 0" in screen.text(".hpx-subject")
    assert ":linear" not in screen.text("#why")
    screen.send("focus_call", value="1:relu")
    assert screen.text(".hpx-card header b").split("\n") == ["output of module 0", "output"]
    screen.click("Remove every pin")
    assert "the pin of the output of module 0 ([_, _])" in screen.notice


def test_a_part_of_an_axis_is_explained_beside_it(opened):
    plan = hp.Plan(hp.Mesh(tp=4), inputs=["[tp]"], outputs=["[tp/2]"])
    screen = opened(torch.neg, (torch.ones(8),), plan=plan)
    assert "tp/2 (a 2-way part of tp=4)" in screen.text("#tensors")
    assert "tp%2 (a 2-way part of tp=4)" in screen.text("#why")
