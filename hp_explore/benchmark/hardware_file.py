"""Writes a fitted hardware description as a file that says what was measured and what assumed."""

import json
import textwrap

from hp_explore.benchmark.fit import Fit
from hp_explore.cost.hardware import Hardware
from hp_explore.cost.hardware.figures import FIGURES
from hp_explore.cost.hardware.units import BANDWIDTH, quantity_text

_REPORTED = ("memory", "node_size", "multiprocessors")
_SHOWN = ("flops", "memory_bandwidth", "link_bandwidth", "network_bandwidth", "sustained")


def hardware_text(fit: Fit, like: Hardware | None, origin: str) -> str:
    hardware = fit.hardware
    misses = ", ".join(f"{what} {error:.0%}" for what, error in fit.errors.items())
    lines = _comment(f"Written by hp-explore calibrate, on {origin}.")
    lines += [f"name: {json.dumps(hardware.name)}", *([f"like: {like.name}"] if like else [])]
    lines += ["", *_comment("Reported by the device and the job.")]
    lines += [_line(hardware, name) for name in _REPORTED]
    lines += ["", *_comment(f"Measured. The estimate misses a timed call by at most: {misses}.")]
    if "flops" in fit.measured:
        lines += _comment("Peak rates are inferred from the measured ones, and so is MFU.")
    lines += [_line(hardware, name) for name in FIGURES if name in fit.measured]
    source = f"these and the other figures are those of {like.name}" if like else "they are guesses"
    lines += ["", *_comment(f"Assumed, not measured: {source}.")]
    assumed = [name for name in FIGURES if name not in (*fit.measured, *_REPORTED)]
    # Under `like` they are shown as comments, so that they follow the table.
    lines += [
        "# " * bool(like) + _line(hardware, name) for name in assumed if not like or name in _SHOWN
    ]
    crosses = {row.devices > hardware.node_size for row in hardware.collectives}
    for across, where in ((False, "within a node"), (True, "across nodes")):
        if across not in crosses:
            lines += _comment(f"No collective was measured {where}.")
    lines += ["", "collectives:"] if hardware.collectives else []
    lines += [
        f"  - {{kind: {kind}, devices: {devices}, bytes: {size:.0f}, "
        f"bus_bandwidth: {quantity_text(rate, BANDWIDTH)}}}"
        for kind, devices, size, rate in hardware.collectives
    ]
    return "\n".join(lines) + "\n"


def _line(hardware: Hardware, name: str) -> str:
    figure, value = FIGURES[name], getattr(hardware, name)
    return f"{name}: {f'{value:.4g}' if figure.wanted else quantity_text(value, figure.kind)}"


def _comment(text: str) -> list[str]:
    return [f"# {line}" for line in textwrap.wrap(text, 98)]
