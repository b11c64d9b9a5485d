"""The commands as a user or a CI job runs them: output, files and exit status."""

import json
import os
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import torch

import hp_explore as hp
from hp_explore.cli import main, output
from tests.support.fake_cuda import FakeCuda
from tests.support.models import tiny

MODEL = """\
import torch
from torch import nn


def build():
    layers = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64))
    return layers, (torch.randn(8, 64),)


def without_inputs():
    return nn.ReLU()


def broken():
    return 1 / 0


def doubled(module, x):
    return 2 * x


def all_nan():
    layers, (x,) = build()
    return layers, (x * torch.nan,)
"""
PLAN = """\
mesh: {tp: 2}
outputs: [[_, _]]
params:
  0.weight: [tp, _]
  0.bias: [tp]
  2.weight: [_, tp]
"""
WRONG_RULE = "injections: [{match: '1', local_compute_fn: cli_net.doubled}]\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("cli_net.py").write_text(MODEL)
    Path("plan.yaml").write_text(PLAN)
    yield
    sys.modules.pop("cli_net", None)


@pytest.fixture
def command(capsys):
    def run(line):
        try:
            status = main(line.replace("MODEL", "cli_net.py:build").split())
        except SystemExit as usage:
            status = usage.code
        return status, *capsys.readouterr()

    return run


def test_check_passes_a_plan_that_is_right_and_fits(command):
    status, out, _ = command("check MODEL plan.yaml")
    assert status == 0
    assert "2 ranks match the unsharded result and gradients" in out
    assert out.endswith("OK: it is right and fits.\n")


def test_check_fails_a_plan_that_does_not_fit(command):
    status, out, _ = command("check MODEL plan.yaml --memory 100kB --json")
    found = json.loads(out)
    assert (status, found["ok"], found["run"]["ok"], found["estimate"]["fits"]) == (
        1,
        False,
        True,
        False,
    )
    assert found["estimate"]["memory"]["params"] == 4 * (2 * 128 * 64 + 128 + 64)
    assert command("check MODEL plan.yaml --memory 100kB --inference --no-run")[0] == 0


def test_check_fails_a_wrong_plan_and_imports_its_rules_only_when_allowed(command):
    Path("plan.yaml").write_text(PLAN + WRONG_RULE)
    status, _, err = command("check MODEL plan.yaml")
    assert status == 2 and "--allow-imports" in err
    status, out, _ = command("check MODEL plan.yaml --allow-imports")
    assert status == 1 and "FAILED: it is wrong." in out


def test_check_runs_under_torchrun_and_speaks_once():
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    check = ["-m", "hp_explore", "check", "cli_net.py:build", "plan.yaml", "--json"]
    command = [sys.executable, *launch, "--nproc-per-node=2", *check]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    run = json.loads(done.stdout)["run"]
    assert run["ok"] and "in the running job" in run["device"]


def test_search_saves_a_plan_that_check_accepts_at_the_same_sizes(command):
    tiny("llama")[0].config.save_pretrained("llama")
    status, out, _ = command(
        "search llama --mesh dp=2,tp=2 --batch 4 --tokens 6 -o best.yaml --json"
    )
    plans = json.loads(out)["plans"]
    seconds = [each["estimate"]["seconds"] for each in plans]
    assert status == 0 and seconds == sorted(seconds)
    assert hp.Plan.load("best.yaml").model.shape("input_ids") == (4, 6)
    status, out, err = command("check llama best.yaml --json")
    assert (status, json.loads(out)["estimate"]) == (0, plans[0]["estimate"])
    assert "warning" not in err
    assert (
        "int64[4, 6] when the plan was made"
        in command("check llama best.yaml --no-run --batch 2")[2]
    )


def test_search_keeps_pins_and_says_when_nothing_fits(command):
    status, out, _ = command("search MODEL --pins plan.yaml -o best.json")
    assert status == 0 and "Saved the fastest, number 2, as best.json" in out
    assert str(hp.Plan.load("best.json").params["2.weight"]) == "[_, tp]"
    assert command("search MODEL --devices 2 --memory 20kB -o none.yaml")[0] == 1
    assert not Path("none.yaml").exists()


