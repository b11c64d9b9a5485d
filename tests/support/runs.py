"""A small model for runs, and code for its source rules. Workers import this file too."""

import os
import signal
import time

import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import hp_explore as hp


class MLP(nn.Module):
    def __init__(self, width=8, dropout=0.0):
        super().__init__()
        self.up, self.act = nn.Linear(width, 4 * width), nn.SiLU()
        self.down, self.drop = nn.Linear(4 * width, width), nn.Dropout(dropout)

    def forward(self, x):
        return self.drop(self.down(self.drop(self.act(self.up(x)))))


def megatron(model, x, mesh, **sections):
    rows = "[dp, _]" if "dp" in mesh.shape else "[_, _]"
    params = {"up.weight": "[tp, _]", "up.bias": "[tp]", "down.weight": "[_, tp]"}
    return hp.infer(hp.trace(model, (x,)), hp.Plan(mesh, [rows], [rows], params, **sections))


def with_body(sharded, function, **rule):
    """`sharded` with `function` of this file, or a dotted path, for the body of its activation."""
    path = function if isinstance(function, str) else f"{__name__}.{function.__name__}"
    rules = [{"match": "act", "local_compute_fn": path, **rule}]
    return hp.infer(sharded.program, sharded.plan.replace(injections=rules))


class OwnSiLU(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


def own_silu_module(module):
    return OwnSiLU()


def relu_module(module):
    return nn.ReLU()


def own_silu(module, x):
    return x * x.sigmoid()


def silu_with_a_wrong_gradient(module, x):
    return x * x.sigmoid().detach()


def silu_two_percent_off(module, x):
    return F.silu(x) * 1.02


def relu_once_compiled(module, x):
    return x.relu() if torch.compiler.is_compiling() else x * x.sigmoid()


def unchanged(body):
    return lambda module, x: body(module, x)


def doubled(body):
    return lambda module, x: 2 * body(module, x)


def raises_on_rank_1(module, x):
    if dist.get_rank() == 1:
        raise KeyError("no such kernel")
    return F.silu(x)


def crashes_on_rank_1(module, x):
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGSEGV)
    return F.silu(x)


def hangs_on_rank_1(module, x):
    while dist.get_rank() == 1:
        time.sleep(1)
    return F.silu(x)


def hangs_outside_collectives(module, x):
    """As under NCCL, where a rank waits at whatever next reads a result."""
    time.sleep(1000)


def runs_out_of_memory(module, x):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")


def checks_own_sockets(module, x):
    addresses = {each.laddr.ip for each in psutil.Process().net_connections("inet")}
    assert addresses and addresses <= {"127.0.0.1", "::1"}, addresses
    return F.silu(x)
