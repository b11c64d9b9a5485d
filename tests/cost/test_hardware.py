import ast
import dataclasses
import pickle

import pytest
import torch

import hp_explore as hp
from hp_explore.cost import HARDWARE, hardware_for
from hp_explore.cost.hardware.files import hardware_data
from hp_explore.cost.network import collective_seconds
from hp_explore.exporters.multiline import block

ROW = {"kind": "all_reduce", "devices": 8, "bytes": "256 MB", "bus_bandwidth": "250 GB/s"}


def like_h100(**figures):
    return hardware_for({"like": "h100", **figures})


@pytest.fixture(scope="module")
def sharded():
    program = hp.trace(torch.nn.Linear(8, 8), torch.ones(4, 8))
    return hp.infer(program, hp.preset(program, hp.Mesh(dp=2), data="dp"))


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("memory", "80 GB", 80e9),
        ("memory", "80GiB", 80 * 2**30),
        ("memory", "80gb", 80e9),
        ("memory", "40e9", 40e9),
        ("network_bandwidth", "400 Gb/s", 50e9),
        ("network_bandwidth", "400Gbps", 50e9),
        ("network_bandwidth", "100 gbit/s", 12.5e9),
        ("network_bandwidth", "25\N{NO-BREAK SPACE}GB / s", 25e9),
        ("memory_bandwidth", "3.35 TB/s", 3.35e12),
        ("flops", "989 TFLOP/s", 989e12),
        ("flops", "2,250 TFLOPS", 2250e12),
        ("link_latency", "5 us", 5e-6),
        ("link_latency", "5µs", 5e-6),
        ("efficiency", "70%", 0.7),
    ],
)
def test_figures_take_units(name, text, value):
    assert getattr(like_h100(**{name: text}), name) == pytest.approx(value)
    assert dataclasses.replace(HARDWARE["h100"], name="custom h100", **{name: text}) == like_h100(
        **{name: text}
    )


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("memory", 80, "Did you mean '80 GB'"),
        ("memory", "81920", "'81920 MiB'"),
        ("memory", "80 Gb", "in bits"),
        ("memory", "80 GB/s", "which is a bandwidth"),
        ("memory", None, "memory is empty"),
        ("memory_bandwidth", "3,35 TB/s", "a comma"),
        ("network_bandwidth", 400, "Did you mean '400 Gb/s'"),
        ("network_bandwidth", "400 TB/s", "Did you mean '400 Gb/s'"),
        ("network_bandwidth", "400 gb/s", "could be bits"),
        ("network_bandwidth", "400G", "could be bits"),
        ("network_latency", "5", "Did you mean '5 us'"),
        ("flops", "989 horses", "no unit 'horses'"),
        ("sustained", 70, "Did you mean '70%'"),
        ("multiprocessors", 0, "a whole number"),
        ("point_to_point", "maybe", "true or false"),
        ("collectives", [ROW | {"kind": "allreduc"}], "Did you mean 'all_reduce'"),
        ("collectives", [ROW | {"devices": 1}], "from 2"),
        ("collectives", [ROW | {"bus_bandwidth": 250}], "Did you mean '250 GB/s'"),
        ("collectives", [{"kind": "send"}], "'devices' is missing"),
        ("collectives", ["missing.log"], "missing.log: No such file"),
    ],
)
def test_an_absurd_or_unclear_figure_is_refused(name, given, message):
    with pytest.raises(hp.PlanError, match=message):
        like_h100(**{name: given})


def test_bytes_for_bits_on_the_network_are_warned_of():
    with pytest.warns(UserWarning, match="Bits are Gb/s"):
        like_h100(network_bandwidth="400 GB/s")


def test_toy_and_ideal_devices_are_allowed_in_python():
    assert like_h100(memory=1e3, flops=1e9, link_bandwidth=1e30).link_bandwidth == 1e30


def test_a_file_works_by_name_or_path_and_may_be_like_another(sharded, tmp_path):
    (tmp_path / "card.yaml").write_text("like: a100\nmemory: 40e9\nnode_size: 4\nname: ours\n")
    file = tmp_path / "cluster.json"
    file.write_text('{"like": "card.yaml", "network_bandwidth": "100 Gb/s"}')
    hardware = sharded.cost(file).hardware
    assert (hardware.memory, hardware.node_size, hardware.network_bandwidth) == (40e9, 4, 12.5e9)
    assert sharded.cost(str(file)).hardware == hardware
    (tmp_path / "card.yaml").write_text("like: cluster.json\n")
    with pytest.raises(hp.PlanError, match="like itself"):
        sharded.cost(file)


def test_a_mistake_in_a_file_is_named_by_its_line(tmp_path):
    (tmp_path / "a.yaml").write_text("like: h100\n\nmemory: 80\n")
    with pytest.raises(hp.PlanError, match=r"a.yaml, line 3: .*memory is '80'"):
        hardware_for(tmp_path / "a.yaml")


def test_measured_hardware_survives_source_and_pickling():
    hardware = like_h100(collectives=[ROW, ROW | {"devices": 16}])
    copies = hardware_for(ast.literal_eval(block(hardware_data(hardware)))), hardware
    assert {pickle.loads(pickle.dumps(each)) for each in copies} == {hardware}


