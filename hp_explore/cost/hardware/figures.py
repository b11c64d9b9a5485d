"""What each figure of a hardware description may be, and what a refused one probably meant."""

import math
import warnings
from numbers import Real
from typing import Any, NamedTuple

from hp_explore.cost.hardware.units import (
    BANDWIDTH,
    COUNT,
    FLOPS,
    SHARE,
    SIZE,
    TIME,
    WRITTEN,
    quantity_text,
    read_quantity,
    with_unit,
)
from hp_explore.errors import PlanError
from hp_explore.plan.fields import at

_WANTED = {
    SIZE: "a number of bytes",
    BANDWIDTH: "a number of bytes/s",
    FLOPS: "a number of FLOP/s",
    TIME: "a number of seconds",
    SHARE: "a share",
    COUNT: "a whole number",
}
_LEAST_BARE_MEMORY = 1e6  # Less, without a unit, was copied in GB or MiB.
_FAST_NETWORK = 250e9  # No device's network port is faster.


class Figure(NamedTuple):
    kind: str
    example: str  # A usual value, as Python has it.
    least: float
    most: float
    # Whether a number in Python may be larger than `most`, as for an ideal device.
    unbounded: bool = False
    wanted: str = ""
    other_units: tuple[str, ...] = ()  # In which it is often quoted.


_EFFICIENCY = Figure(SHARE, "0.7", 1e-6, 1)
_LATENCY = Figure(TIME, "5e-6", 0, 1)
_SPEEDUP = Figure(SHARE, "1.2", 0.01, 16, wanted="a factor")
_DTYPE_SHARE = Figure(SHARE, "0.06", 1e-6, 1e4)  # A CPU is slowest on 16-bit values.
DEVICES = Figure(COUNT, "8", 1, 1e6, True, "a number of devices")
FIGURES = {
    "flops": Figure(FLOPS, "989e12", 1e6, 100e15, True),
    "memory": Figure(SIZE, "80e9", 1e3, 10e12, True, other_units=("MiB",)),
    "memory_bandwidth": Figure(BANDWIDTH, "3.35e12", 1e6, 100e12, True),
    "link_bandwidth": Figure(BANDWIDTH, "450e9", 1e6, 10e12, True),
    "network_bandwidth": Figure(BANDWIDTH, "50e9", 1e6, 2e12, True, other_units=("Gb/s",)),
    "node_size": DEVICES,
    "float32_share": _DTYPE_SHARE,
    "float64_share": _DTYPE_SHARE,
    "fp8_speedup": _SPEEDUP._replace(example="2", least=0),
    "multiprocessors": Figure(COUNT, "132", 1, 4096),
    "efficiency": _EFFICIENCY,
    "sustained": _EFFICIENCY,
    "memory_efficiency": _EFFICIENCY,
    "launch_seconds": _LATENCY,
    "attention_efficiency": _EFFICIENCY,
    "flash_2_efficiency": _EFFICIENCY,
    "softmax_features": Figure(SHARE, "90", 0, 1e4, wanted="a number"),
    "attention_launch_seconds": _LATENCY,
    "link_efficiency": _EFFICIENCY,
    "network_efficiency": _EFFICIENCY,
    "switch_speedup": _SPEEDUP,
    "collective_launch_seconds": _LATENCY,
    "link_latency": _LATENCY,
    "network_latency": _LATENCY,
    "ramp_bytes": Figure(SIZE, "10e6", 0, 1e9),
}


def is_number(figure: object) -> bool:
    return isinstance(figure, Real) and not isinstance(figure, bool) and math.isfinite(figure)


def read_figure(name: str, given: Any, figure: Figure) -> float:
    """Convert a number, or text with or without a unit, to bytes and seconds, or refuse it."""
    with at(name):
        value, kind, number = _quantity(name, given, figure)
        is_text, least = isinstance(given, str), figure.least
        if name == "memory" and is_text and not kind:
            least = _LEAST_BARE_MEMORY
        most = math.inf if figure.unbounded and not is_text else figure.most
        if not least <= value <= most or (figure.kind == COUNT and value % 1):
            low, high = (quantity_text(each, figure.kind) for each in (least, figure.most))
            span = f"from {low} to {high}" if most < math.inf else f"from {low} up"
            said = f"but must be {_wanted(figure, f' {span}')}"
            raise _refusal(name, given, said, _probably_meant(number, figure))
    if name == "network_bandwidth" and kind and value > _FAST_NETWORK:
        warnings.warn(
            f"network_bandwidth is {given!r}, or {quantity_text(value, kind)} for each device, "
            "which is more than a network port carries. Bits are Gb/s, and a node's total must be "
            "divided among its devices.",
            stacklevel=2,
        )
    return int(value) if figure.kind == COUNT else value


def _quantity(name: str, given: Any, figure: Figure) -> tuple[float, str | None, float]:
    if is_number(given):
        return float(given), None, float(given)
    if not isinstance(given, str):
        raise _refusal(name, given, f"but must be {_wanted(figure)}")
    try:
        quantity = read_quantity(given, figure.kind)
    except PlanError as error:
        raise _refusal(name, given, f"{error}. Give {_wanted(figure)}") from None
    if quantity.kind not in (None, figure.kind):
        raise _refusal(name, given, f"which is {quantity.kind}. Give {_wanted(figure)}")
    return quantity


def _refusal(name: str, given: Any, said: str, hint: str = "") -> PlanError:
    shown = "empty" if given is None else f"{given!r:.60}"
    return PlanError(f"The hardware's {name} is {shown}, {said}.{hint}")


def _wanted(figure: Figure, span: str = "") -> str:
    if figure.wanted or figure.kind == COUNT:
        return f"{figure.wanted or _WANTED[COUNT]}{span}, as in {figure.example}"
    text = quantity_text(float(figure.example), figure.kind)
    return f"{_WANTED[figure.kind]}{span}, as in {figure.example} or {text!r}"


def _probably_meant(number: float, figure: Figure) -> str:
    """Suggest the units with which the digits come within ten times of a usual value."""
    if not 0 < number < math.inf or figure.wanted or figure.kind == COUNT:
        return ""
    if number >= 1e6:  # As in 400e12: the exponent is wrong.
        number /= 1000 ** int(math.log10(number) // 3)
    distances = {}
    for unit in (*WRITTEN[figure.kind], *figure.other_units):
        text = with_unit(number, unit)
        if (value := read_quantity(text, figure.kind).value) and value <= figure.most:
            distances[text] = abs(math.log10(value / float(figure.example)))
    near = sorted((text for text in distances if distances[text] <= 1), key=distances.__getitem__)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
