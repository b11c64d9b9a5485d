"""The time of one kernel on one device: a product, attention, or a pass over memory.

The forms are fitted to NVIDIA's measurements of single calls; see docs/estimates.md.
"""

import math
from typing import NamedTuple

import torch

from hp_explore.cost.hardware import Hardware

_TILE = 64  # Tensor cores work on whole tiles of the result.
_FULL_DEPTH = 3500  # A product with fewer terms in each sum needs less time to fill its pipeline.
_OVERLAP = 2.4  # Arithmetic and memory traffic add up as a p-norm: nearly, but not fully, at once.
_HEAD_SIZE = 128  # At which `attention_efficiency` is given.
_ATTENTION_READS = 2.5  # Keys and values are read again for each block of queries.
# Backward has five products to forward's two, and runs them less efficiently.
ATTENTION_BACKWARD = 2.9


class Device(NamedTuple):
    """A card as one kind of job drives it."""

    hardware: Hardware
    sustained: bool  # Under a training step's load, the clock drops.
    attention_speed: float | None = None  # As in `Trainer`.
    pointwise_speed: float = 1.0
    fp8: bool = False

    def peak(self, dtype: torch.dtype) -> float:
        """Give the FLOP/s on a dtype. Float32 is without TF32, as in torch by default."""
        hardware = self.hardware
        shares = {1: hardware.fp8_speedup or 1, 2: 1, 4: hardware.float32_share}
        peak = hardware.flops * shares.get(dtype.itemsize, hardware.float64_share)
        return peak * (hardware.sustained if self.sustained else 1)

    def memory_seconds(self, traffic: float) -> float:
        return traffic / (self.hardware.memory_bandwidth * self.hardware.memory_efficiency)

    def pointwise(self, traffic: float, launches: bool = True) -> float:
        streaming = self.memory_seconds(traffic) / self.pointwise_speed
        return self.hardware.launch_seconds * launches + streaming

    def product(
        self, flops: float, traffic: float, dtype: torch.dtype, elements: tuple[float, ...] = ()
    ) -> float:
        """Time a product. `elements` are those of its two factors and its result, if it has two."""
        padding, depth = 1.0, 1.0
        if elements and all(elements):
            columns, rows, terms = (flops / 2 / count for count in elements)
            padding = min(_padded(rows) * _padded(columns), _TILE)
            depth = min(terms / _FULL_DEPTH, 1)
        arithmetic = flops * padding / (self.peak(dtype) * self.hardware.efficiency)
        both = (arithmetic**_OVERLAP + self.memory_seconds(traffic) ** _OVERLAP) ** (1 / _OVERLAP)
        return self.hardware.launch_seconds * (1 + depth) + both

    def attention(
        self, flops: float, traffic: float, dtype: torch.dtype, head_size: int, keys: int
    ) -> float:
        """Time the forward pass of a fused attention kernel."""
        hardware, softmax = self.hardware, self.hardware.softmax_features
        efficiency = hardware.attention_efficiency
        if self.attention_speed:
            efficiency = hardware.flash_2_efficiency * self.attention_speed
        efficiency *= head_size / (head_size + softmax) * (_HEAD_SIZE + softmax) / _HEAD_SIZE
        # At the end, one multiprocessor finishes its block of queries while the others idle.
        tail = 4 * _TILE * keys * head_size * (hardware.multiprocessors - 1)
        arithmetic = (flops + tail) / (self.peak(dtype) * efficiency)
        reading = self.memory_seconds(_ATTENTION_READS * traffic)
        return hardware.attention_launch_seconds + arithmetic + reading


def _padded(size: float) -> float:
    return math.ceil(round(size, 6) / _TILE) * _TILE / size
