"""The diagram says what the per-rank program does: no collective lost, doubled or invented."""

import itertools
import random
from collections import Counter

import pytest
import torch
from torch import nn

import hp_explore as hp
from hp_explore.inference import partition
from hp_explore.inference.steps import Source
from hp_explore.views.program.collective import collective_html
from hp_explore.views.program.index import ProgramIndex
from hp_explore.views.program.steps import lines_of
from hp_explore.views.workbench.diagram import Diagram, value_text
from hp_explore.views.workbench.flow import MOST_NODES, flow_of
from hp_explore.views.workbench.graph_layout import Link, arrange
from hp_explore.views.workbench.module_index import modules_of
from hp_explore.views.workbench.pinned_layouts import PinnedLayouts
from tests.support.models import tiny_program

MEGATRON = {"data": "dp", "tensor": "tp"}


def index_of(family, mesh=None, **roles):
    program = tiny_program(family)
    return ProgramIndex(
        partition(program, hp.preset(program, mesh or hp.Mesh(dp=2, tp=2), **roles))
    )


def flow(index, name, phase="forward"):
    return flow_of(index, modules_of(index.program).by_name[name].region, phase)


def story(nodes):
    """Each node's title, with the layouts that come into it."""
    return [(node.title, [str(wire.layout) for wire in node.given]) for node in nodes]


def test_a_megatron_mlp_is_split_between_its_projections_and_summed_after_them():
    assert story(flow(index_of("llama", **MEGATRON), "model.layers.0.mlp")) == [
        ("x", []),
        ("gate_proj", ["[dp, _, _]"]),
        ("act_fn", ["[dp, _, tp]"]),
        ("up_proj", ["[dp, _, _]"]),
        ("mul", ["[dp, _, tp]", "[dp, _, tp]"]),
        ("down_proj", ["[dp, _, tp]"]),
        ("all-reduce tp", ["[dp, _, _] sum(tp)"]),
        ("result", ["[dp, _, _]"]),
    ]


def test_backwards_a_megatron_mlp_sums_the_gradient_of_its_input_once():
    nodes = flow(index_of("llama", tensor="tp"), "model.layers.0.mlp", "backward")
    assert story(nodes)[:3] == [
        ("x", []),
        ("all-reduce tp", ["[_, _, _]"]),
        ("gate_proj", ["[_, _, _] sum(tp)"]),
    ]
    assert [node.kind for node in nodes].count("collective") == 1


def test_a_layer_shows_the_all_reduces_that_end_its_attention_and_its_mlp():
    titles = [node.title for node in flow(index_of("llama", **MEGATRON), "model.layers.0")]
    after = dict(itertools.pairwise(titles))
    assert after["self_attn"] == after["mlp"] == "all-reduce tp"


def test_repeated_layers_are_one_node_that_counts_their_collectives():
    index = index_of("llama", **MEGATRON)
    layers = len(index.program.root.callee.model.layers)
    (folded,) = [node for node in flow(index, "model") if len(node.modules) > 1]
    assert folded.title == f"layers.* ×{layers}"
    assert len(folded.inside) == 2 * layers


@pytest.mark.parametrize(
    ("family", "mesh", "roles"),
    [
        ("llama", None, MEGATRON | {"sequence": True, "zero": 3}),
        ("gpt2", None, MEGATRON | {"zero": 1}),
        ("gpt2", hp.Mesh(pp=2, tp=2), {"pipeline": "pp", "tensor": "tp"}),
        ("qwen3", hp.Mesh(dp=2, cp=2), {"data": "dp", "context": "cp", "zero": 2}),
        ("t5", None, MEGATRON | {"zero": 3}),
        ("bert", None, MEGATRON),
        ("mixtral", hp.Mesh(ep=2), {"expert": "ep"}),
    ],
)
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_every_collective_of_a_module_is_in_its_diagram_once(family, mesh, roles, phase):
    index = index_of(family, mesh, **roles)
    pinned = PinnedLayouts(index)
    assert Counter(index.numbered().values()) == Counter(index.collectives)
    for module in modules_of(index.program).by_name.values():
        nodes = flow_of(index, module.region, phase)
        shown = Counter(n for node in nodes for n in (*node.inside, node.collective))
        steps = set(index.steps_of(module.region))
        for number, collective in index.numbered().items():
            if collective.phase != phase:
                assert not shown[number]
            elif not isinstance(collective.step, Source):
                assert shown[number] == (collective.step in steps), (module.name, collective)
            elif module.parent is None or collective.step.local.value in module.params.values():
                assert shown[number] >= 1, (module.name, collective)
        for node in nodes:
            if node.collective is not None and phase == "forward":
                hop = index.collective(node.collective).hop
                assert hop is None or node.given[0].layout == hop.source
        if nodes:
            drawn = Diagram(index, nodes, phase, pinned, value_text).html(lambda node: False, "")
            assert drawn.count("hpx-wb-node") == len(nodes)


