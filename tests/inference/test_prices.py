"""The solver's shortcuts agree with the routes that they stand for."""

import random

import pytest
import torch

import hp_explore as hp
from hp_explore.inference.solver.reshard_cost import plain_price
from hp_explore.inference.solver.solve import Outlook, solve
from hp_explore.inference.solver.strategy import realise
from hp_explore.layout.layout import is_plain
from hp_explore.layout.route import price, route
from hp_explore.rules import rule_for
from tests.support.random_layouts import random_layout, random_mesh


def test_a_plain_price_is_that_of_the_route():
    rng, kinds = random.Random(0), set()
    for _ in range(4000):
        mesh, shape = random_mesh(rng, 64), tuple(rng.choices([1, 7, 24, 96], k=rng.randint(1, 3)))
        source, target = (random_layout(rng, mesh, shape, ()) for _ in range(2))
        if is_plain(source) and is_plain(target):
            hops = route(source, target, shape)
            kinds.update(hop.kind for hop in hops)
            assert plain_price(source.dims, target.dims, shape, 4) == pytest.approx(
                price(hops, shape, 4), rel=1e-12
            ), (mesh, shape, source, target)
    assert kinds == {"slice", "all_gather", "all_to_all", "permute"}


@pytest.mark.parametrize("fn", [torch.matmul, torch.add, lambda x, y: x.sum(0), torch.cdist])
def test_a_plain_choice_is_the_one_that_the_rule_spells_out(fn):
    rng, plain = random.Random(0), 0
    rule = rule_for(hp.trace(fn, (torch.ones(6, 6), torch.ones(6, 6))).calls[0].op)
    for _ in range(600):
        mesh = random_mesh(rng)
        like = [random_layout(rng, mesh, each.shape, ()) for each in rule.op.operands]
        if all(map(is_plain, like)):
            choice = solve(rule, mesh, tuple((layout,) for layout in like), Outlook())
            spelt = realise(rule, mesh, choice.splits, choice.passes, like)
            assert str(choice.operands + choice.results) == str(spelt.operands + spelt.results)
            plain += 1
    assert plain > 50
