"""`hp-explore selftest` passes where all is well, and else says what a bug report needs."""

import json
import subprocess
import sys

import pytest
import torch

import hp_explore as hp
from hp_explore.cli import main, selftest
from hp_explore.cli.selftest_checks import all_checks
from hp_explore.targets.distributed.pool import POOL
from tests.support.fake_cuda import FakeCuda


@pytest.fixture
def report(capsys):
    def run(*arguments):
        return main(["selftest", *arguments]), capsys.readouterr().out

    yield run
    POOL.close()
    hp.target_registry.reset()


def test_the_model_passes_without_any_widget_library():
    script = (
        "import sys; from hp_explore.cli import main\n"
        "for name in 'anywidget ipywidgets IPython plotly traitlets transformers'.split():\n"
        "    sys.modules[name] = None\n"
        "sys.exit(main(['selftest', '--only', 'model']))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "OK: 6 passed" in done.stdout, done.stdout + done.stderr
    assert torch.__version__ in done.stdout


def test_every_target_has_a_check():
    assert {check.target for check in all_checks()} == set(hp.target_registry.names())


@pytest.mark.parametrize("only", ["distributed, FSDP", "wrong rule"])
def test_a_check_passes(report, only):
    status, out = report("--only", only, "--json")
    assert status == 0 and [check["status"] for check in json.loads(out)["checks"]] == ["passed"]


def test_every_operator_passes_or_has_no_values_to_compare(report):
    status, out = report("--only", "operator", "--json")
    others = {c["name"] for c in json.loads(out)["checks"] if c["status"] != "passed"}
    assert status == 0 and others and all("empty" in name for name in others), others


def test_a_failure_is_reported_with_its_traceback(report):
    def breaks(program):
        raise KeyError("no such chip")

    hp.target_registry.register("npu", hp.Target(expand=breaks))
    status, out = report("--only", "npu")
    assert (
        status == 1 and "FAILED: 1 failed" in out and "in breaks" in out and "no such chip" in out
    )


def test_a_broken_gpu_is_named_once_beside_a_cpu_that_works(report, monkeypatch):
    cuda = FakeCuda(monkeypatch, 1)
    cuda.free[torch.device("cuda", 0)] = None
    status, out = report("--only", "model, tensor")
    assert status == 1 and "3 passed, 3 failed" in out and "Fake GPU, sm_90" in out
    assert out.count("Failed: ") == 1 and "2 more like it" in out and "busy or unavailable" in out


def test_checks_past_the_time_limit_are_not_run_and_that_is_no_pass(report, monkeypatch):
    monkeypatch.setattr(selftest, "_SECONDS", -1)
    status, out = report()
    assert status == 2 and "OUT OF TIME" in out and "passed" not in out


def test_a_device_or_a_check_that_is_not_there_is_refused(report):
    assert report("--device", "cuda:99")[0] == report("--only", "no such")[0] == 2
