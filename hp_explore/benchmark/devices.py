"""Chooses the device to measure, and describes it as far as that takes no measurement."""

import dataclasses
import re

import psutil
import torch

from hp_explore.cost.hardware import Hardware
from hp_explore.cost.hardware.cards import card_named
from hp_explore.cost.hardware.nccl_tests import MOST_IN_A_HOST
from hp_explore.errors import RunError

# For CUDA's context, NCCL and fragmentation: 5 GB, or this share of a smaller card.
_RESERVED_BYTES, _RESERVED_SHARE = 5e9, 0.06
# A card on PCIe 4.0, in a node with 100 Gb/s for each. Only the links can stay unmeasured.
_UNKNOWN = Hardware(
    flops=100e12,
    memory=16e9,
    memory_bandwidth=1e12,
    link_bandwidth=32e9,
    network_bandwidth=12.5e9,
)


def chosen_device(name: str | None, local_rank: int | None) -> torch.device:
    """Give this process's device. `local_rank` is None outside torchrun."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    name = name or ("cuda" if count else "cpu")
    if name == "cpu":
        return torch.device("cpu")
    if not (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)):
        raise RunError(f"The device is cpu, cuda or cuda:N, not {name!r:.40}.")
    if match[1] and local_rank is not None:
        raise RunError("Under torchrun each process takes its own GPU. Use --device cuda.")
    index = int(match[1] or local_rank or 0)
    if index >= count:
        raise RunError(f"There is no cuda:{index}: torch sees {count} GPUs on this machine.")
    return torch.device("cuda", index)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_properties(device).name if device.type == "cuda" else "CPU"


def recognised(device: torch.device) -> Hardware | None:
    return card_named(device_name(device))


def described(device: torch.device, like: Hardware | None, processes: int | None) -> Hardware:
    """Add what the device reports to `like`. `processes` are torchrun's on this machine."""
    hardware = like or _UNKNOWN
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        memory = card.total_memory - min(_RESERVED_BYTES, _RESERVED_SHARE * card.total_memory)
        cores, node_size = card.multi_processor_count, processes or torch.cuda.device_count()
        if like is None and (card.major, card.minor) >= (8, 9) and not torch.version.hip:
            hardware = dataclasses.replace(hardware, fp8_speedup=2)
    else:
        memory, node_size = psutil.virtual_memory().total / (processes or 1), processes or 1
        cores = torch.get_num_threads()
        hardware = hardware if like else dataclasses.replace(hardware, sustained=1)
    if like and (like.node_size > MOST_IN_A_HOST or (node_size == 1 and not processes)):
        node_size = like.node_size  # An NVLink domain spans hosts; one GPU says nothing of a node.
    return dataclasses.replace(
        hardware,
        name=f"measured {like.name if like else device_name(device)}",
        memory=memory,
        multiprocessors=cores,
        node_size=node_size,
    )
