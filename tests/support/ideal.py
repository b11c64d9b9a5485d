"""A cluster and a trainer with no latency and no losses, on which textbook formulas are exact."""

import dataclasses

import torch
from torch import nn

import hp_explore as hp
from hp_explore.cost import HARDWARE
from hp_explore.cost.trainers import TRAINERS

_SHARES = "efficiency sustained memory_efficiency attention_efficiency link_efficiency"
_DELAYS = "launch_seconds attention_launch_seconds collective_launch_seconds link_latency"
IDEAL = dataclasses.replace(
    HARDWARE["h100"],
    **dict.fromkeys([*_SHARES.split(), "network_efficiency", "switch_speedup"], 1),
    **dict.fromkeys([*_DELAYS.split(), "network_latency", "ramp_bytes"], 0),
    multiprocessors=1,
)
ONLY_FLOPS = dataclasses.replace(
    IDEAL, memory_bandwidth=1e30, link_bandwidth=1e30, network_bandwidth=1e30
)
NO_HOST = dataclasses.replace(
    TRAINERS["torch"], call_seconds=0, collective_seconds=0, interference=0, bucket_bytes=0
)


def chain(layers, width, rows, dtype=torch.bfloat16):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
        return hp.trace(model.to(dtype), (torch.empty(rows, width, dtype=dtype).requires_grad_(),))


def cost_of(program, mesh, hardware="h100", roles=None, trainer=NO_HOST, **options):
    plan = hp.preset(program, mesh, **roles or {})
    return hp.infer(program, plan).cost(hardware, trainer=trainer, **options)
