"""What each layer takes of one microbatch, as the estimate prices it on a program with few layers.

ZeRO, the pipeline and the number of replicas change none of this, so many plans share a profile.
"""

import dataclasses
import functools
import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from hp_explore.cost.activations import Activations, Allocation
from hp_explore.cost.lowering import lower
from hp_explore.cost.memory import PartMemory
from hp_explore.cost.messages import Messages
from hp_explore.cost.roofline import shard_elements
from hp_explore.cost.settings import Settings
from hp_explore.cost.step_costs import StepCosts
from hp_explore.cost.streams import run_pass
from hp_explore.cost.tasks import WEIGHTS, Task
from hp_explore.cost.weight_tasks import ACCUMULATION
from hp_explore.errors import ExploreError
from hp_explore.graph.program import Program
from hp_explore.inference import RankProgram, partition
from hp_explore.inference.steps import Compute, Enter, Leave, Step
from hp_explore.layout import Mesh
from hp_explore.plan import Plan
from hp_explore.planning.presets import preset, without_warnings
from hp_explore.planning.presets.draft import DraftPlan
from hp_explore.planning.presets.experts import expert_stacks
from hp_explore.planning.presets.stages import stage_units
from hp_explore.planning.standard.fewer_layers import with_fewer_layers
from hp_explore.planning.standard.limits import global_batch
from hp_explore.planning.standard.record import StandardPlan, layer_names
from hp_explore.rules.from_plans import precision_of
from hp_explore.schedule.orders import BACKWARD, FORWARD

Figures = NDArray[np.float64]
# The rows of a profile's figures: seconds, and then bytes.
FORWARDS, BACKWARDS, WEIGHT_GRADIENTS, HOST_FORWARDS, HOST_BACKWARDS = range(5)
SAVED, TEMPORARY, RECEIVED = range(5, 8)


class WeightKind(NamedTuple):
    dtype: torch.dtype
    is_trained: bool
    is_expert: bool  # An expert axis shards it, and so holds no copies of it.
    is_tied: bool  # An earlier unit has it too.


@dataclass(frozen=True, eq=False)
class Profile:
    """A unit is a run of modules at which a pipeline stage may start: mostly a layer."""

    figures: Figures  # A column for each unit.
    weights: dict[WeightKind, NDArray[np.int64]]  # Elements on a device, in each unit.

    @functools.cached_property
    def totals(self) -> list[float]:
        return self.figures.sum(axis=1).tolist()

    @property
    def seconds(self) -> float:
        return self.totals[FORWARDS] + self.totals[BACKWARDS]


