"""Reasons use the field's words, and explain the names of values and of parts of axes."""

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


def reasons(**sections):
    mlp = nn.Sequential(nn.Linear(8, 16, bias=False), nn.GELU(), nn.Linear(16, 8, bias=False))
    program = hp.trace(mlp, (torch.randn(4, 8, requires_grad=True),))
    sharded = hp.infer(program, hp.Plan(hp.Mesh(dp=2, tp=2), **sections))
    return [each.why for each in sharded.collectives]


def test_fsdps_collectives_are_called_that():
    stored, used = {"2.weight": "[dp, _]"}, {"2.weight": "[_, _]"}
    assert reasons(inputs=["[dp, _]"], params=stored, params_used=used)[:3] == [
        "FSDP: 2.weight is stored sharded over dp, and all-gathered before use.",
        "FSDP: 2.weight was freed after use to save memory, and is all-gathered again.",
        "FSDP: each rank along dp has a partial sum of the gradient of 2.weight, which is "
        "reduce-scattered to the stored shards.",
    ]


def test_megatrons_all_reduces_follow_the_row_parallel_layer_and_precede_the_column_parallel():
    params = {"0.weight": "[tp, _]", "2.weight": "[_, tp]"}
    forward, backward = reasons(params=params, module_outputs={"2": {0: "[_, _]"}})
    assert forward.startswith("The plan pins the output of module 2 to [_, _], but it arrives as")
    assert forward.endswith("The sum comes from a row-parallel layer.")
    assert "its own part of a column-parallel layer" in backward


def test_a_sum_that_only_passes_through_a_linear_layer_is_not_called_row_parallel():
    program = hp.trace(nn.Linear(8, 8, bias=False), (torch.randn(4, 8),))
    plan = hp.Plan(hp.Mesh(tp=2), inputs=["[_, _] sum(tp)"], outputs=["[_, _]"])
    collectives = hp.infer(program, plan).collectives
    assert collectives and not any("parallel" in each.why for each in collectives)
