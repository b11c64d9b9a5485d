"""Pictures say what the layouts say: each is read back and held against `Layout.indices`."""

import itertools
import random
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch

import hp_explore as hp
from hp_explore.views.html.markup import tag
from hp_explore.views.html.palette import device_colour
from hp_explore.views.html.words import number_text
from hp_explore.views.layout.mesh import mesh_svg
from hp_explore.views.layout.mesh_figure import mesh_figure
from hp_explore.views.layout.tensor_map import tensor_map_svg
from hp_explore.views.program.code import highlighted
from tests.support.random_layouts import random_layout, random_mesh

MESH = hp.Mesh(dp=2, tp=4)


def cells_of(svg, shape):
    """For each cell of a map: its indices, the places that light it, and its chips."""
    for cell in ElementTree.fromstring(svg).iterfind(".//*[@data-on]"):
        entries = re.match(r"\[(.*?)\]", cell.findtext("{*}title"))[1].split(", ")
        runs = []
        for entry, size in zip(entries, shape, strict=True):
            start, colon, stop = entry.partition(":")
            runs.append(range(int(start or 0), int(stop or size) if colon else int(start) + 1))
        terms = [tuple(map(int, term.split(":"))) for term in cell.get("data-on").split()]
        chips = {
            int(chip.get("data-device")): int(chip.findtext("{*}text"))
            for chip in cell.iterfind(".//*[@data-device]")
        }
        yield runs, terms, chips


@pytest.mark.parametrize("seed", range(4))
def test_a_map_names_exactly_the_ranks_that_hold_each_cell(seed):
    rng, cells = random.Random(seed), 0
    for _ in range(60):
        mesh = random_mesh(rng)
        shape = tuple(rng.choice((1, 3, 6, 7, 12, 24)) for _ in range(rng.randint(1, 4)))
        layout = random_layout(rng, mesh, shape)
        held = [layout.indices(shape, rank) for rank in mesh.ranks]
        for runs, terms, chips in cells_of(tensor_map_svg(layout, shape), shape):
            holders = {
                place
                for place, indices in enumerate(held)
                if all(set(run) <= set(own) for run, own in zip(runs, indices, strict=True))
            }
            lit = {p for p in range(mesh.size) if all(p // s % n == at for s, n, at in terms)}
            assert lit == holders, (layout, shape)
            assert chips.items() <= {place: mesh.ranks[place] for place in holders}.items()
            cells += bool(chips)
    assert cells > 100


def test_the_cells_of_a_small_map_cover_the_tensor_once():
    shape, layout = (7, 24), MESH.layout("[dp, 3*tp]")
    cells = cells_of(tensor_map_svg(layout, shape, width=400), shape)
    drawn = sorted(index for runs, _, _ in cells for index in itertools.product(*runs))
    assert drawn == list(itertools.product(range(7), range(24)))


def test_ranks_that_hold_nothing_are_named():
    # torch.chunk cuts 5 into 2, 2, 1 and nothing.
    svg = tensor_map_svg(hp.Mesh(tp=4).layout("[tp]"), (5,))
    assert list(ElementTree.fromstring(svg).itertext())[-2:] == ["empty on", "3"]


def test_a_partial_sum_reads_as_a_sum():
    svg = tensor_map_svg(MESH.layout("[dp] sum(tp)"), (8,))
    assert (svg.count(">+<"), svg.count("a partial sum over 4 ranks")) == (6, 2)


def test_a_picture_does_not_grow_with_the_mesh():
    small, large = hp.Mesh(a=16, b=16, c=16), hp.Mesh(a=64, b=128, c=128)
    for draw in (mesh_svg, lambda mesh: tensor_map_svg(mesh.layout("[a, b] sum(c)"), (4096, 4096))):
        assert draw(large).count("<") == draw(small).count("<") < 700


def test_a_device_has_one_colour_and_its_rank_in_both_pictures_of_the_mesh():
    from plotly.graph_objects import Figure

    mesh = hp.Mesh(pp=2, dp=2, tp=4, ranks=range(115, 99, -1))
    flat = {
        chip.findtext("{*}title"): chip.find("{*}rect").get("fill")
        for chip in ElementTree.fromstring(mesh_svg(mesh)).iterfind(".//*[@data-device]")
    }
    points = Figure(mesh_figure(mesh)).data[-1]  # Plotly checks every property.
    assert dict(zip(points.hovertext, points.marker.color, strict=True)) == flat
    assert flat["rank 102: pp=1, dp=1, tp=1"] == device_colour(mesh, 13)
    assert len(set(flat.values())) == 16


@pytest.mark.parametrize(
    ("number", "text"),
    [
        (3.0, "3"),
        (-0.001, "-0.001"),
        (1e-9, "1e-9"),
        (-0.0, "0"),
        (True, "T"),
        (float("nan"), "nan"),
    ],
)
def test_an_element_is_written_shortly_and_a_small_one_is_not_zero(number, text):
    assert number_text(number) == text


def test_text_and_attributes_are_escaped():
    hostile = "\"'><img src=x>&amp;"
    element = ElementTree.fromstring(tag("p", hostile, [tag("b", hostile)], title=hostile))
    assert (element.text, element.get("title"), element[0].text) == (hostile,) * 3


def test_highlighting_keeps_every_character():
    source = 'def f(x):\n    """<b>\n\n    é"""\n    return x < 1  # & more\n'
    lines = [
        "".join(ElementTree.fromstring(tag("p", line)).itertext()) for line in highlighted(source)
    ]
    assert lines == source.splitlines()


def test_a_sharded_program_and_its_run_draw_themselves():
    program = hp.trace(torch.matmul, (torch.randn(8, 16), torch.randn(16, 8)))
    sharded = hp.infer(program, hp.Plan(MESH, ["[dp, tp]", "[tp, _]"], ["[dp, _]"]))
    html = sharded._repr_mimebundle_()["text/html"]
    assert html.count("Tensor map of") == 3
    assert "all-reduce over tp" in html
    assert "<button" not in html
    assert "8 ranks match" in sharded.run()._repr_mimebundle_()["text/html"]


def test_a_mesh_a_layout_and_a_plan_draw_themselves_without_torch_or_widgets():
    script = """
import sys, hp_explore as hp
mesh = hp.Mesh(dp=2, tp=4)
for value in (mesh, mesh.layout("[dp, 3*tp]"), hp.Plan(mesh, ["[dp]"], params={"w": "[tp, _]"})):
    assert 'data-device="7"' in value._repr_mimebundle_()["text/html"]
assert not {"torch", "plotly", "ipywidgets"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