def linear_index(**pins):
    program = hp.trace(nn.Linear(4, 4, bias=False), torch.ones(4, 4, requires_grad=True))
    return ProgramIndex(partition(program, hp.Plan(hp.Mesh(dp=2), inputs=["[dp, _]"], **pins)))


@pytest.mark.parametrize("section", ["grads", "params"], ids=["zero 2", "zero 3"])
def test_under_zero_backward_scatters_the_gradient_but_gathers_the_weight(section):
    index = linear_index(**{section: {"weight": "[dp, _]"}})
    lines = lines_of(index, index.program.root, "backward")
    sent = [line for line in lines if line.collective is not None]
    assert {line.title: line.subject for line in sent} == {
        "all-gather over dp": "weight",
        "reduce-scatter over dp": "weight.grad",
    }
    for line in sent:
        close_up = collective_html(index, index.collective(line.collective))
        assert ("the gradient of" in close_up) == line.title.startswith("reduce")


def test_a_weight_and_its_gradient_are_told_apart_when_they_take_the_same_route():
    index = linear_index(params={"weight": "[dp, _]"}, optimizer={"weight": "[_, dp]"})
    lines = lines_of(index, index.program.root, "backward")
    traded = [(x.subject, str(*x.after)) for x in lines if x.title == "all-to-all over dp"]
    assert traded == [("weight", "[_, dp]"), ("weight.grad", "[_, dp]"), ("weight", "[dp, _]")]


def test_under_zero_2_no_wire_shows_the_gradient_as_whole():
    nodes = flow(linear_index(grads={"weight": "[dp, _]"}), "", "backward")
    shown = {str(x.layout) for node in nodes for x in node.given if x.value.name == "weight"}
    assert shown == {"[dp, _]", "[_, _] sum(dp)"}


def test_a_pinned_layout_is_marked_and_an_inferred_one_is_not():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    program = hp.trace(model, (torch.ones(2, 4),))
    index = ProgramIndex(partition(program, hp.Plan(hp.Mesh(dp=2), inputs=["[dp, _]"])))
    diagram = Diagram(index, flow(index, ""), "forward", PinnedLayouts(index), value_text)
    drawn = diagram.html(lambda node: False, "")
    assert drawn.count('"hpx-wb-tag pinned"') == 1
    assert drawn.count('"hpx-wb-tag"') == 2


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.inner = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        x = self.first(x)
        return torch.cond(x.sum() > 0, lambda x: self.inner(x).sort(0)[0], lambda x: x * 2, (x,))


def test_a_condition_is_one_node_that_counts_the_collectives_of_its_branches():
    program = hp.trace(Branching(), (torch.ones(4, 4),))
    index = ProgramIndex(partition(program, hp.Plan(hp.Mesh(dp=2), inputs=["[dp, _]"])))
    nodes = flow(index, "")
    (cond,) = [node for node in nodes if node.title == "cond"]
    forward = [n for n, each in index.numbered().items() if each.phase == "forward"]
    own = [node.collective for node in nodes if node.collective is not None]
    assert cond.inside
    assert sorted(cond.inside + own) == forward


def test_a_module_of_very_many_steps_says_how_many_are_left_out():
    model = nn.Sequential(*(nn.Linear(n + 1, n + 2) for n in range(MOST_NODES + 10)))
    index = ProgramIndex(partition(hp.trace(model, (torch.ones(2, 1),)), hp.Plan(hp.Mesh(dp=2))))
    assert [node.title for node in flow(index, "")][-2:] == ["10 more steps", "result"]


@pytest.mark.parametrize("seed", range(20))
def test_boxes_and_lanes_never_overlap_and_every_edge_runs_down(seed):
    draw = random.Random(seed)
    sizes = [(draw.randint(40, 200), draw.randint(20, 60)) for _ in range(draw.randint(2, 30))]
    pairs = [sorted(draw.sample(range(len(sizes)), 2)) for _ in range(2 * len(sizes))]
    links = list({Link(source, 0, target) for source, target in pairs})
    placed = arrange(sizes, links)
    slots = {*placed.boxes, *itertools.chain(*placed.lanes)}
    for one, other in itertools.combinations(slots, 2):
        assert one.row != other.row or abs(one.x - other.x) >= (one.width + other.width) / 2
    for link in links:
        assert placed.boxes[link.source].y + sizes[link.source][1] < placed.boxes[link.target].y
    assert all(0 <= round(s.x - s.width / 2, 6) <= placed.width - s.width + 1e-6 for s in slots)
