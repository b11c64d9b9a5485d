"""The list of layouts under which an operator needs no communication."""

import torch

import hp_explore as hp
from hp_explore.inference import free_layouts
from tests.support.calls import free, rand


def listed(fn, args, **mesh):
    found = free_layouts(hp.trace(fn, args), hp.Mesh(**mesh))
    return [([*map(str, inputs)], str(outputs[0])) for inputs, outputs in found]


def test_argsort_is_free_wherever_the_sorted_dimension_is_unsharded():
    found = [inputs[0] for inputs, _ in listed(torch.argsort, (rand(8, 16),), dp=2, tp=4)]
    assert found == ["[_, _]", "[dp, _]", "[tp, _]", "[dp*tp, _]", "[tp*dp, _]"]


def test_a_product_is_free_by_rows_by_columns_and_by_its_inner_dimension():
    args = (rand(8, 16), rand(16, 4))
    found = listed(torch.matmul, args, tp=4)
    assert {made for _, made in found} == {"[_, _]", "[tp, _]", "[_, tp]", "[_, _] sum(tp)"}
    for inputs, made in found:
        assert free(torch.matmul, args, inputs) == made