class Profiles:
    def __init__(self, program: Program, settings: Settings, step: Plan) -> None:
        """`step` has the precision and the chunks of the loss, which all plans share."""
        self.program, self.settings, self.step = program, settings, step
        self.batch = global_batch(program)
        self.short, stand_ins = with_fewer_layers(program)
        self.units = stage_units(DraftPlan(program, step.mesh)) or [""]
        self.is_layer = np.isin(self.units, layer_names(program))

        def stand_in(unit: str) -> str:
            layer = next((name for name in stand_ins if f"{unit}.".startswith(f"{name}.")), None)
            return unit if layer is None else stand_ins[layer] + unit.removeprefix(layer)

        kept = [unit for unit in self.units if stand_in(unit) == unit]
        self._numbers = {unit: number for number, unit in enumerate(kept)}
        # A kept unit has two parts: its module, and what follows that, such as a last norm.
        self._parts = np.zeros((2 * len(kept), len(self.units)), dtype=np.int64)
        for column, unit in enumerate(self.units):
            self._parts[2 * self._numbers[stand_in(unit)], column] = 1
            self._parts[2 * self._numbers[stand_in(unit)] + 1, column] = unit in self._numbers
        self.inferred: dict[object, RankProgram | None] = {}
        self.priced: dict[object, Profile] = {}
        self._takes_tensor: dict[tuple[int, bool], bool] = {}
        self._unsharded: dict[object, Profile] = {}

    def layout_key(self, standard: StandardPlan) -> object:
        """Tell apart the layouts of activations, and the links over which those are sent."""
        sizes, names = list(standard.mesh.shape.values()), list(standard.mesh.shape)
        axes = (standard.tensor, standard.context, standard.expert)
        places = [name and (sizes[at := names.index(name)], math.prod(sizes[at:])) for name in axes]
        return *places, standard.sequence, standard.context and standard.attention

    def key(self, standard: StandardPlan) -> object:
        return self.layout_key(standard), self._microbatches(standard), standard.recompute

    def _microbatches(self, standard: StandardPlan) -> int:
        """Count microbatches as if all replicas took turns, but for those along the expert axis."""
        own = 1 if standard.experts_share else standard.degree("expert")
        largest = math.ceil(self.batch / standard.replicas) / standard.microbatches
        return max(1, round(self.batch / own / largest))

    def unsharded(self, recompute: tuple[str, ...], microbatches: int = 1) -> Profile:
        """The profile on one device, by default of the entire batch."""
        if (key := (recompute, microbatches)) not in self._unsharded:
            whole = StandardPlan(self._whole.mesh, recompute=recompute, microbatches=microbatches)
            self._unsharded[key] = self._price(self._whole, whole)
        return self._unsharded[key]

    @functools.cached_property
    def _whole(self) -> RankProgram:
        return partition(self.short, Plan(Mesh(dp=1), precision=precision_of(self.short)))

    def of(self, standard: StandardPlan) -> Profile | None:
        """None if the model has no such layouts."""
        if (layouts := self.layout_key(standard)) not in self.inferred:
            self.inferred[layouts] = self._infer(standard)
        if (ranks := self.inferred[layouts]) is None:
            self._try_tensor(standard)
            return None
        if (key := self.key(standard)) not in self.priced:
            self.priced[key] = self._price(ranks, standard)
        return self.priced[key]

    def rules_out(self, standard: StandardPlan) -> bool:
        """Whether an earlier failure has shown that the model lacks this tensor parallelism."""
        return self._takes_tensor.get(_tensor_key(standard)) is False

    def _try_tensor(self, standard: StandardPlan) -> None:
        if standard.tensor and (key := _tensor_key(standard)) not in self._takes_tensor:
            alone = StandardPlan.of_degrees(tensor=standard.degree("tensor"))
            alone = alone._replace(expert=alone.tensor if key[1] else None)
            self._takes_tensor[key] = self._infer(alone) is not None

    def _infer(self, standard: StandardPlan) -> RankProgram | None:
        arguments = standard._replace(data=None, replicate=None, zero=0).layout_arguments()
        try:
            with without_warnings():
                plan = preset(
                    self.short, standard.mesh, precision=precision_of(self.short), **arguments
                )
            return partition(self.short, plan)
        except ExploreError:
            return None

    def _price(self, ranks: RankProgram, standard: StandardPlan) -> Profile:
        plan = ranks.plan.replace(
            microbatches=self._microbatches(standard),
            precision=self.step.precision,
            loss_chunks=self.step.loss_chunks,
        )
        settings = dataclasses.replace(self.settings, recompute=standard.recompute)
        try:
            costs = StepCosts(dataclasses.replace(ranks, plan=plan), settings)
        except ExploreError:  # A pattern names only layers that were left out.
            return self._price(ranks, standard._replace(recompute=()))
        figures = np.zeros((RECEIVED + 1, len(self._parts)))
        part_of: dict[Step | None, int] = {}
        part = 0
        for step in costs.steps:
            own = 2 * self._numbers.get(step.region.name, -1)
            if isinstance(step, Enter) and own > part:
                figures[RECEIVED, part := own] = _received(costs, step)
            part_of[step] = part
            part += isinstance(step, Leave) and own == part
        activations = Activations(costs)
        _add_times(figures, costs, activations, part_of)
        _add_memory(figures, activations, part_of)
        weights = _weights(costs, part_of, len(self._parts))
        # Backward has freed what a unit's second part saved when it reaches the first.
        temporary = figures[TEMPORARY].copy()
        temporary[::2] -= figures[SAVED, 1::2] * (self._parts[::2].sum(axis=1) == 1)
        figures = figures @ self._parts
        figures[TEMPORARY] = (temporary[:, None] * self._parts).max(axis=0)
        return Profile(figures, {kind: row @ self._parts for kind, row in weights.items()})


