"""The inputs of one integer program: the mesh axes that it decides, and the costs on them."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hp_explore.cost.activations import Activations
from hp_explore.cost.network import collective_seconds
from hp_explore.cost.roofline import shard_bytes
from hp_explore.cost.settings import Settings
from hp_explore.cost.step_costs import StepCosts
from hp_explore.graph.program import Call, Program, TensorType, Value
from hp_explore.inference import RankProgram, partition
from hp_explore.inference.analysis.dimension_names import dimension_names
from hp_explore.inference.steps import Compute
from hp_explore.layout import Axis, Hop, Layout, Mesh, route
from hp_explore.layout.split import is_even, ways
from hp_explore.plan import Plan
from hp_explore.plan.plan import sharding_axes
from hp_explore.planning.search.search_graph import SearchGraph
from hp_explore.rules.from_plans import precision_of
from hp_explore.schedule.orders import equal_stages_bubble


class LayoutPair(NamedTuple):
    """A value's layout at one place, and that of its gradient if it has one."""

    layout: Layout
    grad: Layout | None


class SavedBytes(NamedTuple):
    """A call saves `times` the bytes of one of its tensors, or for None of its internal ones."""

    tensor: int | None
    times: float
    recomputed: bool


class AutogradNeeds:
    """Which values have gradients, and what each call saves, in the unsharded step."""

    def __init__(self, program: Program, settings: Settings, recompute: Sequence[str]) -> None:
        plan = Plan(Mesh(dp=1), recompute=recompute, precision=precision_of(program))
        costs = StepCosts(partition(program, plan), settings)
        held = [source.local for source in costs.ranks.sources.values()]
        held += [local for step in costs.steps for local in step.makes]
        self.with_gradient = {local.value for local in held if local.grad and settings.training}
        self.saved_bytes: dict[Call, list[SavedBytes]] = defaultdict(list)
        activations = Activations(costs)
        insides = [[*each.values()] for each in activations.inside.values()]
        largest = max(insides, key=lambda inside: sum(each.size for each in inside), default=[])
        saved = [(each, False) for each in activations.by_stage[0].values()]
        for (size, step, local), recomputed in saved + [(each, True) for each in largest]:
            if isinstance(step, Compute) and size:
                index = (step.operands + step.results).index(local) if local else None
                times = size / max(1, shard_bytes(local.value.type, local.layout)) if local else 1
                self.saved_bytes[step.call].append(SavedBytes(index, times, recomputed))


@dataclass(eq=False)
class SearchProblem:
    graph: SearchGraph
    needs: AutogradNeeds
    settings: Settings
    base: Plan  # The user's pins, and the pipeline if there is one.
    free: tuple[Axis, ...]  # The axes to decide. On the others, calls do as in `examples`.
    examples: list[RankProgram]  # Their layouts are offered too, fused blocks and all.
    exhaustive: bool  # Whether any value may be resharded, to any layout.
    exposed: float  # The share of the time of collectives on weights that overlap does not hide.

    def __post_init__(self) -> None:
        pipeline = self.base.pipeline
        self.stages = self.mesh.shape[pipeline.axis] if pipeline else 1
        self.microbatches = self.base.microbatches
        self.axes = sharding_axes(self.base)
        self._weights = 1 + sum(each.type.numel for each in self.graph.program.params.values())
        self._hops: dict[tuple[Layout, Layout, object], list[tuple[Hop, float]]] = {}
        # Stages are taken to be equal. These turn sums over all stages into the step's figures.
        self.pass_share = (1 + equal_stages_bubble(self.stages, self.microbatches)) / self.stages
        # Under 1F1B, the first stage holds a microbatch for each stage.
        held = (
            min(self.stages if self.settings.training else 1, self.microbatches) / self.microbatches
        )
        self.activation_share = held / self.stages if self.settings.training else held

    @property
    def mesh(self) -> Mesh:
        return self.base.mesh

    def replicated(self, value: Value) -> Layout:
        return Layout.replicated(self.mesh, value.type.ndim)

    def reshard_time(
        self, source: Layout, target: Layout, tensor: TensorType, parts: float = 1
    ) -> float:
        """Seconds to reshard a tensor in this many `parts`; less than one shares a bucket."""
        if source == target:
            return 0.0
        shape, hardware = tensor.shape, self.settings.hardware
        # Between even layouts the route is the same for all shapes, and its bytes in proportion.
        key = (source, target, (_is_even(source, shape) and _is_even(target, shape)) or shape)
        if key not in self._hops:
            # Counting an irregular exchange of many blocks would take long.
            terms = itertools.chain(*source.dims, *target.dims)
            exact = self.exhaustive and all(isinstance(term, Axis) for term in terms)
            self._hops[key] = [
                (hop, hop.elements(shape, exact=exact) / max(1, tensor.numel))
                for hop in route(source, target, shape)
                if hop.communicates
            ]
        size = tensor.numel * tensor.dtype.itemsize / parts
        return parts * sum(
            collective_seconds(hop.kind, hop.axes, self.mesh, hardware, share * size)
            for hop, share in self._hops[key]
        )

    def weight_time(self, source: Layout, target: Layout, tensor: TensorType) -> float:
        """Seconds to reshard a weight or its gradient, at best in one bucket with the rest."""
        return self.reshard_time(source, target, tensor, max(1, tensor.numel) / self._weights)

    def leaves_microbatches(self, call: Call, layouts: Sequence[Layout]) -> bool:
        """Whether each rank's part of the batch still divides into the microbatches."""
        names = dimension_names(self.graph.program) if self.microbatches > 1 else {}
        return not any(
            name == "batch" and split and size % (ways(split) * self.microbatches)
            for value, layout in zip(call.operands + call.results, layouts, strict=False)
            for name, size, split in zip(
                names.get(value, ()), value.type.shape, layout.dims, strict=False
            )
        )


@functools.lru_cache(maxsize=1 << 14)
def _is_even(layout: Layout, shape: tuple[int, ...]) -> bool:
    return all(shape) and all(map(is_even, shape, layout.dims))
