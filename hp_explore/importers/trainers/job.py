"""`TrainerJob`: what a trainer's settings say, before they meet a model."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from hp_explore.errors import PlanError
from hp_explore.plan.precision import Precision
from hp_explore.planning.standard.limits import USUAL_ORDER


@dataclass
class TrainerJob:
    name: str  # Of its file.
    trainer: str
    devices: int | None = None
    # By role. None for data or replicate, which then gets the remaining devices.
    degrees: dict[str, int | None] = field(default_factory=dict)
    # As in the trainers, experts take their ranks from the other roles.
    expert: int = 1
    expert_tensor: int | None = None  # None for the tensor degree.
    order: tuple[str, ...] = USUAL_ORDER
    zero: int = 0
    sequence: bool = False
    attention: str = "ring"
    precision: Precision | None = None
    is_autocast: bool = False  # Weights and gradients then keep the dtype that the model has.
    batch: int | None = None  # Of a step, over all replicas.
    microbatch: int | None = None  # Samples.
    microbatches: int | None = None
    tokens: int | None = None
    schedule: str = "1f1b"
    layers_by_stage: Callable[[int], list[int]] | None = None  # Given the number of layers.
    recompute: tuple[str, ...] = ()
    recomputes_first: int = 0  # Layers of each stage.
    recomputes_every: int = 0  # Each n-th layer of a rank.
    model: dict[str, int] = field(default_factory=dict)  # Fields of a `Decoder`.
    notes: list[str] = field(default_factory=list)
    # Gives the job with what depends on the degrees, once all are known.
    with_degrees: Callable[["TrainerJob", dict[str, int]], "TrainerJob"] | None = None

    @property
    def has_devices(self) -> bool:
        return bool(self.devices or all(self.degrees.values()))

    def all_degrees(self, devices: int | None = None) -> dict[str, int]:
        """Give each role's degree. `devices` stands in for the job's own number."""
        if not (devices or self.has_devices):
            raise PlanError(
                f"{self.name}: It does not say how many devices it runs on. Give their number: "
                "mesh=64 in Python, or --world-size 64 on the command line."
            )
        given = {role: size for role, size in self.degrees.items() if size}
        used, rest = math.prod(given.values()), self.degrees.keys() - given.keys()
        devices = devices or self.devices or used
        if devices % used or (devices != used and not rest):
            product = " × ".join(f"{role} {size}" for role, size in given.items() if size > 1)
            raise PlanError(
                f"{self.name}: {product or 'No parallelism'} makes {used:,}, which "
                f"{'does not divide' if rest else 'is not'} its {devices:,} devices. If it gets "
                "its nodes from outside, give the number of devices."
            )
        return given | dict.fromkeys(rest, devices // used)

    def remarks(self, notes: list[str]) -> str:
        lines = "".join(f"\n- {note}" for note in dict.fromkeys(notes))
        return (
            f"{self.name} is read as a job of the trainer {self.trainer}, with these limits:{lines}"
        )

    def global_batch(self, devices: int | None = None) -> int | None:
        if self.batch or not (self.microbatch and self.microbatches):
            return self.batch
        degrees = self.all_degrees(devices)
        replicas = degrees.get("data", 1) * degrees.get("replicate", 1)
        return self.microbatch * self.microbatches * replicas
