"""The Step menu edits the plan, other edits keep the step, and every table has its totals."""

import re

import pytest
import torch
from bs4 import BeautifulSoup
from torch import nn

import hp_explore as hp
from hp_explore.display import bytes_text
from hp_explore.sharded import rank_program_of
from hp_explore.views.report import report_html
from hp_explore.widgets.registry import act
from hp_explore.widgets.step_edits import with_sequence_parallelism
from hp_explore.widgets.workbench.common import PAGES
from tests.support.models import llama3_program

MESH = hp.Mesh(pp=2, dp=2)
UNITS = {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}


@pytest.fixture(scope="module")
def program():
    layers = (nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)) for _ in range(8))
    return hp.trace(nn.Sequential(*layers), (torch.randn(24, 16),))


def staged(program, mesh=MESH, **step):
    return hp.preset(program, mesh, data="dp", pipeline="pp", **{"microbatches": 4} | step)


def notice(screen):
    return " ".join(screen.session.notice)


def total(texts):
    sizes = (re.match(r"([\d.]+) (\w+)", text).groups() for text in texts if text[:4] != "none")
    return sum(float(number) * UNITS[unit] for number, unit in sizes)


def test_each_control_gives_the_plan_of_hp_preset_and_can_be_undone(open_screen, program):
    screen, step = open_screen(program, staged(program)), {}
    assert screen.texts("[aria-label=Microbatches] option") == ["1", "2", "3", "4", "6", "12"]
    edits = [
        ("Microbatches", "6", {"microbatches": 6}),
        ("Schedule", "interleaved", {"schedule": "interleaved"}),
        ("Virtual stages", "4", {"virtual_stages": 4}),
        ("Schedule", "zero bubble", {"schedule": "zero_bubble"}),
        ("Modules to recompute", " {0,1}, 3 ", {"recompute": ["{0,1}", "3"]}),
        ("Recompute", "layers", {"recompute": "layers"}),
        ("Precision", "bf16", {"precision": "bf16"}),
    ]
    for label, value, change in edits:
        screen.use(label, value=value)
        assert (screen.problem, screen.plan) == (None, staged(program, **(step := step | change)))
    (label,) = screen.texts("[data-key=setting] > summary small")
    assert "zero bubble ×4 · 6 microbatches · layers recomputed · bf16 · h100" in label
    for _ in edits:
        screen.use("Undo")
    assert screen.plan == staged(program)


@pytest.mark.parametrize(
    ("label", "typed", "said"),
    [
        ("Virtual stages", "40", "only 16 of its modules"),
        ("Loss chunks", "0", "Loss chunks must be"),
        ("Modules to recompute", "mlp", "mlp"),
        ("Hardware file", "no such.yaml", "No such file"),
    ],
)
def test_a_bad_entry_is_refused_and_changes_nothing(open_screen, program, label, typed, said):
    screen = open_screen(program, staged(program))
    screen.use(label, value=typed)
    assert said in screen.problem
    assert not screen.session.past


def test_a_hardware_file_gives_the_capacity_and_hides_no_card(open_screen, program, tmp_path):
    (path := tmp_path / "our cluster.yaml").write_text("name: h100\nlike: h100\nmemory: 40 GB\n")
    screen = open_screen(program, staged(program))
    screen.use("Hardware file", value=f" {path} ")
    assert "memory, of 40 GB" in screen.texts(".hpx-wb-figure small")
    screen.use("Hardware", value="h100")
    assert "memory, of 80 GB" in screen.texts(".hpx-wb-figure small")


@pytest.mark.parametrize(("batch", "count"), [(6, 3), (2, 1), (20, 2), (96, 16)])
def test_another_batch_gets_microbatches_that_divide_it(open_screen, program, batch, count):
    screen = open_screen(program, staged(program))
    screen.use("Batch", value=str(batch))
    assert screen.plan.microbatches == count
    assert "the microbatches" in notice(screen)


def test_edits_of_the_mesh_keep_the_step_or_name_what_goes(open_screen, program):
    step = {"schedule": "interleaved", "recompute": "layers"}
    screen = open_screen(program, staged(program, **step))
    screen.use("Size of pp", value="4")
    assert screen.plan == staged(program, hp.Mesh(pp=4, dp=2), **step)
    screen.use("Size of dp", value="4")
    assert "the microbatches from 4 to 3" in notice(screen)
    screen.use("Remove pp")
    assert screen.plan.recompute == ("layers",)
    assert re.search("Removed the pipeline .* the microbatches", notice(screen))