def test_search_beats_a_plan_or_finds_the_fewest_devices(command):
    status, out, _ = command("search MODEL --beat plan.yaml --json")
    data = json.loads(out)
    assert status == 0 and data["plans"][0]["estimate"]["seconds"] <= data["beaten"]["seconds"]
    status, out, _ = command("search MODEL --fewest --json")
    assert (status, json.loads(out)["fewest"]) == (0, 1)


def test_diff_lists_the_pins_that_differ_and_what_they_cost(command):
    Path("other.yaml").write_text(
        PLAN.replace("[_, tp]", "[tp, _]").replace("  0.bias: [tp]\n", "")
    )
    assert command("diff plan.yaml plan.yaml")[:2] == (0, "The plans are the same.\n")
    status, out, _ = command("diff plan.yaml other.yaml --json")
    assert status == 1
    assert json.loads(out)["changes"] == [
        {"section": "params", "key": "0.bias", "before": "[tp]", "after": None},
        {"section": "params", "key": "2.weight", "before": "[_, tp]", "after": "[tp, _]"},
    ]
    assert "sent over tp" in command("diff plan.yaml other.yaml --model MODEL")[1]


def test_export_and_report_write_files(command):
    assert command("export MODEL plan.yaml -o out.py")[0] == 0
    assert "def parallelize(" in Path("out.py").read_text()
    assert "ColwiseParallel()" in command("export MODEL plan.yaml -f torch -o -")[1]
    assert command("export MODEL plan.yaml -f jax")[0] == 0 and Path("partition_specs.py").exists()
    Path("cluster.yaml").write_text("like: a100\nmemory: 40e9\nnode_size: 4\nname: ours\n")
    assert command("report MODEL plan.yaml --hardware cluster.yaml")[0] == 0
    assert "fits 40 GB" in Path("report.html").read_text("utf-8")


