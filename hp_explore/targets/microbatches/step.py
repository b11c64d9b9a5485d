"""One step on the local target: the microbatches' passes in the schedule's order, added up."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from hp_explore.graph.program import Value
from hp_explore.inference.analysis.input_dims import microbatch_dims
from hp_explore.inference.steps import ShardedValue
from hp_explore.layout import Layout
from hp_explore.schedule.orders import BACKWARD, FORWARD, schedule_of
from hp_explore.targets.check.setup import RunSetup
from hp_explore.targets.common.shards import assemble, shard_tensor
from hp_explore.targets.job import Draw, Fault, Job, Mismatch, Outcome
from hp_explore.targets.local.autograd import cast
from hp_explore.targets.local.interpreter import Passes, reduce_dtype, torch_modes
from hp_explore.targets.microbatches.split import Microbatch, slice_of
from hp_explore.targets.ranks import Shards, places_in


@dataclass(frozen=True)
class StepSetup(RunSetup):
    """A setup whose local pass runs in microbatches, and gives the entire batch's shards.

    An output with the batch in it is concatenated. Any other is averaged, or added up if its
    index is in `summed`.
    """

    microbatches: Sequence[Microbatch]
    summed: frozenset[int] = frozenset()

    def run_locally(self) -> tuple[Outcome, list[Draw]]:
        return _Step(self).run()

    @functools.cached_property
    def output_dims(self) -> list[int | None]:
        """The dimension of each output along which the microbatches' results are concatenated."""
        dims = []
        for index, (name, value) in enumerate(self.rank_program.program.outputs.items()):
            whole = value.type.shape
            parts = [x.rank_program.outputs[index].value.type.shape for x in self.microbatches]
            differing = {
                d
                for part in parts
                for d in range(len(whole))
                if part[d : d + 1] != whole[d : d + 1]
            }
            dims.append(dim := max(differing, default=None))
            fits = len(differing) < 2 and {*map(len, parts)} == {len(whole)}
            if not fits or (dim is not None and sum(part[dim] for part in parts) != whole[dim]):
                why = f"is {list(parts[0])} in a microbatch, which is no slice of {list(whole)}"
                raise Fault(Mismatch(f"output {name}", why))
        return dims