@pytest.mark.parametrize("name", ["L40S", "GB200 NVL72", "gb200-nvl72", "nvl72", "AMD MI300X"])
def test_a_card_from_its_data_sheet_says_that_it_is_not_calibrated(sharded, name):
    cost = sharded.cost(name)
    assert f"{cost.hardware.name} devices" in cost.accuracy and "Not calibrated" in cost.accuracy


def seconds(kind, devices, hardware, sent):
    mesh = hp.Mesh(x=devices)
    return collective_seconds(kind, (mesh.axis("x"),), mesh, hardware, sent)


def test_two_devices_without_a_switch_have_one_link_of_seven():
    pair, node = (seconds("all_gather", n, HARDWARE["mi300x"], 1e10) for n in (2, 8))
    assert pair / node == pytest.approx(7, rel=0.01)


# Made with the format strings of nccl-tests 2.19 and 2.0. The times are invented.
TIMES = {0: 0.2, 1024: 25.0, 1 << 20: 50.0, 1 << 28: 1250.0}


def log(test="all_reduce", hosts=("a",) * 8, old=False, groups=1, inside=""):
    devices = len(hosts) // groups
    factor = {"all_reduce": 2 - 2 / devices, "sendrecv": 1}.get(test, 1 - 1 / devices)
    lines = [] if old else [f"# Collective test starting: {test}_perf"]
    lines += [
        "# nThread 1 nGpus 1 minBytes 0 maxBytes 268435456",
        "# Using devices",
    ]
    for rank, host in enumerate(hosts):
        group = "" if old else f"Group {rank % groups:2} "
        lines.append(f"#  Rank {rank:2} {group}Pid   4711 on {host:>10} device  0 [0x1b] H100")
    lines.append("#  size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw")
    for size, time in TIMES.items():
        start = f"{size:12}  {size // 4:12}     float" + ("" if old else "     sum      -1")
        rates = [(time * n, size / time / n / 1e3) for n in (1, 2)]
        wrong = "0e+00" if old else "N/A"
        body = "".join(f"  {t:7.2f}  {bw:6.2f}  {bw * factor:6.2f}  {wrong:>6}" for t, bw in rates)
        lines.append(start + inside + body)
    return "\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 1.5", ""])


def prefixed(prefix):
    return "".join(prefix + line for line in log().splitlines(keepends=True))


def read(tmp_path, text, name="run.log", entry=None, encoding="utf-8"):
    (tmp_path / name).write_text(text, encoding=encoding)
    (tmp_path / "c.yaml").write_text(f"like: h100\ncollectives: [{entry or name}]\n")
    return hardware_for(tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (log(), {}),
        (log(old=True), {"name": "AllReduce-8gpu.txt"}),
        (log(old=True), {"entry": "{file: run.log, kind: all_reduce}"}),
        ("$ mpirun -np 8 ./build/all_reduce_perf -b 0 -e 256M\n" + log(old=True), {}),
        (log().replace("\n", "\r\n"), {"encoding": "utf-16"}),
        (log(inside="node-1:4711:4802 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P\n"), {}),
        (prefixed("[1,0]<stdout>:"), {}),
        (prefixed(" 0: "), {}),
        (log("broadcast") + log() + log(), {}),
        (log().replace("Rank", ""), {"entry": "{file: run.log, devices: 8}"}),
    ],
    ids=range(10),
)
def test_the_estimate_gives_the_times_in_a_log(tmp_path, text, options):
    hardware = read(tmp_path, text, **options)
    assert [row[:3] for row in hardware.collectives] == [("all_reduce", 8, n) for n in TIMES if n]
    for size in filter(None, TIMES):
        estimated = seconds("all_reduce", 8, hardware, size * 1.75)
        assert estimated == pytest.approx(TIMES[size] * 1e-6)


def test_each_run_of_a_log_has_its_own_kind_and_devices(tmp_path):
    two_nodes = ("a",) * 8 + ("b",) * 8
    split = log("all_gather", ("a",) * 8, groups=2)
    rows = read(tmp_path, log("alltoall", two_nodes) + log("sendrecv") + split).collectives
    assert {row[:2] for row in rows} == {("all_to_all", 16), ("send", 8), ("all_gather", 4)}


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        (log(old=True), "run.log", "which collective it measured"),
        (log(old=True), "all_gather.log", "another collective"),
        (log(hosts=("a", "b")), "run.log", "lie 1 to a host, and node_size is 8"),
        (log(hosts=("a",)), "run.log", "one device"),
        (log().replace("0 OK", "3 FAILED"), "run.log", "wrong values"),
        (log().replace("Rank", ""), "run.log", "the number of devices"),
        (log("broadcast"), "run.log", "no measurement of all_reduce"),
        ("Segmentation fault\n", "run.log", "no table"),
    ],
    ids=range(8),
)
def test_a_log_that_could_mislead_is_refused(tmp_path, text, name, message):
    with pytest.raises(hp.PlanError, match=message):
        read(tmp_path, text, name)