def _tensor_key(standard: StandardPlan) -> tuple[int, bool]:
    return standard.degree("tensor"), standard.expert == standard.tensor


def _received(costs: StepCosts, entering: Enter) -> float:
    """Give the bytes that a stage which started here would be sent."""
    return (
        sum(
            shard_elements(value.type.shape, entering.layouts[name]) * value.type.dtype.itemsize
            for name, value in entering.region.inputs.items()
            if value in costs.facts.from_inputs and name in entering.layouts
        )
        / costs.schedule.microbatches
    )


def _add_times(
    figures: Figures, costs: StepCosts, activations: Activations, part_of: dict[Step | None, int]
) -> None:
    passes, count = lower(costs, activations, Messages(costs)).passes, figures.shape[1]
    rows = {FORWARD: (FORWARDS, HOST_FORWARDS, 0), BACKWARD: (BACKWARDS, HOST_BACKWARDS, count - 1)}
    for (kind, _), tasks in passes.items():
        device, host, part = rows[kind]
        by_part: list[list[Task]] = [[] for _ in range(count)]
        for task in tasks:
            part = part_of.get(task.step, part)
            if task.stream != WEIGHTS and task.name != ACCUMULATION:
                by_part[part].append(task)
        for part, own in enumerate(by_part):
            times = run_pass(own, costs.settings.trainer.interference, with_host=False)
            figures[device, part] = times.seconds
            figures[host, part] = sum(task.host_seconds for task in own)
    for step, work in costs.differentiated.items():
        figures[WEIGHT_GRADIENTS, part_of[step]] += work.weight_gradient


def _add_memory(
    figures: Figures, activations: Activations, part_of: dict[Step | None, int]
) -> None:
    count = figures.shape[1]
    steps: list[list[Compute]] = [[] for _ in range(count)]
    held: list[list[Allocation]] = [[] for _ in range(count)]
    for step in reversed(activations.costs.differentiated):
        steps[part_of[step]].append(step)
    for allocation in activations.by_stage[0].values():
        # All layers share a mask, so it must not be counted for each that one stands for.
        local, from_inputs = allocation.local, activations.costs.facts.from_inputs
        is_shared = local is not None and local.value not in from_inputs and not local.grad
        held[0 if is_shared else part_of.get(allocation.step, 0)].append(allocation)
    # What inference holds at its fullest moment does not add up over the layers.
    row = SAVED if activations.costs.settings.training else TEMPORARY
    for part in range(count):
        memory = PartMemory(activations, steps[part], held[part], part == count - 1)
        figures[row, part] += sum(each.size for each in memory.saved())
        figures[TEMPORARY, part] += sum(each.size for each in memory.temporary())


def _weights(
    costs: StepCosts, part_of: dict[Step | None, int], count: int
) -> dict[WeightKind, NDArray[np.int64]]:
    parts: dict[object, dict[int, None]] = {}
    for step in costs.steps:
        for local in step.reads:
            if local.value.kind == "param":
                parts.setdefault(local.value, {})[part_of[step]] = None
    elements, stacks = Counter[tuple[WeightKind, int]](), expert_stacks(costs.ranks.program)
    for value in costs.ranks.program.params.values():
        source = costs.ranks.sources[value]
        for index, part in enumerate(parts.get(value, (0,))):
            kind = WeightKind(value.type.dtype, source.grad is not None, value in stacks, index > 0)
            elements[kind, part] += shard_elements(value.type.shape, source.local.layout)
    kinds = dict.fromkeys(kind for kind, _ in elements)
    return {kind: np.array([elements[kind, part] for part in range(count)]) for kind in kinds}
