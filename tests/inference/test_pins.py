"""What each section of a plan does to a model."""

import pytest
import torch
from torch import nn

import hp_explore as hp
from tests.support.kinds import assert_runs_right, kinds

MESH = hp.Mesh(dp=2, tp=2)
MEGATRON = {"*up.weight": "[tp, _]", "*up.bias": "[tp]", "*down.weight": "[_, tp]"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x, *, scale):
        hidden = self.up(x).relu()
        return {"out": self.down(hidden) * scale, "hidden": hidden}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 8), nn.Linear(8, 10, bias=False)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = x + block(x, scale=x.tanh())["out"]
        return self.head(x)


@pytest.fixture(scope="module")
def program():
    torch.manual_seed(0)
    return hp.trace(Model(), (torch.randint(10, (4, 6)),))


def infer(program, **sections):
    return hp.infer(program, hp.Plan(MESH, **sections))


def test_the_last_matching_pattern_wins(program):
    sharded = infer(program, params={"*.weight": "[tp, _]", "blocks.{1}.*.weight": "[_, tp]"})
    assert str(sharded.params["blocks.0.up.weight"]) == "[tp, _]"
    assert str(sharded.params["blocks.1.up.weight"]) == "[_, tp]"
    assert_runs_right(sharded)


def test_tied_weights_have_one_layout(program):
    assert (
        str(infer(program, params={"head.weight": "[tp, _]"}).params["embed.weight"]) == "[tp, _]"
    )
    with pytest.raises(hp.PlanError, match="one tied weight"):
        infer(program, params={"head.weight": "[tp, _]", "embed.weight": "[_, tp]"})


@pytest.mark.parametrize(
    ("sections", "module", "first"),
    [
        ({"module_inputs": {"blocks.1": {"x": "[_, _, _]"}}}, "blocks.1", "all_gather"),
        ({"module_inputs": {"blocks.1": {1: "[_, dp, _]"}}}, "blocks.1", "all_to_all"),
        ({"module_outputs": {"blocks.1": {"hidden": "[_, _, _]"}}}, "blocks.1", "all_gather"),
        ({"module_outputs": {"head": {0: "[_, _, _]"}}}, "", "all_gather"),
        ({"values": {"blocks.1:relu": "[_, _, _]"}}, "blocks.1", "all_gather"),
        ({"params": {"*up.weight": "[dp, _]"}, "params_used": {"*up.weight": "[_, _]"}},
         "blocks.1", "all_gather"),
    ],
)  # fmt: skip
def test_a_pin_inside_the_model_is_met(program, sections, module, first):
    sharded = infer(program, inputs=["[dp, _]"], **sections)
    assert kinds(sharded, inside=module)[0] == first
    assert_runs_right(sharded)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        (
            {"params": {"blocks.*.upp.weight": "[tp, _]"}},
            r"matches nothing.*blocks\.\*\.up\.weight",
        ),
        ({"module_inputs": {"blocks.0": {"y": "[_, _, _]"}}}, "those of blocks.0 are x, scale"),
        ({"inputs": ["[dp, _]", "[dp]"]}, "lists 2 layouts, but the program has 1"),
        ({"params": {"*.bias": "[tp, _]"}}, r"blocks.0.up.bias \(pinned by '\*.bias'\)"),
        ({"pipeline": {"axis": "dp", "starts": ["block.1"]}}, "no module is 'block.1'.*blocks.1"),
    ],
)
def test_a_pin_that_does_not_fit_says_where(program, sections, message):
    with pytest.raises((hp.PlanError, hp.LayoutError), match=message):
        infer(program, **sections)


def test_split_optimizer_state_is_gathered_after_the_step(program):
    sharded = infer(program, inputs=["[dp, _]"], optimizer={"blocks.0.up.weight": "[dp, _]"})
    assert kinds(sharded, "backward", "blocks.0.up").count("all_gather") == 1


def test_stages_send_what_crosses_and_add_up_a_tied_gradient(program):
    sharded = infer(program, params=MEGATRON, pipeline={"axis": "dp", "starts": ["blocks.1"]})
    on_stages = [(each.phase, each.kind) for each in sharded.collectives if each.axes == ("dp",)]
    assert on_stages == [
        *[("forward", "send")] * 2,
        *[("backward", "send")] * 2,
        ("backward", "all_reduce"),
    ]
    run = sharded.run(backward=True)
    assert run.ok
    assert [shard is None for shard in run.fetch(0)] == [True, True, False, False]
