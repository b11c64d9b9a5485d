"""Internal names of values and of parts of axes, as messages say them."""

import torch
from torch import nn

import hp_explore as hp
from hp_explore.graph.wording import sentence, value_words
from hp_explore.layout.wording import axes_words, parts_note


class Gate(nn.Module):
    def forward(self, x):
        a, b = (x.relu() + x.relu()).chunk(2)
        return a * b


def test_a_value_is_named_by_its_call_and_module():
    program = hp.trace(nn.Sequential(Gate()), (torch.randn(4, 4),))
    words = {value.name: value_words(value) for call in program.calls for value in call.results}
    assert words == {
        "0:relu": "the result of relu in module 0",
        "0:relu#1": "the result of the 2nd relu in module 0",
        "0:add": "the result of add in module 0",
        "0:chunk.0": "result 0 of chunk in module 0",
        "0:chunk.1": "result 1 of chunk in module 0",
        "0:mul": "the output of module 0",
    }
    program = hp.trace(torch.relu, (torch.randn(4),))
    assert value_words(program.outputs["0"]) == "the result of relu"


def test_a_users_name_keeps_its_case_at_the_start_of_a_sentence():
    assert sentence("the result of relu is [tp].") == "The result of relu is [tp]."
    assert sentence("a is [tp].") == "a is [tp]."


def test_a_part_of_an_axis_is_explained():
    layout = hp.Mesh(dp=2, tp=4).layout("[dp, tp%2]")
    assert axes_words(layout.axes) == "dp and tp%2 (a 2-way part of tp=4)"
    assert parts_note(layout) == " Here tp%2 is a 2-way part of tp=4."
    assert parts_note(layout.with_dim(1, ())) == ""
