"""The cluster that an estimate is made for."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from types import MappingProxyType
from typing import Any, NamedTuple

from hp_explore.errors import PlanError, suggest

# A figure this small was copied from a data sheet without its prefix.
_LEAST_RATE = 1e6
_RATES = {
    "flops": "FLOP/s, as in 989e12",
    "memory_bandwidth": "bytes/s, as in 3.35e12",
    "link_bandwidth": "bytes/s, as in 450e9",
    "network_bandwidth": "bytes/s, as in 50e9",
}


def is_number(figure: object) -> bool:
    return isinstance(figure, Real) and not isinstance(figure, bool) and math.isfinite(figure)


class Measurement(NamedTuple):
    """A row of nccl-tests, on devices that fill their nodes. `bytes` is its size column."""

    kind: str
    devices: int
    bytes: float
    bus_bandwidth: float


@dataclass(frozen=True)
class Hardware:
    """One device and its links, in bytes and seconds. Bandwidths are per device, one way."""

    name: str = "custom"
    _: KW_ONLY
    flops: float  # Dense, on 16-bit values.
    memory: float
    memory_bandwidth: float
    link_bandwidth: float  # To the devices of its own node.
    network_bandwidth: float  # To other nodes.
    node_size: int = 8  # Devices in a node; consecutive ranks share one.
    float32_share: float = 1 / 16  # Of `flops`, without tensor cores.
    float64_share: float = 1 / 16
    fp8_speedup: float = 0  # 0 for a card without 8-bit products.
    multiprocessors: int = 132
    # The rest is measured, or fitted to measurements. Shares are of the data sheet's figures.
    efficiency: float = 0.78  # Of `flops`, for a large product on its own.
    sustained: float = 0.9  # The share of that rate which lasts under a training step's load.
    memory_efficiency: float = 0.9
    launch_seconds: float = 3e-6  # The least that a kernel takes.
    attention_efficiency: float = 0.6  # Of `flops`, for the best kernel on heads of 128.
    flash_2_efficiency: float = 0.4  # The same for FlashAttention-2.
    softmax_features: float = 90  # A score's softmax takes as long as products over this many.
    attention_launch_seconds: float = 12e-6
    link_efficiency: float = 0.75
    network_efficiency: float = 0.9
    switch_speedup: float = 1  # Of an all-reduce in a node, where the switches do the sums.
    collective_launch_seconds: float = 6e-6
    link_latency: float = 1e-6  # For each hop of a ring.
    network_latency: float = 5e-6
    ramp_bytes: float = 10.8e6  # What a large collective loses while it gathers speed.
    collectives: tuple[Measurement, ...] = ()  # They correct the model of the links.

    def __post_init__(self) -> None:
        rows = (Measurement(**row) if isinstance(row, Mapping) else row for row in self.collectives)
        object.__setattr__(self, "collectives", tuple(rows))
        for field, unit in _RATES.items():
            self._require(field, _LEAST_RATE, math.inf, f"a number of {unit}")
        self._require("memory", 1, math.inf, "a number of bytes, as in 80e9")
        self._require("efficiency", 1e-6, 1, "a share above 0 and at most 1, as in 0.7")
        for field in ("link_latency", "network_latency", "launch_seconds"):
            self._require(field, 0, 1, "a number of seconds from 0 to 1, as in 5e-6")
        is_integer = isinstance(self.node_size, Integral)
        self._require("node_size", 1 if is_integer else math.inf, math.inf, "a number of devices")

    def _require(self, field: str, least: float, most: float, wanted: str) -> None:
        figure = getattr(self, field)
        if not is_number(figure) or not least <= figure <= most:
            raise PlanError(f"hardware: {field} is {figure!r:.60}, but must be {wanted}.")


HardwareSpec = str | Hardware | Mapping[str, Any]
_A100 = Hardware(
    "a100",
    flops=312e12,
    memory=80e9,
    memory_bandwidth=2000e9,
    link_bandwidth=300e9,
    network_bandwidth=25e9,
    multiprocessors=108,
    efficiency=0.763,
    sustained=1.0,
    memory_efficiency=0.8,
    launch_seconds=3.6e-6,
    attention_efficiency=0.627,
    flash_2_efficiency=0.6,
    softmax_features=46,
    attention_launch_seconds=6.6e-6,
    link_efficiency=0.688,
    switch_speedup=1.07,
    collective_launch_seconds=9.6e-6,
    link_latency=0.88e-6,
)
_H100 = Hardware(
    "h100",
    flops=989e12,
    memory=80e9,
    memory_bandwidth=3350e9,
    link_bandwidth=450e9,
    network_bandwidth=50e9,
    float32_share=67 / 989,
    float64_share=67 / 989,
    fp8_speedup=2,
    efficiency=0.828,
    sustained=0.73,
    flash_2_efficiency=0.47,
    memory_efficiency=0.95,
    launch_seconds=2.6e-6,
    attention_efficiency=0.757,
    softmax_features=92,
    attention_launch_seconds=12.4e-6,
    link_efficiency=0.769,
    switch_speedup=1.21,
    collective_launch_seconds=5e-6,
    link_latency=0.82e-6,
)
_H200 = dataclasses.replace(
    _H100,
    name="h200",
    memory=141e9,
    memory_bandwidth=4800e9,
    attention_efficiency=0.688,
    attention_launch_seconds=14e-6,
    link_efficiency=0.794,
    collective_launch_seconds=4.7e-6,
    link_latency=0.95e-6,
)
_B200 = dataclasses.replace(
    _H100,
    name="b200",
    flops=2250e12,
    memory=180e9,
    memory_bandwidth=7700e9,
    link_bandwidth=900e9,
    float32_share=75 / 2250,
    float64_share=37 / 2250,
    multiprocessors=148,
    efficiency=0.723,
    memory_efficiency=0.9,
    launch_seconds=2.3e-6,
    attention_efficiency=0.575,
    flash_2_efficiency=0.2,
    softmax_features=650,
    attention_launch_seconds=15.4e-6,
    link_efficiency=0.658,
    switch_speedup=0.94,
    collective_launch_seconds=7.8e-6,
    link_latency=1.3e-6,
)
HARDWARE: Mapping[str, Hardware] = MappingProxyType(
    {each.name: each for each in (_A100, _H100, _H200, _B200)}
)


def hardware_for(spec: HardwareSpec) -> Hardware:
    """Look up hardware by name, or build it from a dict; its `like` supplies missing figures."""
    if isinstance(spec, Hardware):
        return spec
    if isinstance(spec, Mapping):
        return _from_figures(dict(spec))
    if isinstance(spec, str) and spec.strip().lower() in HARDWARE:
        return HARDWARE[spec.strip().lower()]
    raise PlanError(
        f"There is no hardware {spec!r:.60}; choose from {', '.join(HARDWARE)}, or give your own "
        "figures, as in {'like': 'h100', 'memory': 40e9}." + suggest(str(spec).lower(), HARDWARE)
    )


def _from_figures(figures: dict[str, Any]) -> Hardware:
    fields = {field.name: field for field in dataclasses.fields(Hardware)}
    for key in figures:
        if key not in fields and key != "like":
            raise PlanError(
                f"hardware: there is no figure {key!r:.60}; they are {', '.join(fields)}."
                + suggest(str(key), fields)
            )
    if "like" in figures:
        base = hardware_for(figures.pop("like"))
        name = f"custom {base.name}" if figures else base.name
        return dataclasses.replace(base, **{"name": name, **figures})
    required = [name for name, field in fields.items() if field.default is dataclasses.MISSING]
    if missing := [name for name in required if name not in figures]:
        raise PlanError(
            f"hardware: give {', '.join(missing)} too, or take them from the table with "
            "'like': 'h100'."
        )
    return Hardware(**figures)
