"""The cluster that an estimate is made for."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from types import MappingProxyType
from typing import Any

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
    efficiency: float = 0.7  # The share of `flops` that a large matmul reaches.
    link_latency: float = 3e-6
    network_latency: float = 10e-6
    launch_seconds: float = 2e-6  # The least that a kernel or collective takes.

    def __post_init__(self) -> None:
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
HARDWARE: Mapping[str, Hardware] = MappingProxyType(
    {
        name: Hardware(
            name,
            flops=teraflops * 1e12,
            memory=memory * 1e9,
            memory_bandwidth=memory_bandwidth * 1e9,
            link_bandwidth=link * 1e9,
            network_bandwidth=network * 1e9,
        )
        for name, teraflops, memory, memory_bandwidth, link, network in [
            ("a100", 312, 80, 2000, 300, 25),
            ("h100", 989, 80, 3350, 450, 50),
            ("h200", 989, 141, 4800, 450, 50),
            ("b200", 2250, 180, 7700, 900, 50),
        ]
    }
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
