"""Fits the figures of a `Hardware` so that the estimate's own models give the measured times."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy
from scipy.optimize import least_squares

from hp_explore.benchmark.kernels import KernelSamples, Sample
from hp_explore.cost.hardware import Hardware, Measurement
from hp_explore.cost.hardware.figures import FIGURES
from hp_explore.cost.hardware.measurements import bus_factor
from hp_explore.cost.kernels import Device
from hp_explore.cost.network import collective_seconds
from hp_explore.layout import Mesh

_PRIOR = 0.02  # A figure that the samples leave open stays near where it began.
_NEAR_PEAK = 0.95
_Timed = Sequence[tuple[float, Callable[[Hardware], float]]]


class Fit:
    """A hardware description on its way from what is assumed to what is measured."""

    def __init__(self, hardware: Hardware, has_data_sheet: bool) -> None:
        self.hardware, self._has_data_sheet = hardware, has_data_sheet
        self.measured: list[str] = []  # The figures that were fitted.
        self.errors: dict[str, float] = {}  # The most by which the estimate misses a sample.

    def kernels(self, samples: KernelSamples) -> None:
        self._set(launch_seconds=samples.launch_seconds)
        self._rate("memory", _timed(samples.memory), "memory_bandwidth", "memory_efficiency")
        self._rate("products", _timed(samples.products), "flops", "efficiency")
        self._solve("float32 products", _timed(samples.float32), "float32_share")
        self._solve("float64 products", _timed(samples.float64), "float64_share")
        self._attention(_timed(samples.attention))
        self._solve("FlashAttention-2", _timed(samples.flash_2, 1), "flash_2_efficiency")

    def collectives(self, rows: Sequence[Measurement]) -> None:
        """Fit the links. The rows themselves then correct what the model still misses."""
        size = self.hardware.node_size
        within = [_of_row(row) for row in rows if row.devices <= size]
        others = ("collective_launch_seconds", "link_latency", "ramp_bytes")
        self._rate("", within, "link_bandwidth", "link_efficiency", *others)
        across = [_of_row(row) for row in rows if row.devices > size]
        self._rate("", across, "network_bandwidth", "network_efficiency", "network_latency")
        self.hardware = dataclasses.replace(self.hardware, collectives=tuple(rows))

    def _attention(self, samples: _Timed) -> None:
        names = ("attention_efficiency", "softmax_features", "attention_launch_seconds")
        start = self.hardware
        # Where attention outruns 16-bit products, as on a CPU, the inferred peak was too low.
        for factor in (1, 4, 16, 64) if "flops" in self.measured else (1,):
            self.hardware = start
            if factor > 1:
                self._set(flops=start.flops * factor, efficiency=start.efficiency / factor)
            self._solve("attention", samples, *names)
            if self.hardware.attention_efficiency < _NEAR_PEAK:
                break

    def _rate(self, what: str, samples: _Timed, peak: str, share: str, *others: str) -> None:
        """Fit a rate: as a share of the data sheet's peak, or else by the peak itself."""
        stated = getattr(self.hardware, peak)
        self._solve(what, samples, peak, *others)
        reached = getattr(self.hardware, peak) * getattr(self.hardware, share) / stated
        if samples and self._has_data_sheet and FIGURES[share].least <= reached <= 1:
            self._set(**{peak: stated, share: reached})
            self.measured.remove(peak)

    def _solve(self, what: str, samples: _Timed, *names: str) -> None:
        if not samples:
            return
        low = numpy.log([max(FIGURES[name].least, 1e-9) * 1.001 for name in names])
        high = numpy.log([FIGURES[name].most * 0.999 for name in names])
        given = [max(getattr(self.hardware, name), 1e-9) for name in names]
        start = numpy.clip(numpy.log(given), low, high)

        def figures(logs: numpy.ndarray) -> dict[str, float]:
            return dict(zip(names, map(math.exp, logs), strict=True))

        def misses(logs: numpy.ndarray) -> list[float]:
            hardware = dataclasses.replace(self.hardware, **figures(logs))  # type: ignore[arg-type]
            return [math.log(estimate(hardware) / seconds) for seconds, estimate in samples]

        best = least_squares(
            lambda logs: [*misses(logs), *(_PRIOR * (logs - start)[1:])], start, bounds=(low, high)
        ).x
        if what:
            self.errors[what] = max(abs(math.expm1(miss)) for miss in misses(best))
        self._set(**figures(best))

    def _set(self, **figures: float) -> None:
        self.hardware = dataclasses.replace(self.hardware, **figures)  # type: ignore[arg-type]
        self.measured += [name for name in figures if name not in self.measured]


def _timed(samples: Sequence[Sample], attention_speed: float | None = None) -> _Timed:
    def estimate(sample: Sample, hardware: Hardware) -> float:
        return sample.estimate(Device(hardware, False, attention_speed))

    return [(sample.seconds, functools.partial(estimate, sample)) for sample in samples]


def _of_row(row: Measurement) -> tuple[float, Callable[[Hardware], float]]:
    mesh, sent = Mesh(x=row.devices), row.bytes * bus_factor(row.kind, row.devices)
    modelled = functools.partial(collective_seconds, row.kind, (mesh.axis("x"),), mesh, sent=sent)
    return sent / row.bus_bandwidth, modelled
