"""The types through which an algorithm talks to whatever runs it."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import torch


class RingPlace(NamedTuple):
    position: int
    ranks: int


Shifting = Generator[tuple[list[torch.Tensor], int], Callable[[], list[torch.Tensor]], Any]
