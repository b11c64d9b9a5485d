"""The settings of an estimate: hardware, trainer, training or inference, and optimizer."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from hp_explore.cost.hardware import Hardware, HardwareSpec, hardware_for
from hp_explore.cost.kernels import Device
from hp_explore.cost.trainers import Trainer, trainer_for
from hp_explore.errors import PlanError, suggest
from hp_explore.graph.program import Program
from hp_explore.plan import Plan
from hp_explore.plan.fields import at, saying_where
from hp_explore.plan.precision import Precision
from hp_explore.plan.step import read_recompute
from hp_explore.schedule.recompute import Recomputation, recomputation_of

# How many running averages each optimizer keeps of a parameter.
_MOMENTS = {"adam": 2, "adamw": 2, "momentum": 1, "sgd": 0}


@dataclass(frozen=True, eq=False)
class Settings:
    hardware: Hardware
    trainer: Trainer
    training: bool
    moments: int
    recompute: tuple[str, ...] | None  # In place of the plan's own.
    # These follow from a plan: see `under`.
    recomputation: Recomputation = field(default_factory=Recomputation)
    precision: Precision | None = None

    def under(self, program: Program, plan: Plan) -> "Settings":
        """Add what the plan says of its step."""
        recompute = plan.recompute if self.recompute is None else self.recompute
        recomputation = recomputation_of(program, recompute)
        if plan.precision and plan.precision.fp8 and not self.hardware.fp8_speedup:
            raise PlanError(
                f"The plan's precision is fp8, and {self.hardware.name} has no 8-bit products. "
                "Use precision='bf16'."
            )
        return dataclasses.replace(
            self,
            recomputation=recomputation if self.training else Recomputation(),
            precision=plan.precision,
        )

    @functools.cached_property
    def device(self) -> Device:
        fp8 = self.precision is not None and self.precision.fp8
        speeds = self.trainer.attention_speed, self.trainer.pointwise_speed
        return Device(self.hardware, self.training, *speeds, fp8)

    def precision_for(self, dtype: torch.dtype) -> Precision | None:
        """Give the precision of a weight that is computed in `dtype`; None if all is in that."""
        return (self.precision or self.trainer.precision) if dtype.itemsize == 2 else None


def settings_for(
    program: Program,
    hardware: HardwareSpec = "h100",
    training: bool = True,
    recompute: bool | str | Sequence[str] | None = None,
    optimizer: str = "adam",
    trainer: str | Trainer = "torch",
) -> Settings:
    if not isinstance(optimizer, str) or optimizer not in _MOMENTS:
        raise PlanError(
            f"There is no optimizer {optimizer!r:.60}; choose from {', '.join(_MOMENTS)}."
            + suggest(str(optimizer).lower(), _MOMENTS)
        )
    if not isinstance(training, bool):
        raise PlanError(f"training is True or False, not {training!r:.60}.")
    with saying_where(), at("recompute"):
        recomputed = None if recompute is None else read_recompute(recompute)
    training = training and any(value.type.requires_grad for value in program.outputs.values())
    recomputation = recomputation_of(program, recomputed or ())
    return Settings(
        hardware_for(hardware),
        trainer_for(trainer),
        training,
        _MOMENTS[optimizer],
        recomputed,
        recomputation if training else Recomputation(),
    )
