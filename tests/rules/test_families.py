"""Facts about how operators split. Values come from unsharded torch."""

import math

import pytest
import torch
import torch.nn.functional as F

import hp_explore as hp
from tests.support.calls import checked, free, leaf, moves, rand
from tests.support.kinds import kinds

aten = torch.ops.aten


@pytest.mark.parametrize(
    "add",
    [
        torch.add,
        torch.Tensor.add,
        lambda x, y: x + y,
        lambda x, y: x.clone().add_(y),
        lambda x, y: torch.add(other=y, input=x),
        lambda x, y: torch.add(x, y, out=torch.zeros_like(x)),
        aten.add,
        aten.add.Tensor,
    ],
)
def test_every_spelling_reaches_the_same_rule(add):
    assert free(add, (rand(6, 8), rand(8)), ["[dp, tp]", "[tp]"], dp=2, tp=4) == "[dp, tp]"


def test_an_out_that_torch_resizes_is_still_right():
    assert moves(lambda x: torch.exp(x, out=x.new_empty(0)), (rand(8),), ["[tp]"]) == ["all_gather"]


def test_row_parallel_bias_is_added_once():
    args = (leaf(4, 8), leaf(6, 8), leaf(6))
    assert free(F.linear, args, ["[_, tp]", "[_, tp]", "[_]"]) == "[_, _] sum(tp)"


def test_an_empty_shard_of_a_product_does_not_lose_the_added_term():
    checked(torch.addmv, (leaf(1), leaf(5, 3), leaf(3)), ["[_]", "[_, tp]", "[tp]"])


def test_grouped_products_keep_rows_of_16_bytes():
    offsets = torch.tensor([4, 8], dtype=torch.int32)
    args = (torch.randn(8, 16), torch.randn(2, 16, 16), offsets)
    layouts = ["[_, tp]", "[_, tp, _]", "[_]"]
    assert free(torch._grouped_mm, args, layouts) == "[_, _] sum(tp)"
    assert "multiple of 4" in checked(torch._grouped_mm, args, layouts, tp=8).collectives[0].why


@pytest.mark.parametrize("size", [8, 7, 3, 1])
@pytest.mark.parametrize("mean", [torch.mean, lambda x: F.mse_loss(x, torch.ones_like(x))])
def test_a_mean_weighs_uneven_and_empty_shards(mean, size):
    assert free(mean, (leaf(size, 3),), ["[tp, _]"]) == "[] sum(tp)"


@pytest.mark.parametrize(("fn", "left"), [(torch.amax, "max"), (torch.prod, "prod")])
def test_an_empty_shard_adds_the_neutral_element(fn, left):
    assert free(lambda x: fn(x, 0), (-rand(3, 2).abs(),), ["[tp, _]"]) == f"[_] {left}(tp)"


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.var(1),
        lambda x: torch.std_mean(x, 1, correction=0),
        lambda x: x.logsumexp(1),
        lambda x: x.log_softmax(1),
        lambda x: x.norm(dim=1),
        lambda x: x.nanmean(1),
        lambda x: x.max(1),
        lambda x: x.argmin(),
    ],
)
def test_a_reduction_over_a_split_dimension_exchanges_results_not_the_operand(fn):
    sharded = checked(fn, (leaf(3, 101),), ["[_, tp]"])
    assert set(kinds(sharded)) == {"all_reduce"}
    assert max(each.bytes for each in sharded.collectives) <= 2 * 3 * 8


@pytest.mark.parametrize("fn", [torch.argmax, torch.argmin, torch.max, torch.min])
def test_the_first_nan_wins_and_then_the_first_of_the_ties(fn):
    nan, inf = math.nan, math.inf
    x = torch.tensor(
        [[1, 5, 0, 5, 0], [inf, 0, nan, 9, nan], [-inf] * 5, [nan] * 5], dtype=torch.float64
    )
    checked(lambda x: fn(x, 1), (x,), ["[_, tp]"])
    checked(lambda x: fn(x, 1), (x[:, :4],), ["[_, 2*tp]"], tp=2)


