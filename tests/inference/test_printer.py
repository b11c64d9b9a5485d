"""The per-rank program as text."""

import torch
from torch import nn

import hp_explore as hp
from hp_explore.inference import partition
from hp_explore.inference.steps import Reshard, steps_of_kind

MESH = hp.Mesh(dp=2, tp=4)


def megatron_mlp():
    mlp = nn.Sequential(nn.Linear(16, 64, bias=False), nn.GELU(), nn.Linear(64, 16, bias=False))
    program = hp.trace(mlp, (torch.randn(8, 16, requires_grad=True),))
    params = {"0.weight": "[tp, _]", "2.weight": "[_, tp]"}
    return partition(program, hp.Plan(MESH, inputs=["[dp, _]"], outputs=["[dp, _]"], params=params))


def test_megatrons_mlp_shows_one_all_reduce_forward_and_one_backward():
    assert str(megatron_mlp()).splitlines() == [
        "Sequential on Mesh(dp=2, tp=4)",
        "  input input: float32[8, 16] [dp, _]  # grad [dp, _]",
        "  param 0.weight: float32[64, 16] [tp, _]"
        "  # grad [tp, _] sum(dp), to [tp, _] by all_reduce(dp)",
        "  param 2.weight: float32[16, 64] [_, tp]"
        "  # grad [_, tp] sum(dp), to [_, tp] by all_reduce(dp)",
        "  module 0:",
        "    %0: float32[8, 16] [dp, _] = reshard(input) by nothing"
        "  # grad [dp, _] sum(tp), back by all_reduce(tp)",
        "    %1: float32[8, 64] [dp, tp] = linear(%0, 0.weight, None)  # grad [dp, tp]",
        "  module 1:",
        "    %2: float32[8, 64] [dp, tp] = gelu(%1, approximate='none')  # grad [dp, tp]",
        "  module 2:",
        "    %3: float32[8, 16] [dp, _] sum(tp) = linear(%2, 2.weight, None)  # grad [dp, _]",
        "  %4: float32[8, 16] [dp, _] = reshard(%3) by all_reduce(tp)  # grad [dp, _]",
        "  return %4",
    ]


def test_a_step_alone_shows_its_operands_by_type_and_layout():
    assert str(steps_of_kind(Reshard, megatron_mlp().steps)[-1]) == (
        "%0: float32[8, 16] [dp, _] = reshard(float32[8, 16] [dp, _] sum(tp)) by all_reduce(tp)"
        "  # grad [dp, _]"
    )


def test_branches_local_sizes_and_sends_are_shown():
    def branching(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)).view(5, 2, 2)

    text = str(partition(hp.trace(branching, (torch.randn(5, 4),)), hp.Plan(MESH, ["[dp, _]"])))
    assert "    block(%3: float32[5, 4] [dp, _]):\n      %4: " in text
    assert "      yield %4\n" in text
    assert "view(%7, local_size(5, dp), 2, 2)" in text
    program = hp.trace(nn.Sequential(nn.ReLU(), nn.ReLU()), (torch.randn(4),))
    text = str(partition(program, hp.Plan(MESH, pipeline={"axis": "dp", "starts": ["1"]})))
    assert "  %1: float32[4] [_] = send(%0) to stage 1\n  module 1:" in text
