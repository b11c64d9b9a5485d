"""What goes to a rank of the `distributed` target, and what comes back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from hp_explore.targets.job import Timing


@dataclass
class SharedInputs:
    """What every rank needs. Sources go by (kind, name), and are the callee's own tensors."""

    text: str
    callee: Any
    example: tuple[tuple[Any, ...], dict[str, Any]]  # With an empty tensor for each input.
    sources: dict[tuple[str, str], torch.Tensor]
    stand_ins: dict[tuple[str, str], torch.Tensor]  # Values for those on the meta device.
    written: list[tuple[str, str]]
    names: dict[tuple[str, str], Any]
    mesh: dict[str, int]
    grid: list[int]  # The process that stands at each place of the mesh.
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
    spans: list[Timing] = field(default_factory=list)
    peak_memory: int | None = None


@dataclass
class WorkOrder:
    """For one of our own workers. The data comes, and the report goes, as files in `folder`."""

    folder: Path
    place: int
    size: int
    backend: str
    device: torch.device
    timeout: float
    threads: int
    search_path: list[str]
    directory: str