def test_logsumexp_survives_rows_that_are_all_masked_or_huge():
    x = torch.tensor([[-math.inf] * 4, [1e4, 1e4, -1e4, 0], [math.inf, 0, 0, 0]]).double()
    checked(lambda x: x.logsumexp(1), (x,), ["[_, tp]"])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"label_smoothing": 0.1},
        {"ignore_index": 3},
        {"reduction": "none"},
        {"reduction": "sum"},
    ],
)
def test_cross_entropy_over_a_split_vocabulary_never_gathers_the_logits(options):
    labels = torch.tensor([3, 3, 3, 0, 1000, 500, 7])
    sharded = checked(
        lambda x, y, weight: F.cross_entropy(x, y, weight, **options),
        (leaf(7, 1001), labels, rand(1001).abs()),
        ["[dp, tp]", "[dp]", "[_]"],
        dp=2,
        tp=4,
    )
    assert {each.kind for each in sharded.collectives} == {"all_reduce"}
    assert max(each.bytes for each in sharded.collectives) <= 2 * 4 * 8


def test_a_mean_over_labels_counts_those_of_all_ranks():
    labels = torch.tensor([-100, -100, -100, 1, 2, 0, 1, -100]).repeat_interleave(8)
    assert moves(F.cross_entropy, (leaf(64, 3), labels), ["[tp, _]", "[tp]"]) == ["all_reduce"]


def test_batch_norm_takes_its_statistics_from_the_full_batch():
    def normalised(x, mean, variance):
        mean, variance = mean.clone(), variance.clone()
        return F.batch_norm(x, mean, variance, training=True), mean, variance

    args = (leaf(7, 3, 2), rand(3), rand(3).abs())
    assert set(moves(normalised, args, ["[tp, _, _]", "[_]", "[_]"])) == {"all_reduce"}


def test_group_norm_splits_channels_only_by_entire_groups():
    args, layouts = (leaf(2, 12, 3), 4), ["[_, tp, _]"]
    assert free(F.group_norm, args, layouts) == "[_, tp, _]"
    assert moves(F.group_norm, args, layouts, tp=3)


def attend(**options):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, **options)


@pytest.mark.parametrize("queries", ["cp", "2*cp"])
def test_causal_attention_masks_split_queries_by_their_place_in_the_sequence(queries):
    args, whole = tuple(leaf(1, 2, 10, 4) for _ in range(3)), "[_, _, _, _]"
    layout = f"[_, _, {queries}, _]"
    assert free(attend(is_causal=True), args, [layout, whole, whole], cp=3) == layout


def test_two_kv_heads_serve_four_ranks_without_communication():
    args = (leaf(1, 8, 5, 4), leaf(1, 2, 5, 4), leaf(1, 2, 5, 4))
    layouts = ["[_, tp, _, _]", "[_, tp/2, _, _]", "[_, tp/2, _, _]"]
    assert free(attend(enable_gqa=True), args, layouts) == "[_, tp, _, _]"


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("masks", ["none", "causal", "padding and heads"])
def test_torchs_attention_layer_splits_by_batch_and_heads(masks, need_weights):
    layer = torch.nn.MultiheadAttention(16, 4, batch_first=True, dtype=torch.float64)
    torch.nn.init.normal_(layer.in_proj_bias)
    torch.nn.init.normal_(layer.out_proj.bias)
    options = {
        "none": {},
        "causal": {"attn_mask": torch.ones(5, 5, dtype=torch.bool).triu(1), "is_causal": True},
        "padding and heads": {"attn_mask": rand(16, 5, 5), "key_padding_mask": rand(4, 5)},
    }[masks]
    program = hp.trace(layer, (leaf(4, 5, 16),) * 3, {"need_weights": need_weights, **options})
    inputs = dict.fromkeys(("query", "key", "value"), "[dp, _, _]")
    heads = {"in_proj_weight": "[3*tp, _]", "in_proj_bias": "[3*tp]", "out_proj.weight": "[_, tp]"}
    for params, expected in [({}, "[dp, _, _]"), (heads, "[dp, _, _] sum(tp)")]:
        sharded = hp.infer(program, hp.Plan(hp.Mesh(dp=2, tp=2), inputs=inputs, params=params))
        assert (str(sharded.outputs[0]), kinds(sharded)) == (expected, [])
        run = sharded.run(backward=True)
        assert run.ok, run.summary


def test_a_fused_projection_comes_apart_for_free_only_if_split_by_blocks():
    def parts(x):
        return (*x.split([16, 4, 4], -1), x[..., 16:20])

    assert free(parts, (leaf(2, 24),), ["[_, (16+4+4)*tp]"]) == "[_, tp]"
    assert moves(parts, (leaf(2, 24),), ["[_, tp]"])


