"""Runs, rules and jobs on screen: never frozen, never stale, and usable after any failure."""

import gc
import itertools
import sys
import threading
import weakref

import ipywidgets
import psutil
import pytest
import torch

import hp_explore as hp
from hp_explore import targets
from hp_explore.targets.local.interpreter import run_locally
from hp_explore.widgets import kernel
from hp_explore.widgets.session import MOST_UNDOS
from tests.support.fake_cuda import FakeCuda
from tests.support.screens import Headless

PATIENCE = 120


@torch.library.custom_op("screen_tests::running_total", mutates_args=())
def running_total(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(-1)


@running_total.register_fake
def _(x):
    return torch.empty_like(x)


@pytest.fixture
def own_operator(opened):
    plan = hp.Plan(hp.Mesh(dp=2, tp=2), inputs=["[dp, tp]"])
    yield opened(lambda x: running_total(x * 2) + 1, (torch.randn(4, 8),), plan=plan)
    hp.register_rule(running_total, None)


@pytest.fixture
def slow_target():
    """A target named "slow" that reports progress until `finish` is set, or it is cancelled."""
    started, finish = threading.Event(), threading.Event()

    def compile_slowly(rank_program):
        def run(job):
            started.set()
            while not finish.wait(0.01):
                job.progress(0.5, "half way")
            return run_locally(rank_program, job)

        return run

    hp.target_registry.register("slow", hp.Target(compile=compile_slowly, description="Waits."))
    yield started, finish
    finish.set()
    hp.target_registry.unregister("slow")


def test_an_operator_without_a_rule_is_marked_and_a_guess_waits_to_be_registered(own_operator):
    screen = own_operator
    assert "no rule" in screen.text("#why")
    screen.click("Guess a rule")
    assert "a guess" in screen.text("#tabs")
    assert screen.layout("result") == "[_, _]"
    screen.click("Register it")
    assert screen.layout("result").startswith("[dp")
    assert "no rule" not in screen.text("#why")
    assert "4 ranks match" in screen.text("#status")


def test_a_wrong_rule_makes_the_run_wrong_and_the_screen_shows_where(own_operator):
    screen = own_operator
    hp.register_rule(running_total, "i j -> i j")  # As from another cell.
    screen.click("Values")
    assert "Wrong" in screen.text("#status")
    assert "running_total" in screen.text(".hpx-step.wrong")
    screen.click("Show where")
    assert "running_total" in screen.session.focus.op.name
    # A running total is right on the first rank along tp, and on no other.
    marked = {tile["data-on"] for tile in screen.select("[data-on]:has(.hpx-wrong)")}
    assert marked == {"1:4:1", "1:4:3"}


def test_a_rule_that_does_not_fit_is_refused_and_taken_back(own_operator):
    screen = own_operator
    screen.click("Rules")
    label = screen.select(".hpx-rules input")[0]["aria-label"]
    screen.type(label, "i j k -> i j k")
    assert "do not fit" in screen.problem
    assert "no rule" in screen.text("#why")
    assert hp.infer(screen.explorer.program, screen.explorer.plan).run().ok


def test_values_are_those_of_each_rank(opened):
    x = torch.arange(8.0).view(2, 4)
    screen = opened(torch.sum, (x, 1), plan=hp.Plan(hp.Mesh(tp=2), inputs=["[_, tp]"]))
    screen.click("Values")
    figures = [figure.get_text(" ").split() for figure in screen.select("#tabs figure > svg")]
    # Each tile starts with its rank's number.
    assert [" ".join(words) for words in figures] == [
        "0 0 1 4 5 1 2 3 6 7",
        "0 1 2 3 4 5 6 7",
        "0 1 9 1 5 13",
        "6 22",
    ]


def test_a_long_run_shows_progress_leaves_the_screen_alive_and_can_be_cancelled(
    opened, slow_target
):
    started, _ = slow_target
    screen = opened()
    assert "Waits." in screen.text("[data-key=target]")
    screen.click("slow", wait=False)
    assert started.wait(PATIENCE)
    screen.click("Rules", wait=False)
    assert "i k, k j -> i j" in screen.text("#tabs")
    assert "Running on slow" in screen.text("#status")
    screen.click("Cancel")
    assert "cancelled" in screen.text("#status")
    screen.click("local")
    assert "8 ranks match" in screen.text("#status")


def test_a_run_is_never_painted_over_a_newer_edit(opened, slow_target):
    started, finish = slow_target
    screen = opened()
    screen.click("slow", wait=False)
    assert started.wait(PATIENCE)
    old = screen.session.jobs.running["run"].thread
    with screen.session.lock:
        finish.set()
        screen.send("resize_axis", axis="tp", value="1000", wait=False)
    old.join(PATIENCE)
    screen.session.jobs.wait()
    assert "Not run yet" in screen.text("#status")


@pytest.mark.parametrize(
    ("failure", "said"), [(KeyboardInterrupt(), "interrupted"), (MemoryError("no room"), "no room")]
)
def test_a_run_that_breaks_off_keeps_the_plan(opened, monkeypatch, failure, said):
    def broken(*args, **kwargs):
        raise failure

    screen = opened()
    plan = screen.explorer.plan
    with monkeypatch.context() as patched:
        patched.setattr(targets, "run", broken)
        screen.click("Run on cpu")
    assert said in screen.text("#status .hpx-problem")
    screen.click("local")
    assert "8 ranks match" in screen.text("#status")
    assert screen.explorer.plan is plan


def test_a_killed_worker_is_reported_and_the_next_run_works(opened, tmp_path):
    doom, parent = tmp_path / "doom", psutil.Process().pid

    def doubled(x):
        if doom.exists() and psutil.Process().pid != parent:
            psutil.Process().kill()
        return x * 2

    hp.register_rule(doubled, "i -> i")  # Which makes it one call, that each worker really makes.
    try:
        screen = opened(doubled, (torch.randn(4),), plan=hp.Plan(hp.Mesh(tp=2), inputs=["[tp]"]))
        doom.touch()
        screen.click("distributed")
        assert "ank" in screen.text("#status .hpx-problem")
        doom.unlink()
        screen.click("Run on distributed")
        assert "2 ranks match" in screen.text("#status")
    finally:
        hp.register_rule(doubled, None)


def test_a_plans_imports_wait_until_the_user_allows_them(opened, tmp_path, monkeypatch):
    source = "open({!r}, 'w').close()\ndef wrap(body):\n    return body\n"
    (tmp_path / "screen_kernels.py").write_text(source.format(str(tmp_path / "imported")))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "screen_kernels", raising=False)
    plan = hp.Plan(
        hp.Mesh(tp=2), injections=[{"match": "0", "inner_wrapper": "screen_kernels.wrap"}]
    )
    screen = opened(torch.nn.Sequential(torch.nn.Linear(4, 4)), (torch.randn(2, 4),), plan=plan)
    screen.click("local")
    assert "screen_kernels.wrap" in screen.text("#banner")
    assert "allow" in screen.text("#status").lower()
    assert not (tmp_path / "imported").exists()
    screen.click("Allow these imports", "local")
    assert "2 ranks match" in screen.text("#status")
    assert (tmp_path / "imported").exists()
    screen.explorer.plan = plan.replace(injections=[{"match": "0", "inner_wrapper": "other.wrap"}])
    assert "other.wrap" in screen.text("#banner")


