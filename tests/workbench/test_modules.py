"""The tree, edits to repeated layers, and selection that follows from one pane to the others."""

import pytest
import torch
from torch import nn

import hp_explore as hp
from hp_explore.views.html.words import bytes_text
from hp_explore.views.workbench.module_index import modules_of
from hp_explore.views.workbench.tree import MOST_ROWS

NAMES = ".hpx-wb-name"
CHOSEN_ROW = "[role=treeitem][aria-selected=true]"
UP = "model.layers.{}.mlp.up_proj"


def up_weights(screen):
    params = hp.infer(screen.session.program, screen.plan).params
    return [str(layout) for name, layout in params.items() if name.endswith("up_proj.weight")]


def test_repeated_layers_are_one_row_that_opens_and_closes(screen):
    assert screen.texts(NAMES).count("layers.* ×2") == screen.texts(NAMES).count("mlp") == 1
    assert "up_proj" not in screen.texts(NAMES)
    screen.use("Open model.layers.*.mlp")
    assert "up_proj" in screen.texts(NAMES)
    screen.use("Close model.layers.*")
    assert "mlp" not in screen.texts(NAMES)


def test_a_row_adds_up_all_repeats(screen):
    screen.use("Kind of step", value="inference")
    screen.choose(UP.format(0))
    model = screen.session.program.root.callee
    halves = sum(layer.mlp.up_proj.weight.nbytes // 2 for layer in model.model.layers)
    assert screen.texts(f"{CHOSEN_ROW} .memory") == [bytes_text(halves)]

    screen.choose("model.layers.0")
    batch, tokens = screen.session.program.inputs["input_ids"].type.shape
    hidden = batch // 2 * tokens * model.config.hidden_size * 4
    # Two all-reduces in each of two layers; between two ranks, each sends the tensor once.
    assert screen.texts(f"{CHOSEN_ROW} .sent") == [bytes_text(4 * hidden)]


def test_a_row_tells_a_pinned_layout_from_an_inferred_one(screen):
    screen.choose(UP.format(0))
    assert screen.texts(f"{CHOSEN_ROW} .hpx-layout") == ["[tp, _]", "[dp, _, tp]"]
    assert screen.texts(f"{CHOSEN_ROW} .pinned") == ["[tp, _]"]


@pytest.mark.parametrize(
    ("query", "leaves"),
    [
        ("UP_proj", ["up_proj"]),
        ("layers.*.mlp.up", ["up_proj"]),
        ("*.{gate,up}_proj", ["gate_proj", "up_proj"]),
        ("attn linear", ["q_proj", "k_proj", "v_proj", "o_proj"]),
        ("{", []),
        ("no such thing", []),
    ],
)
def test_search_finds_modules_by_name_pattern_or_class(screen, query, leaves):
    screen.use("Find a module", value=query)
    assert screen.texts(f"[role=treeitem]:not([aria-expanded]) {NAMES}") == leaves
    assert not screen.texts(".hpx-problem")


def test_search_for_one_layer_leads_to_that_layer(screen):
    screen.use("Find a module", value="layers.1.mlp.up")
    screen.use("up_proj")
    assert screen.session.region.name == UP.format(1)


def test_an_edit_applies_to_all_repeats_as_one_pattern(screen):
    screen.choose(UP.format(1))
    screen.use("weight dim 0 none")
    assert up_weights(screen) == ["[_, _]", "[_, _]"]
    assert list(screen.plan.params)[-1] == "model.layers.*.mlp.up_proj.weight"
    assert not screen.texts(".hpx-wb-layouts .hpx-badge")


def test_an_edit_may_apply_to_one_repeat_and_the_row_says_so(screen):
    screen.choose(UP.format(0))
    screen.use("Which of layers.*", value="1")
    screen.use("only this")
    screen.use("weight dim 0 none")
    assert up_weights(screen) == ["[tp, _]", "[_, _]"]
    assert screen.texts(f"{CHOSEN_ROW} .hpx-badge") == ["varies"]


def test_dimensions_are_named(screen):
    screen.choose(UP.format(0))
    assert screen.texts(".hpx-pickers > span")[:3] == ["batch", "sequence", "hidden"]


def test_a_click_in_the_diagram_moves_the_tree_and_the_code(screen):
    screen.choose("model.layers.0.mlp")
    screen.use("mul")
    assert screen.texts(f"{CHOSEN_ROW} {NAMES}") == ["mlp"]
    assert screen.texts(".hpx-wb-node.chosen .title") == ["mul"]
    lit = screen.texts(".hpx-line[aria-current]")
    assert len(lit) == 2 and all("*" in line for line in lit)


def test_a_click_in_the_code_moves_the_diagram(screen):
    screen.choose("model.layers.0")
    (line, _) = [
        each for each in screen.page().select(".hpx-line") if "self.mlp(" in each.get_text()
    ]
    screen.trigger(line["data-do"])
    assert screen.texts(f"{CHOSEN_ROW} {NAMES}") == ["mlp"]
    assert screen.texts(".hpx-wb-flow header .hpx-muted") == ["mlp"]


def test_a_collective_in_the_diagram_is_lit_in_the_tree_and_the_generated_code(screen):
    screen.choose("model.layers.0.mlp")
    screen.use("all-reduce tp")
    assert screen.texts(f"{CHOSEN_ROW} {NAMES}") == ["down_proj"]
    assert screen.texts(".hpx-wb-node.chosen .title") == ["all-reduce tp"]
    assert any("all_reduce" in line for line in screen.texts(".hpx-line[aria-current]"))


def test_layers_that_differ_are_folded_apart():
    sizes = [(4, 8), (8, 8), (8, 8), (8, 8), (8, 8), (8, 2)]
    model = nn.Sequential(*(nn.Linear(*size) for size in sizes))
    modules = modules_of(hp.trace(model, (torch.ones(2, 4),)))
    assert [modules.folded_name(f"{n}.bias") for n in (0, 2, 5)] == [
        "0.bias",
        "{1…4}.bias",
        "5.bias",
    ]
    assert modules.counterparts("2.bias") == ["1.bias", "2.bias", "3.bias", "4.bias"]


def test_repeats_inside_repeats_all_count():
    def block():
        return nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))

    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(block(), block()))
    modules = modules_of(hp.trace(model, (torch.ones(2, 4),)))
    assert modules.counterparts("1.1.2:linear") == [
        f"1.{a}.{b}:linear" for a in "01" for b in "012"
    ]


def test_only_so_many_rows_are_drawn(open_screen):
    model = nn.Sequential(*(nn.Linear(n + 1, n + 2) for n in range(MOST_ROWS + 9)))
    screen = open_screen(hp.trace(model, (torch.ones(2, 1),)), hp.Plan(hp.Mesh(dp=2)))
    assert len(screen.texts(NAMES)) == MOST_ROWS
    assert "10 more rows" in screen.texts(".hpx-wb-tree .hpx-note")[0]


def test_a_lone_operator_has_no_workbench(open_screen):
    screen = open_screen(hp.trace(torch.relu, (torch.ones(4),)), hp.Plan(hp.Mesh(dp=2)))
    assert not screen.texts(".hpx-wb-tree, .hpx-wb-summary, .hpx-wb-flow")