def test_heads_that_do_not_divide_are_explained_with_the_arithmetic():
    program = hp.trace(lambda x: x.view(2, 10, 8), (rand(2, 80),))
    message = (
        r"^test_families.py:\d+: Dimension 1 of x is sharded over tp, but view reads it as 10 "
        r"groups of 8, and 4 ranks would hold 2\.5 groups each\. Use tp=2, 5 or 10, or keep"
    )
    with pytest.raises(hp.LayoutError, match=message):
        hp.infer(program, hp.Plan(hp.Mesh(tp=4), inputs=["[_, tp]"]), strict=True)


def test_a_promised_output_size_becomes_the_shards_own():
    def repeated(x):
        return x.repeat_interleave(3, dim=1, output_size=24)

    assert free(repeated, (leaf(3, 8),), ["[dp, tp]"], dp=2, tp=4) == "[dp, tp]"


def test_squeeze_keeps_a_dimension_of_which_a_rank_holds_one_element():
    assert free(torch.squeeze, (leaf(4, 1, 3),), ["[tp, _, _]"]) == "[tp, _]"


def test_view_as_takes_the_full_shape_of_a_split_tensor():
    assert free(torch.Tensor.view_as, (leaf(24), rand(4, 6)), ["[_]", "[tp, _]"]) == "[_, _]"


@pytest.mark.filterwarnings("ignore:Using torch.cross")
def test_cross_finds_its_dimension_in_the_full_tensor_not_in_the_shard():
    assert free(torch.cross, (leaf(12, 3), leaf(12, 3)), ["[tp, _]"] * 2) == "[tp, _]"


@pytest.mark.parametrize("triangle", [lambda x: x.triu(-8), lambda x: x.clone().tril_(2)])
def test_a_triangle_follows_the_diagonal_of_the_full_matrix(triangle):
    assert free(triangle, (leaf(33, 31),), ["[dp, tp]"], dp=2, tp=4) == "[dp, tp]"


def test_an_embedding_with_split_rows_gives_its_padding_row_no_gradient():
    args = (torch.tensor([[0, 12, 5, 12]]), leaf(13, 3), -1)
    assert free(F.embedding, args, ["[_, _]", "[tp, _]"]) == "[_, _, _] sum(tp)"


def test_split_terms_of_index_add_leave_a_sum_with_the_target_counted_once():
    args = (leaf(3, 2), 0, torch.tensor([0, 2, 2, 1, 0, 2, 2, 1]), leaf(8, 2))
    assert free(torch.index_add, args, ["[_, _]", "[tp]", "[tp, _]"]) == "[_, _] sum(tp)"


def written(x, mask, values):
    x = x.clone()
    x[mask] = values
    return x


def test_one_value_is_written_under_a_mask_without_communication():
    mask = torch.arange(24).reshape(8, 3) % 5 == 0
    assert free(written, (leaf(8, 3, 2), mask, 7.0), ["[tp, _, _]", "[tp, _]"]) == "[tp, _, _]"
    layouts = ["[tp, _, _]", "[tp, _]", "[_]"]
    assert free(written, (leaf(8, 3, 2), mask, leaf(2)), layouts) == "[tp, _, _]"


def test_a_value_for_each_masked_element_needs_the_masked_dimensions_unsharded():
    args = (leaf(8, 4), torch.arange(8) % 3 == 0, leaf(3, 4))
    assert moves(written, args, ["[tp, _]", "[tp]", "[_, _]"])
    assert free(written, args, ["[_, tp]", "[_]", "[_, tp]"]) == "[_, tp]"
    assert free(lambda x, mask: x[mask], args[:2], ["[_, tp]", "[_]"]) == "[_, tp]"


@pytest.mark.parametrize("fn", [torch.nonzero, torch.unique, torch.where, lambda x: x[x > 0]])
def test_shapes_that_depend_on_data_are_gathered_with_the_reason(fn):
    sharded = checked(fn, (torch.tensor([0, 2, 0, 0, 1, 2, 3, 0]),), ["[tp]"])
    assert all("depends on the" in each.why for each in sharded.collectives)
    assert set(kinds(sharded)) == {"all_gather"}


def test_a_histogram_adds_up_only_if_its_bins_are_fixed():
    assert free(lambda x: x.histc(5, -1, 1), (rand(9),), ["[tp]"]) == "[_] sum(tp)"
    assert moves(lambda x: x.histc(5), (rand(9),), ["[tp]"]) == ["all_gather"]


def test_an_operator_without_a_rule_is_gathered_and_says_so():
    (collective,) = checked(torch.combinations, (rand(8),), ["[tp]"]).collectives
    assert "combinations has no rule" in collective.why and "register_rule" in collective.remedy
