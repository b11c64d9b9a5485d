"""Which collectives a route uses. That they move the right data is tested with the targets."""

import pytest

import hp_explore as hp
from hp_explore.layout import route

MESH, SHAPE, ELEMENTS = hp.Mesh(dp=2, tp=4), (16, 32), 512


# Ring costs from Thakur et al., "Optimization of Collective Communication Operations in MPICH".
@pytest.mark.parametrize(
    ("source", "target", "kinds", "sent"),
    [
        ("[_, _]", "[dp, tp]", ["slice"], 0),
        ("[tp, _]", "[_, _]", ["all_gather"], ELEMENTS * 3 / 4),
        ("[dp, tp]", "[_, _]", ["all_gather"], ELEMENTS * 7 / 8),
        ("[_, _] sum(tp)", "[_, _]", ["all_reduce"], 2 * ELEMENTS * 3 / 4),
        ("[_, _] sum(tp)", "[tp, _]", ["reduce_scatter"], ELEMENTS * 3 / 4),
        ("[tp, _]", "[_, tp]", ["all_to_all"], ELEMENTS / 4 * 3 / 4),
        ("[dp*tp, _]", "[tp*dp, _]", ["permute"], ELEMENTS / 8),
        ("[_, _] sum(tp)", "[dp, _]", ["slice", "all_reduce"], ELEMENTS * 3 / 4),
        ("[tp, _]", "[_, dp]", ["slice", "all_gather"], ELEMENTS / 2 * 3 / 4),
        ("[_, _] sum(dp) max(tp)", "[_, _]", ["all_reduce"] * 2, ELEMENTS * (1 + 3 / 2)),
        ("[tp, _]", "[tp/2, _]", ["all_gather"], ELEMENTS / 4),
    ],
)
def test_a_route_shrinks_the_tensor_before_it_sends(source, target, kinds, sent):
    hops = route(MESH.layout(source), MESH.layout(target), SHAPE)
    assert [hop.kind for hop in hops] == kinds
    assert sum(hop.elements(SHAPE) for hop in hops) == sent


def test_an_axis_of_one_device_needs_no_route():
    mesh = hp.Mesh(dp=1, tp=2)
    assert route(mesh.layout("[dp*tp]"), mesh.layout("[tp] sum(dp)"), (4,)) == ()
