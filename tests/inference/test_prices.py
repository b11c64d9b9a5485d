"""The solver's shortcuts agree with the routes that they stand for."""

import random

import pytest

from hp_explore.inference.move_prices import plain_price
from hp_explore.layout.layout import is_plain
from hp_explore.layout.route import price, route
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
