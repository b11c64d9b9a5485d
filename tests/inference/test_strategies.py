"""Which strategy the solver chooses, and the reason that it gives."""

import itertools
import pickle
import random

import pytest
import torch

import hp_explore as hp
from hp_explore.layout.route import LATENCY_BYTES, price, route
from tests.support.kinds import assert_runs_right, kinds

MESH = hp.Mesh(dp=2, tp=4)


def sharded_argsort(layout, strict=False, *args, **kwargs):
    program = hp.trace(torch.argsort, (torch.randn(8, 16), *args), kwargs)
    return hp.infer(program, hp.Plan(MESH, inputs=[layout]), strict=strict)


@pytest.mark.parametrize(
    ("layout", "args", "kwargs"),
    [
        ("[dp*tp, _]", (), {}),
        ("[tp, _]", (), {"descending": True}),
        ("[_, tp]", (-2,), {}),
        ("[_, dp]", (), {"dim": 0, "descending": True}),
    ],
)
def test_argsort_keeps_any_split_but_that_of_the_sorted_dimension(layout, args, kwargs):
    sharded = sharded_argsort(layout, True, *args, **kwargs)
    assert (str(sharded.outputs[0]), sharded.collectives) == (layout, [])
    assert_runs_right(sharded, backward=False)


def test_strict_names_the_dimension_the_axis_and_the_remedy():
    with pytest.raises(hp.LayoutError, match=r"Dimension 1 .* over tp.*Keep dimension 1 unsharded"):
        sharded_argsort("[dp, tp]", True)


def test_a_split_sorted_dimension_takes_the_cheapest_reshard_and_says_why():
    sharded = sharded_argsort("[dp, tp]")
    (collective,) = sharded.collectives
    assert (collective.kind, collective.axes) == ("all_to_all", ("tp",))
    assert "argsort needs it unsharded" in collective.why
    assert_runs_right(sharded, backward=False)


def test_a_dimension_out_of_range_is_torchs_own_error():
    with pytest.raises(hp.TraceError, match="out of range"):
        sharded_argsort("[_, _]", False, 2)


def plain_layouts(mesh, ndim):
    for places in itertools.product(range(ndim + 1), repeat=len(mesh.shape)):
        for order in itertools.permutations(zip(mesh.shape, places, strict=True)):
            yield mesh.layout([[name for name, at in order if at == dim] for dim in range(ndim)])


def test_a_product_costs_no_more_than_the_best_of_all_ways_to_split_it():
    """Every assignment of axes to i, k and j is a right way; none may beat the solver's."""
    mesh, rng = hp.Mesh(x=2, y=4), random.Random(0)
    layouts = list(dict.fromkeys(plain_layouts(mesh, 2)))

    def cost(source, target, shape):
        return price(route(source, target, shape), shape, 4)

    for _ in range(150):
        i, k, j = (rng.choice([8, 512, 4096]) for _ in range(3))
        a, b, c = (rng.choice(layouts) for _ in range(3))
        tensors = (torch.empty(i, k, device="meta"), torch.empty(k, j, device="meta"))
        plan = hp.Plan(mesh, inputs=[a, b], outputs=[c])
        sent = hp.infer(hp.trace(torch.matmul, tensors), plan).collectives
        best = min(
            cost(a, type(a)(mesh, (rows, inner)), (i, k))
            + cost(b, type(a)(mesh, (inner, columns)), (k, j))
            + cost(type(a)(mesh, (rows, columns), tuple((x, "sum") for x in inner)), c, (i, j))
            for rows, inner, columns in (each.dims for each in plain_layouts(mesh, 3))
        )
        ours = sum(LATENCY_BYTES + each.bytes for each in sent)
        # The solver also counts arithmetic, at 2,000 operations to the byte.
        assert ours <= best + 2 * i * k * j / 2000, (i, k, j, a, b, c)


def test_an_open_output_keeps_its_partial_sum():
    program = hp.trace(torch.matmul, (torch.randn(8, 16), torch.randn(16, 32)))
    sharded = hp.infer(program, hp.Plan(MESH, inputs=["[dp, tp]", "[tp, _]"]), strict=True)
    assert str(sharded.outputs[0]) == "[dp, _] sum(tp)"


def test_a_pin_downstream_counts_in_the_choice():
    program = hp.trace(lambda x: x.cumsum(1).relu() * 2, (torch.randn(8, 8, 8),))
    for wanted in ("[tp, _, _]", "[_, _, tp]"):
        sharded = hp.infer(program, hp.Plan(MESH, inputs=["[_, tp, _]"], outputs=[wanted]))
        assert kinds(sharded) == ["all_to_all"]


def test_a_result_that_nothing_reads_causes_no_collective():
    program = hp.trace(lambda x: x / x[0].numel(), (torch.randn(8, 4),))
    sharded = hp.infer(program, hp.Plan(MESH, inputs=["[tp, _]"]), strict=True)
    assert_runs_right(sharded)


def sorted_in_pairs(x):
    return x.reshape(4, 2, 16).argsort()


def test_a_pickled_copy_has_its_reasons():
    program = hp.trace(sorted_in_pairs, (torch.randn(8, 16),))
    sharded = hp.infer(program, hp.Plan(MESH, inputs=["[dp, tp]"]))
    (collective,) = pickle.loads(pickle.dumps(sharded)).collectives
    assert "is sharded over tp, but argsort needs it unsharded" in collective.why
