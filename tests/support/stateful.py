"""Forwards that read sizes, Python state, dtypes or devices, each written as one expression."""

import argparse
import dataclasses
import itertools
import linecache
import math
import random
import types

import numpy
import torch
import torch.nn.functional as F
from torch import nn

_NUMBERS = itertools.count()


@dataclasses.dataclass
class Settings:
    gain: float = 2.0
    output_folder: str = "here"


def net(*body, **variables):
    """A class whose forward runs `body` after `y = self.linear(x)`. Keywords become globals."""
    name = f"<net {next(_NUMBERS)}>"
    lines = [
        "class Net(nn.Module):",
        "    def __init__(self, **attributes):",
        "        super().__init__()",
        "        torch.manual_seed(0)",
        "        self.linear = nn.Linear(8, 8, dtype=torch.float64)",
        "        vars(self).update(attributes)",
        "    def forward(self, x):",
        "        y = self.linear(x)",
        *(f"        {line}" for line in body[:-1]),
        f"        return {body[-1]}",
    ]
    text = "\n".join(lines) + "\n"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    modules = {"argparse": argparse, "math": math, "random": random, "types": types}
    scope = {"__name__": "__main__", "torch": torch, "nn": nn, "F": F, "np": numpy} | modules
    exec(compile(text, name, "exec"), scope := scope | variables)
    return scope["Net"]


def sequences(batch=4, length=8):
    generator = torch.Generator().manual_seed(batch * length)
    return torch.randn(batch, length, 8, dtype=torch.float64, generator=generator)