def test_work_waits_for_the_cell_that_is_running(opened, monkeypatch):
    screen, asked, is_running = opened(), threading.Event(), [True]
    monkeypatch.setattr(kernel, "cell_is_running", lambda: asked.set() or is_running[0])
    screen.click("a dim 0 none", wait=False)
    assert asked.wait(PATIENCE)
    assert screen.layout("result") == "[_, _] sum(tp)"
    assert "Checking" in screen.text("#status")
    is_running[0] = False
    screen.session.jobs.wait()
    assert "8 ranks match" in screen.text("#status")


def test_a_cancelled_listing_stays_cancelled_until_asked_for(opened):
    screen = opened(mesh=hp.Mesh(dp=2, cp=2, tp=2))
    with kernel.TORCH:
        screen.click("Free layouts", "Cancel", wait=False)
    screen.click("Free layouts")
    assert not screen.select(".hpx-choice")
    screen.click("Try again")
    assert screen.select(".hpx-choice")


def test_two_explorers_do_not_interfere(opened):
    first, second = opened(), opened()
    before = second.slots
    first.click("argsort", "Values", "3-D", "x dim 1 tp")
    second.send("dismiss")
    assert second.slots == before


def test_closing_frees_the_explorer_and_its_model():
    widgets = len(ipywidgets.widgets.widget._instances)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8))
    screen = Headless(hp.explore(model, (torch.randn(4, 8),)))
    screen.click("0.weight dim 0 tp", "Values")
    held = [
        weakref.ref(thing)
        for thing in (screen.explorer, screen.session, screen.explorer.program, model)
    ]
    screen.explorer.close()
    assert str(screen.explorer.plan.params["0.weight"]) == "[tp, _]"
    del screen, model
    gc.collect()
    gc.collect()  # For what weak caches let go of in the first pass.
    assert [ref() for ref in held] == [None] * 4
    assert len(ipywidgets.widgets.widget._instances) == widgets


def test_a_thousand_edits_leave_objects_and_widgets_flat(opened):
    screen = opened()
    sites = (["inputs", "a", ""], ["inputs", "b", ""], ["outputs", "0", ""])
    clicks = itertools.cycle([*itertools.product((0, 1), ("dp", "tp", None), sites)][:17])

    def counts_after(edits):
        for number, (dim, axis, site) in enumerate(itertools.islice(clicks, edits)):
            screen.send("pick_axis", site=site, dim=dim, axis=axis, wait=number % 34 == 0)
            assert not screen.problem
        screen.session.jobs.wait()
        gc.collect()
        return len(gc.get_objects()), len(ipywidgets.widgets.widget._instances)

    objects, widgets = counts_after(17 * 16)
    assert len(screen.session.past) == MOST_UNDOS
    later_objects, later_widgets = counts_after(17 * 60)
    assert later_widgets == widgets
    assert later_objects - objects < 1000  # Less than one object for each edit.
    assert not screen.session.jobs.running


def test_an_unasked_check_takes_no_gpu_and_the_menu_chooses_the_device(opened, monkeypatch):
    cuda = FakeCuda(monkeypatch, 2)
    cuda.free[torch.device("cuda", 0)] = cuda.free[torch.device("cuda", 1)] = None
    screen = opened()
    assert "on cpu" in screen.text(".hpx-verdict")
    screen.click("Run on cuda")
    assert "says nothing about the plan" in screen.text(".hpx-problem")
    screen.click("cpu")
    assert "on cpu" in screen.text(".hpx-verdict") and "Run on cpu" in screen.text(".hpx-run")
