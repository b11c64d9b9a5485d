"""On programs small enough to try every plan, the search finds the quickest that fits."""

import pytest
import torch
import torch.nn.functional as F

import hp_explore as hp
from tests.support.enumeration import every_cost

pytestmark = pytest.mark.slow


class Weighted(torch.nn.Module):
    def __init__(self, body, shapes):
        super().__init__()
        self.body = body
        self.w = torch.nn.ParameterList(torch.empty(shape) for shape in shapes)

    def forward(self, x):
        return self.body(x, *self.w)


def traced(body, x, *weights):
    with torch.device("meta"):
        return hp.trace(Weighted(body, weights), (torch.empty(x, requires_grad=True),))


def two_products(x, a, b):
    return x @ a @ b


# The sizes are such that the batch, the weights or nothing at all is worth splitting.
CASES = {
    "many rows": (two_products, (65536, 512), (512, 256), (256, 512)),
    "large weights": (two_products, (64, 8192), (8192, 16384), (16384, 8192)),
    "tiny": (two_products, (6, 8), (8, 6), (6, 8)),
    "bias": (F.linear, (1001, 32768), (4097, 32768), (4097,)),
    "tied": (lambda x, a: x @ a @ a.T, (2048, 4096), (4096, 8192)),
    "residual": (lambda x, a: x + x @ a, (512, 16384), (16384, 16384)),
    "both ways whole": (lambda x, a: (x @ a).cumsum(0).softmax(1), (8192, 8192), (8192, 4096)),
    "loss": (lambda x, a: (x @ a).square().mean(), (4096, 8192), (8192, 4096)),
}


def assert_optimal(program, mesh, inner, **options):
    known = every_cost(program, mesh, inner, **options)
    sizes = sorted({memory for _, memory, _ in known})
    for limit in (sizes[-1], sizes[len(sizes) // 4]):
        best = min(seconds for seconds, memory, _ in known if memory <= limit)
        plans = hp.search(program, mesh, memory=limit, time_limit=600, **options)
        cost = hp.infer(program, plans[0]).cost(**options)
        assert cost.total_memory <= limit
        # It may do better: it also splits optimizer state, which is not enumerated.
        assert cost.seconds <= best * (1 + 1e-9)
        # The bound takes all collectives on weights to overlap, so only they leave a gap.
        assert (
            plans.gap * cost.seconds
            <= cost.communication + cost.simulation.totals.host + 1e-5 * best
        )


@pytest.mark.parametrize("name", CASES)
def test_training_on_one_axis(name):
    assert_optimal(traced(*CASES[name]), hp.Mesh(a=4), inner=True)


@pytest.mark.parametrize("name", ["large weights", "both ways whole"])
def test_inference_on_one_axis(name):
    assert_optimal(traced(*CASES[name]), hp.Mesh(a=16), inner=True, training=False)


def test_two_axes_of_which_one_crosses_nodes():
    assert_optimal(traced(*CASES["residual"]), hp.Mesh(a=2, b=8), inner=False)


def test_wide_weights_get_megatrons_column_then_row_split():
    def mlp(x, up, down):
        return F.gelu(x @ up) @ down

    program = traced(mlp, (256, 4096), (4096, 16384), (16384, 4096))
    pins = hp.Plan(hp.Mesh(tp=8), inputs=["[_, _]"], outputs=["[_, _]"])
    sharded = hp.infer(program, hp.search(program, pins.mesh, pins=pins)[0])
    assert {name: str(at) for name, at in sharded.params.items()} == {
        "w.0": "[_, tp]",
        "w.1": "[tp, _]",
    }
    assert [each.kind for each in sharded.collectives] == ["all_reduce", "all_reduce"]
