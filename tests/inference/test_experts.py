"""Routing tokens to experts: found in any spelling that is provably per token, and in no other."""

import pytest
import torch
from torch import nn

import hp_explore as hp
from tests.support.kinds import assert_runs_right, kinds, under_preset
from tests.support.models import tiny_program

EXPERTS, CHOSEN, WIDTH, TOKENS = 4, 2, 16, 12


def by_argsort(rows, order):
    return rows[order.argsort()]


def by_copy(rows, order):
    return torch.empty_like(rows).index_copy_(0, order, rows)


def by_assignment(rows, order):
    unsorted = rows.new_zeros(len(order), WIDTH)
    unsorted[order] = rows
    return unsorted


def by_inverse(rows, order):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(order.size(0))
    return rows[inverse]


class Mixture(nn.Module):
    def __init__(self, unsort=by_copy, between=torch.relu):
        super().__init__()
        self.unsort, self.between = unsort, between
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.first = nn.Parameter(torch.randn(EXPERTS, WIDTH, 32))
        self.second = nn.Parameter(torch.randn(EXPERTS, 32, WIDTH))
        self.bias = nn.Parameter(torch.randn(EXPERTS, 32))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(CHOSEN)
        ids = chosen.flatten()
        order = ids.argsort()
        ends = ids.float().histc(EXPERTS, 0, EXPERTS - 1).cumsum(0).int()
        hidden = torch._grouped_mm(x[order // CHOSEN], self.first, ends) + self.bias[ids[order]]
        rows = torch._grouped_mm(self.between(hidden), self.second, ends)
        if self.unsort is None:
            weighted = rows * weights.flatten()[order, None]
            return torch.zeros_like(x).index_add(0, order // CHOSEN, weighted)
        return (self.unsort(rows, order).view(-1, CHOSEN, WIDTH) * weights[..., None]).sum(1)


def traced(favour=0.0, **how):
    torch.manual_seed(0)
    model = Mixture(**how)
    with torch.no_grad():
        model.router.bias[:CHOSEN] += favour
    return hp.trace(model, (torch.randn(TOKENS, WIDTH),))


@pytest.mark.parametrize("unsort", [by_argsort, by_copy, by_assignment, by_inverse, None])
def test_tokens_reach_their_experts_by_all_to_all(unsort):
    program = traced(unsort=unsort)
    assert kinds(under_preset(program, {"dp": 2}, data="dp")) == []
    sharded = under_preset(program, {"ep": 2}, expert="ep")
    rows = [each.kind for each in sharded.collectives if each.bytes >= TOKENS * WIDTH * 4 / 2]
    assert rows[:2] == ["all_to_all"] * 2
    assert str(sharded.params["first"]) == "[ep, _, _]"
    assert_runs_right(sharded)


def test_a_rank_whose_experts_get_no_token_still_agrees():
    assert_runs_right(under_preset(traced(favour=50.0), {"ep": 2}, expert="ep"))


@pytest.mark.parametrize(
    "how",
    [
        {"between": lambda rows: rows.cumsum(0)},
        {"between": lambda rows: rows - rows.mean(0)},
        {"between": torch.tril},
        {"between": lambda rows: rows * torch.arange(len(rows))[:, None]},
        {"unsort": lambda rows, order: rows[order]},
        {"unsort": lambda rows, order: rows},
    ],
)
def test_code_that_depends_on_the_order_of_rows_is_not_taken_for_a_routing(how):
    program = traced(**how)
    sharded = under_preset(program, {"dp": 2}, data="dp")
    assert kinds(sharded)
    assert_runs_right(sharded)
    with pytest.raises(hp.PlanError, match="has no experts"):
        hp.preset(program, hp.Mesh(ep=2), expert="ep")


@pytest.mark.parametrize(
    ("mesh", "roles"),
    [
        ({"dp": 2, "ep": 2, "tp": 2}, {"data": "dp", "tensor": "tp", "sequence": True, "zero": 3}),
        ({"ep": 2}, {"tensor": "ep", "sequence": True}),
        ({"ep": 4, "pp": 2}, {"data": "ep", "pipeline": "pp"}),
        ({"cp": 2, "ep": 2}, {"context": "cp"}),
    ],
)
def test_experts_combine_with_the_other_roles(mesh, roles):
    sharded = under_preset(tiny_program("mixtral"), mesh, expert="ep", **roles)
    assert kinds(sharded, inside="model.layers.1.mlp.experts").count("all_to_all") == 2
    assert_runs_right(sharded)


def test_experts_that_do_not_divide_say_which_sizes_would():
    with pytest.raises(hp.LayoutError, match=r"4 experts over ep=3\. Use ep=2 or 4"):
        hp.preset(traced(), hp.Mesh(ep=3), expert="ep")