def test_a_preset_keeps_the_step_and_has_the_role_for_hsdp(open_screen, program):
    mesh, step = hp.Mesh(rep=2, pp=2, dp=2), {"schedule": "gpipe", "microbatches": 2}
    screen = open_screen(program, staged(program, mesh, recompute="layers", **step))
    screen.use("Apply preset", zero="3")
    assert screen.plan == staged(program, mesh, replicate="rep", zero=3, recompute="layers", **step)


def test_virtual_stages_are_drawn_on_their_ranks(open_screen, program):
    screen = open_screen(program, staged(program, virtual_stages=2))
    screen.choose("7")
    assert "3, at pp=1" in screen.texts(".hpx-facts dd")
    screen.session.view.player = True
    for number, each in screen.session.index.numbered().items():
        if each.kind == "send":
            act(screen.session, "show_collective", number=number)
            assert not (problems := screen.texts(".hpx-problem")), problems[0]
            assert "Sent 4 times" in " ".join(screen.texts(".hpx-wb-cause"))
    for title in PAGES:
        screen.use(title)
        assert not screen.texts(".hpx-problem"), title


def test_the_tables_of_collectives_add_up_to_the_total_on_their_page(open_screen, program):
    plan = staged(program, zero=3, recompute="layers")
    sharded = hp.infer(program, plan)
    sent = sum(sharded.cost().bytes_by("axis").values())
    assert sent > 2 * sum(each.bytes for each in sharded.collectives)

    page = BeautifulSoup(
        report_html(rank_program_of(sharded)).partition("<script")[0], "html.parser"
    )
    assert page.select(".hpx-report-tiles p")[2].text == bytes_text(sent)
    cells = [row.select("td")[5].text for row in page.select(".hpx-table tbody tr")]
    assert total(cells) == pytest.approx(sent, rel=0.005)

    screen = open_screen(program, staged(program))
    screen.use("Keep plan")
    screen.session.set_plan(plan)
    screen.use("Compare")
    *rows, last = screen.texts("[aria-label=Collectives] [role=cell]:last-child")
    assert total(rows) == pytest.approx(sent, rel=0.005)
    assert last.startswith(bytes_text(sent))
    assert "recompute" in screen.texts("[aria-label=Pins] .differs [role=rowheader]")


def test_the_strip_and_the_report_give_rates_notes_and_the_error_to_expect(open_screen):
    program = llama3_program("8b", layers=1, batch=8, tokens=2048)
    plan = hp.Plan(hp.Mesh(dp=16), inputs={"input_ids": "[dp, _]"})
    screen, sharded = open_screen(program, plan), hp.infer(program, plan)
    cost = sharded.cost()
    mfu, tokens = screen.texts(".hpx-wb-figure.rate b")
    assert mfu == f"{cost.mfu:.1%}"
    assert float(tokens.replace(",", "")) == pytest.approx(8 * 2048 / cost.seconds, rel=0.005)
    report = report_html(rank_program_of(sharded)).partition("<script")[0]
    for text in (*screen.texts(".hpx-wb-notes"), report):
        assert "idle" in text
        assert cost.accuracy in text
    assert mfu in report


def test_advice_makes_a_llama_fit_and_can_add_sequence_parallelism(open_screen):
    program, mesh = llama3_program("8b", layers=2, batch=2, tokens=8192), hp.Mesh(dp=2, tp=8)
    roles = {"data": "dp", "tensor": "tp"}
    plan = hp.preset(program, mesh, **roles)
    ours = hp.infer(program, with_sequence_parallelism(rank_program_of(hp.infer(program, plan))))
    standard = hp.infer(program, hp.preset(program, mesh, sequence=True, **roles))
    assert ours.cost().memory == standard.cost().memory

    screen = open_screen(program, plan)
    screen.use("Memory, GB", value=str(0.6 * hp.infer(program, plan).cost().total_memory / 1e9))
    screen.use("Advice")
    assert "=" not in screen.texts(".hpx-wb-advice")[0]
    screen.trigger(screen.page().select_one(".hpx-wb-advice .primary")["data-do"])
    assert not screen.texts(".hpx-wb-figure.bad")
