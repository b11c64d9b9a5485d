"""The player's hops end where torch's collectives do, and send what a ring sends."""

import xml.etree.ElementTree as ET

import pytest
import torch

import hp_explore as hp
from hp_explore import course
from hp_explore.views.html.words import number_text
from hp_explore.views.player.from_collective import chunk_of, chunks_of, collective_player
from hp_explore.views.player.hops import ring

REDUCE = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "prod": torch.prod}


def last_frame(kind, held, reduction="sum"):
    chunks = [
        [chunk_of(own, rank)] if kind == "all_gather" else chunks_of(own, rank, len(held))
        for rank, own in enumerate(held)
    ]
    return ring(kind, chunks, reduction).frames[-1]


def values_on(frame, rank):
    return [v for slot in sorted(frame.held) if slot[0] == rank for v in frame.held[slot].values]


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
@pytest.mark.parametrize("reduction", REDUCE)
def test_reductions_end_with_torchs_values_and_a_rings_bytes(ranks, reduction):
    held = torch.randn(ranks, 2 * ranks, generator=torch.Generator().manual_seed(ranks))
    want, size = REDUCE[reduction](held, 0), held[0].numel() * 4
    everywhere, scattered = (
        last_frame(k, held, reduction) for k in ("all_reduce", "reduce_scatter")
    )
    for rank in range(ranks):
        torch.testing.assert_close(torch.tensor(values_on(everywhere, rank)), want)
        torch.testing.assert_close(
            torch.tensor(values_on(scattered, rank)), want.chunk(ranks)[rank]
        )
    assert set(scattered.sent) == {size * (ranks - 1) / ranks}
    assert set(everywhere.sent) == {2 * size * (ranks - 1) / ranks}


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_an_all_gather_concatenates_and_an_all_to_all_transposes(ranks):
    held = torch.arange(float(ranks * ranks)).view(ranks, ranks)
    gathered, traded = last_frame("all_gather", held[:, :2]), last_frame("all_to_all", held)
    for rank in range(ranks):
        assert values_on(gathered, rank) == held[:, :2].flatten().tolist()
        assert values_on(traded, rank) == held[:, rank].tolist()
    assert (set(gathered.sent), set(traded.sent)) == ({8 * (ranks - 1)}, {4 * (ranks - 1)})


def texts_of_last_frame(html):
    start = html.rindex("<svg")
    picture = ET.fromstring(html[start : html.index("</svg>", start) + 6])
    return {each.text for each in picture.iter("{http://www.w3.org/2000/svg}text")}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("[tp, _]", "[_, _]"),
        ("[_, _] sum(tp)", "[_, _]"),
        ("[_, _] sum(tp)", "[tp, _]"),
        ("[_, _] sum(tp)", "[dp, _]"),
        ("[tp, _]", "[_, tp]"),
        ("[dp*tp, _]", "[tp*dp, _]"),
    ],
)
def test_a_plans_collective_is_played_with_the_runs_own_numbers(before, after):
    x, mesh = torch.arange(100, 116).view(4, 4), hp.Mesh(dp=2, tp=2)
    plan = hp.Plan(mesh, inputs=[before], outputs=[after])
    sharded = hp.infer(hp.trace(lambda x: x, (x,)), plan)
    (collective,) = sharded.collectives
    shown = " ".join(texts_of_last_frame(str(collective_player(collective, mesh, sharded.run()))))
    rows, columns = mesh.layout(after).indices(x.shape, 1)
    assert number_text(x[rows[0], columns[0]].item()) in shown


def test_every_collective_of_a_model_can_be_played():
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(4)))
    program, mesh = hp.trace(model, (torch.randn(16, 32),)), hp.Mesh(pp=2, dp=2, tp=16)
    plan = hp.preset(program, mesh, pipeline="pp", data="dp", tensor="tp", zero=3)
    for collective in hp.infer(program, plan).collectives:
        html = str(collective_player(collective, mesh))
        assert "example" in html
        assert collective.kind.replace("_", "-") in html


def test_a_hop_is_saved_as_an_svg_file(tmp_path):
    course.play("all-reduce", [[1, 2], [10, 20]]).save(tmp_path / "hop.svg")
    texts = {each.text for each in ET.parse(tmp_path / "hop.svg").iter()}
    assert {"11", "22", "All-reduce. Hop 2 of 2."} <= texts


def test_a_students_numbers_add_up_and_others_are_said_to_be_rounded():
    html = course.play("all_reduce", [[140000, 100.4], [123456789, 100.4]])._html
    assert {"123596789", "200.8"} <= texts_of_last_frame(html) and "rounded" not in html
    assert "shown rounded" in course.play("all_reduce", torch.rand(2, 2))._html


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("allreduce",), "Did you mean .*all_reduce"),
        (("all_gather", 100), "2 to 8 ranks"),
        (("all_reduce", [[1], [1, 2]]), "one shape"),
    ],
)
def test_what_cannot_be_played_is_refused(args, message):
    with pytest.raises(hp.LayoutError, match=message):
        course.play(*args)