def test_an_exported_notebook_calls_the_users_function(command):
    assert command("export MODEL plan.yaml -o plan.ipynb")[0] == 0
    cells = [c.source for c in nbformat.read("plan.ipynb", 4).cells if c.cell_type == "code"]
    namespace = {}
    exec("\n".join(cells[:4]), namespace)
    assert '"cli_net"' in cells[1] and namespace["sharded"].plan == hp.Plan.load("plan.yaml")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check MODEL absent.yaml", "absent.yaml: No such file"),
        ("check MODEL .", "Is a directory"),
        ("check MODEL cli_net.py", "cli_net.py"),
        ("check MODEL other.yaml", "other.yaml: params: 'weights' matches nothing"),
        ("check absent.py:build plan.yaml", "There is no file absent.py"),
        ("check ./absent plan.yaml", "There is no file or folder"),
        ("check cli_net.py plan.yaml", "as in cli_net.py:build"),
        ("check cli_net.py:biuld plan.yaml", "Did you mean 'build'"),
        ("check cli_net.py:broken plan.yaml", "cli_net.py, line 15: ZeroDivisionError"),
        ("check cli_net.py:without_inputs plan.yaml", "Return (model, args)"),
        ("check json.py:build plan.yaml", "Give it another name"),
        ("check MODEL plan.yaml --hardware h101", "Did you mean 'h100'"),
        (
            "check MODEL plan.yaml --hardware cluster.yaml",
            "cluster.yaml, line 2: The hardware",
        ),
        ("check MODEL plan.yaml --memory 80", "such as 80GB"),
        ("check MODEL plan.yaml --target nowhere", "nowhere"),
        ("check MODEL plan.yaml --batch 0", "from 1 up"),
        ("check MODEL plan.yaml --jsn", "unrecognized arguments: --jsn"),
        ("search MODEL --mesh dp=2,dp=2", "name each axis once"),
        ("search MODEL --mesh 2x4", "as in dp=2,tp=4"),
        ("search MODEL --devices 2 --time-limit nan", "time_limit"),
        ("export MODEL plan.yaml", "name a file with --output"),
        ("export MODEL plan.yaml -o cli_net.py", "the model's own file"),
        ("export MODEL plan.yaml -o absent/out.py", "absent/out.py: No such file"),
        ("export MODEL plan.yaml -f transformers", "cannot express this plan"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(command, line, message):
    Path("json.py").write_text(MODEL)
    Path("other.yaml").write_text(PLAN + "  weights: [tp]\n")
    Path("cluster.yaml").write_text("like: h100\nmemory: 40\n")
    status, out, err = command(line)
    assert (status, out) == (2, "") and message in err
    assert Path("cli_net.py").read_text() == MODEL


def test_a_mistake_is_json_too_and_cannot_steer_the_terminal(command):
    Path("plan.yaml").write_text('mesh: {tp: 2}\n"\\e[2J": 1\n')
    status, out, err = command("check MODEL plan.yaml --json")
    assert (status, json.loads(out)["ok"]) == (2, False)
    assert "\033" not in out + err and "no such key" in err


def test_long_work_reports_its_progress_beside_the_result(command, monkeypatch):
    monkeypatch.setattr(output, "_IN_A_LOG", -1)
    status, out, err = command("check MODEL plan.yaml --json")
    assert status == 0 and json.loads(out)["ok"] and "Running: 100%" in err


def test_output_survives_a_locale_without_unicode():
    Path("other.yaml").write_text(PLAN + "  größe: [tp]\n", encoding="utf-8")
    command = [sys.executable, "-m", "hp_explore", "diff", "plan.yaml", "other.yaml"]
    done = subprocess.run(
        command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert (done.returncode, done.stderr) == (1, b"") and rb"gr\xf6\xdfe" in done.stdout


def test_diff_loads_no_torch():
    diff = ["diff", "plan.yaml", "plan.yaml"]
    code = f"import sys, hp_explore.cli; hp_explore.cli.main({diff}); print(list(sys.modules))"
    assert "'torch'" not in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_a_plan_that_could_not_be_checked_is_neither_ok_nor_wrong(command):
    status, out, _ = command("check cli_net.py:all_nan plan.yaml")
    assert status == 2 and "NOT CHECKED: it fits" in out and "NaN" in out
    data = json.loads(command("check cli_net.py:all_nan plan.yaml --json")[1])
    assert not data["ok"] and data["run"]["outcome"] == "not checked"
    assert command("check cli_net.py:all_nan plan.yaml --memory 1kB")[0] == 1


def test_check_runs_on_the_device_that_it_is_given(command, monkeypatch):
    cuda, line = FakeCuda(monkeypatch, 2), "check cli_net.py:build plan.yaml"
    cuda.free[torch.device("cuda", 0)] = cuda.free[torch.device("cuda", 1)] = None
    status, _, error = command(line)
    assert status == 2 and "busy or unavailable. Use --device cpu." in error
    status, out, _ = command(f"{line} --device cpu")
    assert status == 0 and "on cpu" in out
    assert "A run's device is" in command(f"{line} --device tpu")[2]


def test_a_bug_gives_a_traceback_and_not_the_status_of_a_wrong_plan(command, monkeypatch):
    monkeypatch.setattr("hp_explore.cli.loading.estimated", lambda *_: 1 / 0)
    status, _, error = command("check cli_net.py:build plan.yaml")
    assert status == 2 and "Traceback" in error and "ZeroDivisionError" in error


def test_a_trainer_s_job_stands_for_a_plan_with_its_own_batch_and_trainer(command):
    tiny("llama")[0].config.save_pretrained("llama")
    Path("ds.json").write_text(
        '{"train_micro_batch_size_per_gpu": 3, "zero_optimization": {"stage": 3}, "zenflow": 1}'
    )
    assert "--world-size 64" in command("check llama ds.json --no-run")[2]
    status, out, err = command("check llama ds.json --no-run --world-size 2 --json")
    assert status == 0 and json.loads(out)["estimate"]["trainer"] == "accelerate"
    assert "zenflow" in err
    assert "--nearest" in command("export llama ds.json --world-size 2 -o job.sh")[2]
    assert command("export llama ds.json --world-size 2 -o job.sh --nearest")[0] == 0
    assert "--global-batch-size 6\n" in Path("job.sh").read_text()
