"""The `pipeline` section of a plan."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from hp_explore.errors import PlanError, suggest
from hp_explore.layout import Mesh
from hp_explore.plan.fields import as_list, at, count, record, short, text

SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero_bubble")


@dataclass(frozen=True, slots=True)
class Pipeline:
    """A pipeline over `axis`. `starts` names the first module of each stage after the first.

    With several stages for each position on the axis, stage `s` is at position `s % size`.
    """

    axis: str
    starts: tuple[str, ...]
    microbatches: int = 1
    schedule: str = "1f1b"


def round_size(microbatches: int, ranks: int) -> int:
    """Count the microbatches that a rank runs on one stage before its next, as torch does."""
    return microbatches // max(1, microbatches // ranks)


def makes_equal_rounds(microbatches: int, ranks: int) -> bool:
    return microbatches % round_size(microbatches, ranks) == 0


def read_schedule(spec: Any) -> str:
    name = (
        text(spec, "a schedule such as '1f1b'").strip().lower().replace("-", "_").replace(" ", "_")
    )
    if name not in SCHEDULES:
        raise PlanError(
            f"There is no schedule {short(spec)}; choose from {', '.join(SCHEDULES)}."
            + suggest(name, SCHEDULES)
        )
    return name


def read_pipeline(mesh: Mesh, spec: Any) -> Pipeline | None:
    if spec is None:
        return None
    if isinstance(spec, Pipeline):
        spec = dataclasses.asdict(spec)
    given = record(spec, ("axis", "starts", "microbatches", "schedule"), required=("axis",))
    with at("axis"):
        axis = mesh.axis(text(given["axis"], "the name of a mesh axis"))
    with at("schedule"):
        schedule = read_schedule(given.get("schedule", "1f1b"))
    with at("starts"):
        starts = tuple(text(name, "a module's name") for name in as_list(given.get("starts")))
        virtual, rest = divmod(len(starts) + 1, axis.size)
        if rest:
            raise PlanError(
                f"{axis.name}={axis.size} makes {axis.size} stages, so name the first module of "
                f"each of the {axis.size - 1} after the first; got {len(starts)}. With virtual "
                f"stages, name {2 * axis.size - 1}, {3 * axis.size - 1} or so on."
            )
        if virtual > 1 and schedule == "1f1b":
            raise PlanError(
                f"These {len(starts) + 1} stages put {virtual} on each rank of {axis.name}="
                f"{axis.size}, and 1f1b runs one. Use the schedule interleaved, or name the first "
                f"module of each of the {axis.size - 1} after the first."
            )
        if len(set(starts)) < len(starts):
            raise PlanError("Two stages start at the same module; each needs its own.")
    with at("microbatches"):
        microbatches = count(given.get("microbatches", 1), least=1)
        if virtual > 1 and not makes_equal_rounds(microbatches, axis.size):
            raise PlanError(
                f"Virtual stages take the microbatches in equal rounds of about {axis.name}="
                f"{axis.size}, and {microbatches} makes none. Use a multiple of {axis.size}."
            )
    return Pipeline(axis.name, starts, microbatches, schedule)
