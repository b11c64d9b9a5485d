"""The notation, who holds what, and the same layouts in the peers' forms."""

import pickle
import random
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.tensor import Partial, Replicate, Shard

import hp_explore as hp
from tests.support.random_layouts import random_layout, random_mesh

MESH = hp.Mesh(dp=2, tp=4)


def held(text, size, mesh=MESH):
    return [list(mesh.layout(text).indices((size,), rank)[0]) for rank in mesh.ranks]


@pytest.mark.parametrize(
    "text",
    [
        "[]",
        "[dp, _]",
        "[tp*dp, _]",
        "[_, _] sum(dp, tp)",
        "[_] sum(dp) max(tp)",
        "[3*tp, dp]",
        "[(4096+1024+1024)*tp, _]",
        "[tp/2, tp%2] avg(dp)",
    ],
)
def test_a_layout_prints_as_it_was_written(text):
    assert str(MESH.layout(text)) == text


@pytest.mark.parametrize(
    "spec", [["dp", None], ("dp", "_"), " [ dp ,_ ] ", "[dp, None]", "['dp', null]", "[dp, _,]"]
)
def test_other_spellings_mean_the_same(spec):
    assert MESH.layout(spec) == MESH.layout("[dp, _]")


@pytest.mark.parametrize("size", [0, 1, 5, 7, 8, 13])
@pytest.mark.parametrize("text", ["[dp*tp]", "[tp*dp]"])
def test_uneven_shards_are_nested_chunks(size, text):
    def chunk(tensor, count, index):
        return [*tensor.chunk(count), *[tensor[:0]] * count][index]

    for rank, got in enumerate(held(text, size)):
        cuts = [(2, rank // 4), (4, rank % 4)][:: 1 if text == "[dp*tp]" else -1]
        assert got == chunk(chunk(torch.arange(size), *cuts[0]), *cuts[1]).tolist()


def test_each_fused_block_is_split_on_its_own():
    blocks = torch.arange(16).split([8, 4, 4])
    want = [torch.cat([block.chunk(4)[rank] for block in blocks]).tolist() for rank in range(4)]
    assert held("[(8+4+4)*tp]", 16, hp.Mesh(tp=4)) == want


def test_a_part_of_an_axis_copies_over_the_rest():
    assert held("[tp/2]", 2, hp.Mesh(tp=4)) == [[0], [0], [1], [1]]
    assert held("[tp%2]", 2, hp.Mesh(tp=4)) == [[0], [1], [0], [1]]


def test_a_rank_list_renames_the_devices():
    mesh = hp.Mesh(tp=2, ranks=[7, 3])
    assert list(mesh.layout("[tp]").indices((4,), 3)[0]) == [2, 3]
    with pytest.raises(hp.LayoutError, match="Rank 0 is not one of"):
        mesh.layout("[tp]").indices((4,), 0)


def test_a_tensor_map_counts_axes_from_the_right():
    layout = MESH.layout("[dp, _] sum(tp)")
    assert (layout.tensor_map, layout.partial) == ((1, -1), {"tp": "sum"})
    assert MESH.layout("[tp*dp]").tensor_map == ((0, 1),)
    assert MESH.from_tensor_map((1, -1), {"tp": "sum"}) == layout


def test_placements_go_both_ways():
    pairs = {
        "[_, dp] prod(tp)": (Shard(1), Partial("product")),
        "[dp*tp, _]": (Shard(0), Shard(0)),
        "[_, tp]": (Replicate(), Shard(1)),
    }
    for text, placements in pairs.items():
        assert MESH.layout(text).placements == placements
        assert MESH.from_placements(placements, 2) == MESH.layout(text)


@pytest.mark.parametrize(
    ("text", "form", "reason"),
    [
        ("[3*tp]", "tensor_map", "no fused blocks"),
        ("[tp/2]", "tensor_map", "part of an axis"),
        ("[tp*dp]", "placements", "in mesh order"),
        ("[_] sum(dp) max(tp)", "placements", "order of unlike reductions"),
    ],
)
def test_a_form_that_cannot_express_a_layout_refuses(text, form, reason):
    with pytest.raises(hp.LayoutError, match=reason):
        getattr(MESH.layout(text), form)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[tq, _]", "no axis 'tq'; its axes are dp, tp"),
        ("[tp, tp]", "tp is used twice"),
        ("[tp] sum(tp)", "tp is used twice"),
        ("[dp tp]", "Put commas between dimensions"),
        ("dp, _", "one pair of brackets"),
        ("[_] mean(tp)", "A mean is avg"),
        ("[tp*3]", "Blocks come before an axis"),
        ("[tp/3]", "must divide 4"),
    ],
)
def test_a_bad_layout_names_its_cause(text, cause):
    with pytest.raises(hp.LayoutError, match=cause):
        MESH.layout(text)


@pytest.mark.parametrize(
    ("axes", "cause"),
    [
        ({}, "at least one axis"),
        ({"tp": 0}, "tp has size 0"),
        ({"tp": 2.0}, "whole number"),
        ({"tp": 2, "ranks": [1, 1]}, "listed twice"),
        ({"dp": 1 << 20, "tp": 1 << 20}, "limit of 1,048,576"),
        ({f"a{n}": 1 for n in range(17)}, "the limit is 16"),
    ],
)
def test_a_bad_mesh_names_its_cause(axes, cause):
    with pytest.raises(hp.LayoutError, match=cause):
        hp.Mesh(**axes)


def test_random_layouts_survive_text_and_pickle():
    for seed in range(300):
        rng = random.Random(seed)
        mesh = random_mesh(rng)
        layout = random_layout(rng, mesh, (12, 8, 5))
        assert mesh.layout(str(layout)) == layout == pickle.loads(pickle.dumps(layout))


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from([*"[](),*+/%_ 0123٣²'", "dp", "tp", "sum", "max", "9" * 30]) | st.text(),
        max_size=12,
    )
)
def test_any_text_gives_a_layout_or_our_own_error(words):
    for text in ("".join(words), f"[{''.join(words)}]"):
        try:
            layout = MESH.layout(text)
        except hp.LayoutError:
            continue
        assert MESH.layout(str(layout)) == layout


def test_layouts_and_plans_load_no_torch():
    script = (
        "import sys, hp_explore as hp; mesh = hp.Mesh(tp=2); mesh.layout('[tp]').tensor_map;"
        "hp.Plan(mesh, inputs=['[tp]']); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
