"""Measured collectives: the rows that correct the model of the links."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from hp_explore.cost.hardware.figures import DEVICES, Figure, read_figure
from hp_explore.cost.hardware.units import BANDWIDTH, SIZE
from hp_explore.errors import PlanError, suggest
from hp_explore.plan.fields import at, record, short

KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send")
_SPELLINGS = {kind.replace("_", ""): kind for kind in KINDS} | {"sendrecv": "send"}
_BYTES = Figure(SIZE, "256e6", 1, 1e12)
_BUS_BANDWIDTH = Figure(BANDWIDTH, "250e9", 1e6, 10e12)


class Measurement(NamedTuple):
    """A row of nccl-tests, on devices that fill their nodes. `bytes` is its size column."""

    kind: str
    devices: int
    bytes: float
    bus_bandwidth: float


def bus_factor(kind: str, devices: int) -> float:
    """Give the share of a collective's size that each device sends, as nccl-tests defines it."""
    return 1 if kind == "send" else (devices - 1) / devices * (2 if kind == "all_reduce" else 1)


def letters(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def read_kind(name: Any) -> str:
    if not isinstance(name, str) or letters(name) not in _SPELLINGS:
        with at("kind"):
            raise PlanError(
                f"A measured collective is one of {', '.join(KINDS)}, not {short(name)}."
                + suggest(str(name), KINDS)
            )
    return _SPELLINGS[letters(name)]


def read_row(row: Any) -> Measurement:
    """Check a row that is given by its keys, or as its four values in order."""
    fields = Measurement._fields
    if isinstance(row, list | tuple) and len(row) == len(fields):
        row = dict(zip(fields, row, strict=True))
    if not isinstance(row, Mapping):
        raise PlanError(
            f"A row of collectives has {', '.join(fields)}; got {short(row)}. A log of nccl-tests "
            "goes in a hardware file or a dict, as in {'like': 'h100', 'collectives': ['a.log']}."
        )
    row = record(row, fields, required=fields)
    size = read_figure("bytes", row["bytes"], _BYTES)
    # A few bytes take microseconds all the same, so their bandwidth is rightly tiny.
    rate = _BUS_BANDWIDTH._replace(least=min(_BUS_BANDWIDTH.least, size))
    return Measurement(
        read_kind(row["kind"]),
        int(read_figure("devices", row["devices"], DEVICES._replace(least=2))),
        size,
        read_figure("bus_bandwidth", row["bus_bandwidth"], rate),
    )


def merged(rows: Iterable[Measurement]) -> tuple[Measurement, ...]:
    """Sort the rows. One that was measured several times takes its median."""
    rates = defaultdict(list)
    for kind, devices, size, rate in rows:
        rates[kind, devices, size].append(rate)
    return tuple(Measurement(*key, statistics.median(rates[key])) for key in sorted(rates))