class _Step:
    def __init__(self, setup: StepSetup) -> None:
        self.setup, self.ranks, self.count = setup, setup.rank_program, len(setup.microbatches)
        self.generator = torch.Generator().manual_seed(setup.job.seed)
        self.outputs: list[list[torch.Tensor]] = [[] for _ in self.ranks.outputs]
        self.of_inputs: dict[Value, list[torch.Tensor]] = {}  # Each microbatch's gradient.
        self.accumulated: dict[Value, Shards] = {}
        self.layouts: dict[Value, Layout] = {}

    def run(self) -> tuple[Outcome, list[Draw]]:
        schedule = schedule_of(self.ranks.plan, self.setup.job.cotangents is not None)
        # Autograd takes a microbatch through all stages at once, when the first stage is due.
        last = (BACKWARD, 0) if schedule.training else (FORWARD, schedule.stages - 1)
        running: dict[int, tuple[Passes, Iterator[int]]] = {}
        draws = []
        for _, (kind, stage, index), _ in schedule.in_sequence():
            if (kind, stage) == (FORWARD, 0):
                self.setup.report(f"microbatch {index + 1} of {self.count}")
                passes = Passes(self.setup.microbatches[index].rank_program, self._job(index))
                running[index] = passes, passes.forward()
                draws.append(passes.job.draws)
            with torch_modes(self.setup.job):
                if kind == FORWARD:
                    next(running[index][1])
                outcome = running.pop(index)[0].finish() if (kind, stage) == last else None
            if outcome:
                self._add(self.setup.microbatches[index], outcome)
        together = zip(*draws, strict=False)
        return self._outcome(), [Draw(each[0].step, each[0].shards, each) for each in together]

    def _job(self, index: int) -> Job:
        job, microbatch = self.setup.job, self.setup.microbatches[index]
        small = microbatch.rank_program
        sliced = slice_of(self.ranks.program, job.tensors, index, self.count)
        tensors = {value: sliced[original] for value, original in microbatch.originals.items()}
        sources = {
            value: job.sources[microbatch.originals[value]]
            if value.is_stored
            else self._shards(tensors[value], source.local.layout, source.stages)
            for value, source in small.sources.items()
        }
        cotangents = None if job.cotangents is None else list(self._cotangents(index))
        observe = functools.partial(_weigh, dict(microbatch.factors))
        seed = job.seed + 1 + index
        return Job(
            tensors, sources, cotangents, job.devices, seed, None, observe, [], job.in_float64
        )

    def _cotangents(self, index: int) -> Iterator[Shards | None]:
        outputs = [each.rank_program.outputs for each in self.setup.microbatches]
        for place, gradient in enumerate(self.setup.reference.cotangents or ()):
            layout, dim = outputs[index][place].grad, self.setup.output_dims[place]
            if gradient is None or layout is None:
                yield None
            elif dim is None:
                yield self._shards(gradient * self._share(place), layout)
            else:
                sizes = [each[place].value.type.shape[dim] for each in outputs]
                yield self._shards(gradient.split(sizes, dim)[index], layout)

    def _share(self, output: int) -> float:
        return 1 if output in self.setup.summed else 1 / self.count

    def _shards(self, tensor: torch.Tensor, layout: Layout, stages: tuple[int, ...] = ()) -> Shards:
        places = places_in(self.ranks.mesh, self.ranks.pipeline, stages)
        return shard_tensor(tensor, layout, places, self.generator)

    def _add(self, microbatch: Microbatch, outcome: Outcome) -> None:
        outputs = zip(self.outputs, microbatch.rank_program.outputs, outcome.outputs, strict=True)
        for parts, local, shards in outputs:
            parts.append(assemble(shards, local.layout, local.value.type.shape))
        wide = None if self.setup.job.in_float64 else reduce_dtype(self.ranks.plan)
        for value, shards in outcome.gradients.items():
            original, layout = microbatch.originals[value], outcome.gradient_layouts[value]
            if not value.is_stored:
                gradient = assemble(shards, layout, value.type.shape)
                self.of_inputs.setdefault(original, []).append(gradient)
                continue
            shards = cast(shards, wide) if wide else shards
            if earlier := self.accumulated.get(original):
                pairs = zip(earlier, shards, strict=True)
                shards = [a if a is None or b is None else a + b for a, b in pairs]
            self.accumulated[original], self.layouts[original] = shards, layout

    def _outcome(self) -> Outcome:
        outcome, tensors = Outcome([], gradient_layouts=self.layouts), self.setup.job.tensors
        for place, (local, parts) in enumerate(zip(self.ranks.outputs, self.outputs, strict=True)):
            joined = _joined(parts, self.setup.output_dims[place], self._share(place))
            outcome.outputs.append(self._shards(joined, local.layout))
        for value, shards in self.accumulated.items():
            outcome.gradients[value] = cast(shards, tensors[value].dtype)
        dims = microbatch_dims(self.ranks.program)
        for value, parts in self.of_inputs.items():
            layout = self.layouts[value] = Layout.replicated(self.ranks.mesh, value.type.ndim)
            outcome.gradients[value] = self._shards(_joined(parts, dims.get(value), 1), layout)
        return outcome


def _joined(parts: Sequence[torch.Tensor], dim: int | None, share: float) -> torch.Tensor:
    """The parts concatenated along `dim`, or else `share` of their sum."""
    if dim is not None:
        return torch.cat(list(parts), dim)
    dtype = parts[0].dtype
    total = torch.stack(list(parts)).to(torch.promote_types(dtype, torch.float64)).sum(0) * share
    return (total if dtype.is_floating_point or dtype.is_complex else total.round()).to(dtype)


def _weigh(factors: dict[Value, float], local: ShardedValue, shards: Shards) -> None:
    """Scale a mean in place where it is first made. A mean of nothing is NaN, and counts as 0."""
    if (factor := factors.pop(local.value, None)) is not None:
        shards[:] = [
            x if x is None else x * factor if factor else torch.zeros_like(x) for x in shards
        ]
