"""The `pipeline` section of a plan."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from hp_explore.errors import PlanError
from hp_explore.layout import Mesh
from hp_explore.plan.fields import as_list, at, count, record, text


@dataclass(frozen=True, slots=True)
class Pipeline:
    """A pipeline over `axis`. `starts` names the first module of each stage after the first."""

    axis: str
    starts: tuple[str, ...]
    microbatches: int = 1


def read_pipeline(mesh: Mesh, spec: Any) -> Pipeline | None:
    if spec is None:
        return None
    if isinstance(spec, Pipeline):
        spec = dataclasses.asdict(spec)
    given = record(spec, ("axis", "starts", "microbatches"), required=("axis",))
    with at("axis"):
        axis = mesh.axis(text(given["axis"], "the name of a mesh axis"))
    with at("starts"):
        starts = tuple(text(name, "a module's name") for name in as_list(given.get("starts")))
        if len(starts) != axis.size - 1:
            raise PlanError(
                f"{axis.name}={axis.size} makes {axis.size} stages, so name the first module of "
                f"each of the {axis.size - 1} after the first; got {len(starts)}."
            )
        if len(set(starts)) < len(starts):
            raise PlanError("Two stages start at the same module; each needs its own.")
    with at("microbatches"):
        return Pipeline(axis.name, starts, count(given.get("microbatches", 1), least=1))
