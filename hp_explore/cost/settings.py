"""The settings of an estimate: hardware, training or inference, recomputation, optimizer."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from hp_explore.cost.hardware import Hardware, HardwareSpec, hardware_for
from hp_explore.errors import PlanError, suggest
from hp_explore.graph.program import Program, Region
from hp_explore.graph.repeats import container_of
from hp_explore.graph.walk import preorder
from hp_explore.inference.analysis.program_facts import facts_of
from hp_explore.plan.patterns import checked, resolve

# How many running averages each optimizer keeps of a parameter.
_MOMENTS = {"adam": 2, "adamw": 2, "momentum": 1, "sgd": 0}


@dataclass(frozen=True, eq=False)
class Settings:
    hardware: Hardware
    training: bool
    moments: int
    recomputed: dict[Region, Region]  # Each recomputed module, to the outermost one around it.

    def state_bytes(self, dtype: torch.dtype) -> int:
        """Bytes of optimizer state an element: moments, and float32 masters of 16-bit weights."""
        narrow = dtype.itemsize < 4
        return 4 * (self.moments + 1) if narrow else dtype.itemsize * self.moments


def settings_for(
    program: Program,
    hardware: HardwareSpec = "h100",
    training: bool = True,
    recompute: bool | str | Sequence[str] = False,
    optimizer: str = "adam",
) -> Settings:
    if not isinstance(optimizer, str) or optimizer not in _MOMENTS:
        raise PlanError(
            f"There is no optimizer {optimizer!r:.60}; choose from {', '.join(_MOMENTS)}."
            + suggest(str(optimizer).lower(), _MOMENTS)
        )
    if not isinstance(training, bool):
        raise PlanError(f"training is True or False, not {training!r:.60}.")
    recomputed = _recomputed(program, recompute) if recompute else {}
    training = training and any(value.type.requires_grad for value in program.outputs.values())
    recomputed = recomputed if training else {}
    return Settings(hardware_for(hardware), training, _MOMENTS[optimizer], recomputed)


def _recomputed(program: Program, recompute: bool | str | Sequence[str]) -> dict[Region, Region]:
    modules = facts_of(program).modules
    if recompute is True:
        names = {name for name, calls in modules.items() if container_of(calls[0]) is not None}
    else:
        patterns = recompute if isinstance(recompute, list | tuple) else [recompute]
        names = set(resolve(map(checked, patterns), modules, "recompute"))
    found: dict[Region, Region] = {}
    for region in preorder([program.root], lambda r: [n for n in r.nodes if isinstance(n, Region)]):
        if region.parent in found:
            found[region] = found[region.parent]
        elif region.name in names:
            found[region] = region
    return found
