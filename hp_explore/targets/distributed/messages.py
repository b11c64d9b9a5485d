"""What goes to a rank of the `distributed` target, and what comes back."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from hp_explore.targets.job import Timing


@dataclass
class SharedInputs:
    """What every rank needs. Sources are the callee's own tensors, keyed by (kind, name)."""

    text: str
    callee: Any
    example: tuple[tuple[Any, ...], dict[str, Any]]  # With an empty tensor for each input.
    sources: dict[tuple[str, str], torch.Tensor]
    meta_values: dict[tuple[str, str], torch.Tensor]  # Values for the sources on meta.
    written: list[tuple[str, str]]
    names: dict[tuple[str, str], Any]
    mesh: dict[str, int]
    grid: list[int]  # The process at each place of the mesh.
    seed: int
    is_random: bool
    steps_optimizer: bool  # Some listed collectives belong to the optimizer's step.
    parallelize_options: dict[str, Any]
    compile_backend: str | None


@dataclass
class RankInputs:
    """One rank's own data. `cotangents` is None for no backward pass."""

    inputs: dict[str, torch.Tensor]
    cotangents: list[torch.Tensor | None] | None
    holds_outputs: bool


@dataclass
class RankReport:
    outputs: list[torch.Tensor]
    gradients: dict[tuple[str, str], torch.Tensor]
    updates: dict[tuple[str, str], torch.Tensor]
    drawn: list[torch.Tensor]
    gathered: Sequence[tuple[str, str]] = ()  # These gradients were DTensors, and are now whole.
    spans: list[Timing] = field(default_factory=list)
    peak_memory: int | None = None


@dataclass
class WorkRequest:
    """The message that starts a worker's run. Its inputs and its report are files in `folder`."""

    place: int
    device: torch.device
    folder: Path
    size: int
    backend: str
    timeout: float
    threads: int
    search_path: list[str] = field(default_factory=lambda: sys.path)
    directory: str = field(default_factory=os.getcwd)
