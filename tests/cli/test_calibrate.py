import dataclasses
import subprocess
import sys
import types

import pytest
import torch

import hp_explore as hp
from hp_explore.benchmark import collectives, devices, kernels
from hp_explore.benchmark.fit import Fit
from hp_explore.benchmark.hardware_file import hardware_text
from hp_explore.benchmark.timer import Timer
from hp_explore.cli import main
from hp_explore.cost import HARDWARE, hardware_for
from hp_explore.cost.hardware.measurements import KINDS
from hp_explore.cost.kernels import Device
from tests.support.fake_cuda import FakeCuda

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", hp.__path__[0].removesuffix("hp_explore"))
    monkeypatch.chdir(tmp_path)


def test_alone_it_writes_a_file_that_says_what_was_not_measured(tmp_path, capsys):
    assert main(["calibrate", "--device", "cpu"]) == 0
    text = (tmp_path / "cluster.yaml").read_text()
    assert "No collective was measured within a node" in text and "FLOP/s" in text
    assert hardware_for("cluster.yaml").name == "measured CPU"
    assert main(["calibrate", "--device", "cpu"]) == 2
    assert "--force" in capsys.readouterr().err
    assert (tmp_path / "cluster.yaml").read_text() == text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--like h101", "Did you mean 'h100'"),
        ("--device tpu", "cpu, cuda or cuda:N"),
        ("--device cuda:99", "There is no cuda:99"),
        ("-o missing/cluster.yaml", "its folder is missing"),
        ("-o cluster.json", "YAML"),
    ],
)
def test_a_mistake_is_refused_before_measuring(arguments, message, capsys):
    assert main(["calibrate", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_under_torchrun_every_kind_of_collective_is_measured():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "-m", "--", "hp_explore", "calibrate", "--device=cpu"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote cluster.yaml") == 1
    hardware = hardware_for("cluster.yaml")
    assert hardware.node_size == 2
    assert {(row.kind, row.devices) for row in hardware.collectives} == {(k, 2) for k in KINDS}


@pytest.mark.parametrize(
    ("world", "node_size", "sizes"),
    [(1, 1, []), (8, 8, [2, 4, 8]), (24, 8, [2, 4, 8, 24]), (12, 6, [2, 6, 12]), (4, 1, [2, 4])],
)
def test_groups_lie_within_a_node_or_fill_their_nodes(world, node_size, sizes):
    assert collectives.group_sizes(world, node_size) == sizes


@pytest.mark.parametrize("like", [HARDWARE["h100"], HARDWARE["l40s"], None])
def test_the_file_gives_the_times_of_the_card_that_was_measured(like, tmp_path):
    true = Device(dataclasses.replace(HARDWARE["h100"], efficiency=0.6), False)
    # The calls that a GPU would get, on tensors without memory.
    timer = types.SimpleNamespace(
        on_gpu=True, device=torch.device("meta"), room=lambda size: size, seconds=lambda call: 0
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(major=9))
        _, *calls, _ = kernels.measure_kernels(timer, print)
    timed = [[each._replace(seconds=each.estimate(true)) for each in group] for group in calls]
    start = like or devices.described(torch.device("cpu"), None, None)
    fit = Fit(dataclasses.replace(start, multiprocessors=132), like is not None)
    fit.kernels(kernels.KernelSamples(true.hardware.launch_seconds, *timed, []))
    (tmp_path / "card.yaml").write_text(hardware_text(fit, like, "a test"), encoding="utf-8")
    read = Device(hardware_for("card.yaml"), False)
    for sample in (each for group in timed for each in group):
        assert sample.estimate(read) == pytest.approx(sample.seconds, rel=0.03)


def test_on_a_gpu_calls_are_timed_by_events_and_fit_in_the_free_memory(monkeypatch):
    with FakeCuda(monkeypatch, 1) as cuda:
        cuda.free[GPU] = 1 << 16
        timer, x = Timer(GPU), torch.ones(8, device=GPU)
        assert timer.seconds(x.neg_) > 0
    assert cuda.calls["neg_"] == {"cuda:0"} and cuda.peaks[GPU] < 1 << 16


@pytest.mark.parametrize(
    ("name", "card"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA GB200", "gb200"),
        ("AMD Instinct MI300X", "mi300x"),
        ("NVIDIA H100 PCIe", None),
        ("NVIDIA GH200 480GB", None),
    ],
)
def test_a_card_is_known_by_its_driver_s_name(name, card, monkeypatch):
    properties = types.SimpleNamespace(name=name, total_memory=85e9, multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    assert devices.recognised(GPU) is HARDWARE.get(card)
    if card:
        hardware = devices.described(GPU, HARDWARE[card], 4)
        assert (hardware.memory, hardware.node_size) == (80e9, 72 if card == "gb200" else 4)
