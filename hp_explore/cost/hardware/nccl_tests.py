"""Reads the output of NVIDIA's nccl-tests, or AMD's rccl-tests, as it is printed."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hp_explore.cost.hardware.measurements import KINDS, Measurement, bus_factor, letters, read_kind
from hp_explore.errors import PlanError

MAX_BYTES = 50_000_000
MOST_IN_A_HOST = 16  # A larger node is an NVLink domain of several hosts, which logs do not show.
# Longer names come first, since "reduce" and "gather" are tests too.
_TESTS = re.compile(
    "allreduce|allgather|reducescatter|alltoall|sendrecv|broadcast|hypercube|reduce|gather|scatter"
)
_READ = ("allreduce", "allgather", "reducescatter", "alltoall", "sendrecv")
_LAUNCHER = re.compile(r"^ *(?:\[[\w,.:@-]+\] ?(?:<std\w+>)?:?|\d+: )", re.M)
# NCCL writes these into the middle of a row too, whose halves join when they are taken out.
_DEBUG = re.compile(
    r"(?:\[\d{4}-[\d :.-]+\] )?(?<!\S)\S+:\d+:\d+ \[\d+\] (?:\S+ )?NCCL [A-Z]+ .*\n"
    r"|(?:NCCL|RCCL) version .*\n"
)
_PROGRAM = re.compile(r"(?:test starting: *(?:\S*/)?(\w+)|\b(\w+)_perf(?:_mpi)?(?=\s+-|\s*$))")
_RANK = re.compile(r"Rank +(\d+)(?: +Group +(-?\d+))?(?: +Pid +\d+)? +on +(\S+) +device")
_NUMBER = r"\s+(\d+\.?\d*(?:e[-+]\d+)?)"
_ROW = re.compile(
    r"(?<![\w.])(\d+)\s+\d+\s+(?:u?int\d*|char|half|b?float\d*|double|[bf]p?\d\w*)"
    rf"(?:\s+[a-z]+)?(?:\s+-1)?{_NUMBER}{_NUMBER}{_NUMBER}\s"
)
_FAILED = re.compile(r"Out of bounds values *: *[1-9]")


class _Row(NamedTuple):
    """The first timing of a line, which is out of place unless only the other was run."""

    size: float
    microseconds: float
    algbw: float
    busbw: float


@dataclass
class _Run:
    test: str | None = None
    hosts: dict[int, tuple[str | None, str]] = field(default_factory=dict)  # Each rank's group too.
    rows: list[_Row] = field(default_factory=list)


def read_log(
    path: Path, node_size: int, kind: str | None = None, devices: int | None = None
) -> list[Measurement]:
    """Read every run in a log. `kind` and `devices` stand in for what its headers do not say."""
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    try:
        if len(raw) > MAX_BYTES:
            raise PlanError(f"It is larger than the limit of {MAX_BYTES:,} bytes.")
        runs = [run for run in _runs(raw.decode(json.detect_encoding(raw), "replace")) if run.rows]
        if not runs:
            raise PlanError("It has no table of nccl-tests, with size, time, algbw and busbw.")
        found: list[Measurement] = []
        for run in runs:
            if of_run := _kind(run, path, kind):
                found += _measurements(run, of_run, _devices(run, path, node_size, devices))
        if not found:
            raise PlanError(f"It has no measurement of {', '.join(KINDS)}.")
    except PlanError as error:
        raise PlanError(f"{path}: {error}") from None
    return found


def _runs(text: str) -> Iterator[_Run]:
    text = _LAUNCHER.sub("", "\n".join(text.expandtabs().replace("\xa0", " ").splitlines()))
    run = _Run()
    for line in _DEBUG.sub(" ", text + "\n").split("\n"):
        if _FAILED.search(line):
            raise PlanError("The test reports wrong values, so its times cannot be trusted.")
        program = None if "concluded" in line else _PROGRAM.search(line)
        rank = _RANK.search(line)
        if run.rows and (program or rank or "nThread" in line):
            yield run
            run = _Run()
        if program:
            run.test = letters(program[1] or program[2]).removesuffix("mpi").removesuffix("perf")
        elif rank:
            run.hosts[int(rank[1])] = rank[2], rank[3]
        elif row := _ROW.search(line):
            run.rows.append(_Row(*map(float, row.groups())))
    yield run


def _kind(run: _Run, path: Path, given: str | None) -> str | None:
    """Find which collective a run measured; None for one that no estimate uses."""
    if run.test and _TESTS.match(run.test):
        return read_kind(run.test) if run.test in _READ else None
    if given:
        return given
    named = set(_TESTS.findall(letters(path.name)))
    if len(named) != 1:
        raise PlanError(
            "Neither the log nor its name says which collective it measured. Name it as in "
            f"all_reduce.log, or write {{file: {path.name}, kind: all_reduce}}."
        )
    return read_kind(*named) if named <= set(_READ) else None


def _devices(run: _Run, path: Path, node_size: int, given: int | None) -> int:
    """Count the ranks of a run, which must lie as the estimate assumes: filling their nodes."""
    if not run.hosts:
        if given:
            return given
        raise PlanError(
            "It lacks the lines '# Rank 0 ... on host', which give the number of devices. Keep "
            f"them, or write {{file: {path.name}, devices: 8}}."
        )
    if sorted(run.hosts) != list(range(len(run.hosts))):
        raise PlanError(f"It lists only {len(run.hosts)} of the ranks 0 to {max(run.hosts)}.")
    # With NCCL_TESTS_SPLIT, each group runs a collective of its own.
    hosts = Counter(host for group, host in run.hosts.values() if group == run.hosts[0][0])
    counts, devices = sorted(set(hosts.values())), hosts.total()
    if devices == 1:
        raise PlanError("It ran on one device, which sends nothing. Run it with -g 8, or mpirun.")
    within_a_node = devices <= node_size and len(hosts) == 1
    if not (within_a_node or counts == [node_size] or node_size > MOST_IN_A_HOST):
        other = f", or set node_size to {counts[0]} if a node has so many" * (len(counts) == 1)
        raise PlanError(
            f"Its {devices} ranks lie {' or '.join(map(str, counts))} to a host, and node_size is "
            f"{node_size}. Measure within one node or on full nodes{other}."
        )
    return devices


def _measurements(run: _Run, kind: str, devices: int) -> Iterator[Measurement]:
    factor = bus_factor(kind, devices)
    for size, microseconds, algbw, busbw in run.rows:
        if not math.isclose(algbw * factor, busbw, rel_tol=0.02, abs_tol=0.02):
            raise PlanError(
                f"At size {size:.0f}, busbw is {busbw:g}, but {kind} on {devices} devices would "
                f"give {algbw * factor:.2f}. It measured another collective or number of devices."
            )
        # Bandwidths are printed to two decimals, so at small sizes only the time has digits.
        timed = size / microseconds / 1e3 if microseconds else 0
        rate = timed if math.isclose(timed, algbw, rel_tol=0.02, abs_tol=0.006) else algbw
        if size and rate:
            yield Measurement(kind, devices, size, rate * factor * 1e9)
