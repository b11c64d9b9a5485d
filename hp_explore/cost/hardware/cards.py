"""The cards that are known by name."""

import dataclasses
import re
from collections.abc import Mapping
from types import MappingProxyType

from hp_explore.cost.hardware.record import Hardware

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
# The rest have only their data sheets' figures. Their efficiencies are assumed.
_GB200 = dataclasses.replace(
    _B200,
    name="gb200",
    flops=2500e12,
    memory=186e9,
    memory_bandwidth=8000e9,
    node_size=72,  # An NVL72 rack is one NVLink domain.
    float32_share=80 / 2500,
    float64_share=40 / 2500,
)
_L40S = Hardware(
    "l40s",
    flops=362e12,
    memory=48e9,
    memory_bandwidth=864e9,
    link_bandwidth=32e9,  # PCIe 4.0 x16.
    network_bandwidth=12.5e9,
    float32_share=91.6 / 362,
    float64_share=1.4 / 362,
    fp8_speedup=2,
    multiprocessors=142,
    efficiency=0.65,
    attention_efficiency=0.5,
    flash_2_efficiency=0.5,
    link_efficiency=0.6,
    link_latency=3e-6,
    ramp_bytes=1e6,
)
_MI300X = Hardware(
    "mi300x",
    flops=1307e12,
    memory=192e9,
    memory_bandwidth=5300e9,
    link_bandwidth=7 * 64e9,
    network_bandwidth=50e9,
    point_to_point=True,
    float32_share=163.4 / 1307,
    float64_share=163.4 / 1307,
    fp8_speedup=2,
    multiprocessors=304,
    efficiency=0.5,
    memory_efficiency=0.8,
    attention_efficiency=0.3,
    flash_2_efficiency=0.25,
    link_efficiency=0.7,
)
HARDWARE: Mapping[str, Hardware] = MappingProxyType(
    {each.name: each for each in (_A100, _H100, _H200, _B200, _GB200, _L40S, _MI300X)}
)
# PCIe and NVL cards, and those with other memory, have other figures: they match nothing.
_SPELLING = re.compile(
    r"(?:nvidia|amd)?(?:instinct)?"
    r"(?:([ah]100)(?:sxm[45]?)?(?:80gb)?(?:hbm3)?|(?:gb200)?nvl72|(\w+?)(?:sxm|oam)?)"
)


def card_named(name: str) -> Hardware | None:
    """Find a card by its name as people type it, or as its driver reports it."""
    found = _SPELLING.fullmatch(re.sub(r"[\s_-]", "", name[:200].lower()))
    return HARDWARE.get(found[1] or found[2] or "gb200") if found else None
