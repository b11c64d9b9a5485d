"""Measures one device: passes over memory, products and attention."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention

from hp_explore.benchmark.timer import Timer
from hp_explore.cost.kernels import Device

_HEADS = 32


class Sample(NamedTuple):
    seconds: float
    estimate: Callable[[Device], float]  # Of the same call, by the kernel model.


class KernelSamples(NamedTuple):
    launch_seconds: float
    memory: list[Sample]
    products: list[Sample]
    float32: list[Sample]
    float64: list[Sample]
    attention: list[Sample]
    flash_2: list[Sample]


def measure_kernels(timer: Timer, say: Callable[[str], None]) -> KernelSamples:
    on_gpu = timer.on_gpu
    is_old = on_gpu and torch.cuda.get_device_properties(timer.device).major < 8
    half = torch.float16 if is_old else torch.bfloat16
    say("memory")
    tiny = torch.zeros(1, device=timer.device)
    launch = timer.seconds(tiny.neg_)
    # Well above the size of any cache.
    sizes = (512 << 20, 1 << 30) if on_gpu else (32 << 20,)
    memory = [_pass_over(timer, timer.room(size) // 4) for size in sizes]
    say("products")
    sides = (512, 1024, 2048, 3072, 4096, 6144, 8192) if on_gpu else (128, 192, 256, 384, 512)
    products = [
        _while_quick(timer, (_product(timer, side, dtype) for side in sides))
        for dtype in (half, torch.float32, torch.float64)
    ]
    say("attention")
    attention = _attention_samples(timer, half)
    flash_2 = []
    if on_gpu and not is_old:
        # A build of torch without this kernel raises, and says why in warnings.
        with warnings.catch_warnings(), contextlib.suppress(RuntimeError):
            warnings.simplefilter("ignore")
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                flash_2 = _attention_samples(timer, half)
    return KernelSamples(launch, memory, products[0], products[1], products[2], attention, flash_2)


def _while_quick(timer: Timer, samples: Iterable[Sample]) -> list[Sample]:
    """Take ever larger samples until one is slow, or does not fit."""
    taken: list[Sample] = []
    try:
        for sample in samples:
            taken.append(sample)
            if sample.seconds > (0.1 if timer.on_gpu else 0.01):
                break
    except torch.OutOfMemoryError:
        if not taken:
            raise
    # Small shapes say little about training, and on a CPU their time is mostly the host's.
    return taken[-4:] if timer.on_gpu else taken[-2:]


def _pass_over(timer: Timer, count: int) -> Sample:
    source, target = (torch.ones(count, device=timer.device) for _ in range(2))
    seconds = timer.seconds(lambda: torch.neg(source, out=target))
    return Sample(seconds, lambda device: device.pointwise(2 * 4 * count))


def _product(timer: Timer, side: int, dtype: torch.dtype) -> Sample:
    # Random values draw more power than zeros, and so run slower, as real ones do.
    x, weight = (torch.randn(n, side, device=timer.device, dtype=dtype) for n in (2 * side, side))
    elements = (x.numel(), weight.numel(), x.numel())
    flops, traffic = 2 * x.numel() * side, sum(elements) * dtype.itemsize
    seconds = timer.seconds(functools.partial(linear, x, weight))
    return Sample(seconds, lambda device: device.product(flops, traffic, dtype, elements))


def _attention_samples(timer: Timer, dtype: torch.dtype) -> list[Sample]:
    def growing(head_size: int) -> Iterator[Sample]:
        for tokens in (1024, 2048, 4096, 8192) if timer.on_gpu else (128, 256):
            yield _attention(timer, dtype, tokens, head_size)

    return [each for head_size in (64, 128) for each in _while_quick(timer, growing(head_size))]


def _attention(timer: Timer, dtype: torch.dtype, tokens: int, head_size: int) -> Sample:
    shape = (2, _HEADS, tokens, head_size) if timer.on_gpu else (1, 2, tokens, head_size)
    query, key, value = (torch.randn(shape, device=timer.device, dtype=dtype) for _ in range(3))
    # Two products, of which a causal mask skips half.
    flops, traffic = 2 * query.numel() * tokens, 4 * query.numel() * dtype.itemsize
    seconds = timer.seconds(lambda: scaled_dot_product_attention(query, key, value, is_causal=True))
    return Sample(
        seconds, lambda device: device.attention(flops, traffic, dtype, head_size, tokens)
    )
