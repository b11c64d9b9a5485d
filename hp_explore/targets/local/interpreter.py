"""The `local` target: every rank's own calls on its own shards, in this process."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import assert_never

import torch

from hp_explore.graph.program import Value
from hp_explore.graph.walk import freeing
from hp_explore.inference.steps import (
    Block,
    Compute,
    Control,
    Enter,
    Exchange,
    Leave,
    RankProgram,
    Reshard,
    Send,
    ShardedValue,
    Source,
    Step,
    all_steps,
)
from hp_explore.plan import Plan
from hp_explore.targets.common.gpu import PeakMemory, is_device_error
from hp_explore.targets.common.rounding import computing_in_float64
from hp_explore.targets.common.shards import on_devices, roots_and_seeds
from hp_explore.targets.job import Fault, Job, Mismatch, Outcome
from hp_explore.targets.local.autograd import Communicate, Communication, Communicator, detached
from hp_explore.targets.local.compute import compute
from hp_explore.targets.local.neighbours import with_neighbours
from hp_explore.targets.ranks import Shards, places_in


def run_locally(rank_program: RankProgram, job: Job) -> Outcome:
    memory = PeakMemory(job.devices)
    with torch_modes(job):
        passes = Passes(rank_program, job)
        for _ in passes.forward():
            pass
        outcome = passes.finish()
    outcome.peak_memory = memory.peak()
    return outcome


@contextlib.contextmanager
def torch_modes(job: Job) -> Iterator[None]:
    """The modes that `Passes` must run in."""
    with torch.set_grad_enabled(job.cotangents is not None), computing_in_float64(job.in_float64):
        yield


def reduce_dtype(plan: Plan) -> torch.dtype | None:
    return getattr(torch, plan.precision.reduce) if plan.precision else None


class Passes:
    """The forward and the backward pass of one batch or microbatch."""

    def __init__(self, rank_program: RankProgram, job: Job) -> None:
        self.rank_program, self.job = rank_program, job
        self.held: dict[ShardedValue, Shards] = {}
        self.leaves: dict[Source, Shards] = {}
        self.comm = Communicator(job.devices, reduce_dtype(rank_program.plan))
        # Timings are of one rank of each stage, so a pass takes as long as its steps together.
        self._ranks_in_a_stage = len(self._places(0))

    def forward(self) -> Iterator[int]:
        """Run the forward pass a stage at a time, and yield each stage when it is done."""
        rank_program, job = self.rank_program, self.job
        for value, source in rank_program.sources.items():
            self._hold(source.local, self._leaves(value, job.sources[value]))
            self.leaves[source] = self.held[source.local]
        steps, kept = rank_program.steps, {*rank_program.outputs, *rank_program.updates.values()}
        fraction = 1 / max(len(steps), 1) / (1 if job.cotangents is None else 2)
        start, stage = self.comm.clock.mark(), 0
        for index, step in enumerate(freeing(steps, _uses, self.held, kept)):
            while isinstance(step, Compute) and (step.stage or 0) > stage:
                yield stage
                stage += 1
            if job.progress and isinstance(step, Compute):
                job.progress(index * fraction, step.region.name or step.call.op.name)
            self._step(step)
        self.comm.add("pass", None, None, "forward", start, self._ranks_in_a_stage)
        yield from range(stage, max(rank_program.last_stages, default=0) + 1)

    def finish(self) -> Outcome:
        """Run the backward pass if the job has one, once `forward` is done."""
        rank_program = self.rank_program
        last = max(rank_program.last_stages, default=None)
        outputs = [self._in_stage(local, last) for local in rank_program.outputs]
        gradients = {} if self.job.cotangents is None else self._backward(outputs)
        return Outcome(
            outputs=[detached(shards) for shards in outputs],
            gradients=gradients,
            gradient_layouts={
                value: source.grad or source.local.layout.with_partials()
                for value, source in rank_program.sources.items()
                if value in gradients
            },
            updates={v: detached(self.held[end]) for v, end in rank_program.updates.items()},
            timings=functools.partial(self.comm.timings, rank_program),
        )

    def _leaves(self, value: Value, shards: Shards) -> Shards:
        if self.comm.clock.gpus:
            shards = on_devices(shards, self.job.devices)
        if self.job.cotangents is None or not value.type.requires_grad:
            return shards
        return [None if shard is None else shard.detach().requires_grad_() for shard in shards]

    def _places(self, stage: int | None) -> tuple[int, ...]:
        stages = () if stage is None else (stage,)
        return places_in(self.rank_program.mesh, self.rank_program.pipeline, stages)

    def _in_stage(self, local: ShardedValue, stage: int | None) -> Shards:
        """The shards of `local` on one stage. A source may be held by several."""
        if stage is None:
            return self.held[local]
        places = set(self._places(stage))
        return [shard if place in places else None for place, shard in enumerate(self.held[local])]

    def _hold(self, local: ShardedValue, shards: Shards) -> None:
        self.held[local] = shards
        if self.job.observe:
            self.job.observe(local, shards)

    def _step(self, step: Step) -> None:
        for local, shards in zip(step.makes, self._results(step), strict=True):
            self._hold(local, shards)

    def _results(self, step: Step) -> list[Shards]:
        if isinstance(step, Compute):
            places = self._places(step.stage)
            operands = [self.held[local] for local in step.operands]
            start = self.comm.clock.mark()
            if isinstance(step, Exchange):
                results = self._exchange(step, operands, places)
            else:
                results = compute(step, operands, places, self.job)
            self.comm.add("call", step, None, "forward", start, len(places))
            return results
        if isinstance(step, Reshard):
            return [self._reshard(step)]
        if isinstance(step, Send):
            pairs = [*zip(*map(self._places, (step.source.stage, step.target.stage)), strict=True)]
            send = functools.partial(self.comm.send, step, pairs)
            return [_communicate(send, self.held[step.source], step.target)]
        if isinstance(step, Control):
            return self._control(step)
        return [] if isinstance(step, Enter | Leave) else assert_never(step)

    def _exchange(
        self, step: Exchange, operands: list[Shards], places: Sequence[int]
    ) -> list[Shards]:
        together = step.communication
        made = with_neighbours(step, operands, places, self.comm)
        if together.then is None:
            return [made]
        operands[together.call.args[0].index] = made
        return compute(step, operands, places, self.job)

    def _reshard(self, step: Reshard) -> Shards:
        shards = self._in_stage(step.source, step.stage)
        if step.offsets:
            dispatch = functools.partial(self.comm.dispatch, step, self.held[step.offsets])
            return list(Communicate.apply(dispatch, *shards))
        if not step.forward and not step.backward:
            return shards
        stored = detached(shards) if step.regather else None
        return _communicate(functools.partial(self.comm.reshard, step, stored), shards, step.target)

    def _control(self, step: Control) -> list[Shards]:
        operands = [self.held[local] for local in step.operands]
        if step.call.op.name == "cond":
            taken = step.blocks[0 if _agreed(step, operands[0]) else 1]
            return self._block(taken, operands[1:])
        condition, body = step.blocks
        while _agreed(step, self._block(condition, operands)[0]):
            if self.job.progress:
                self.job.progress(0.0, "while_loop")
            operands = self._block(body, operands)
        return operands

    def _block(self, block: Block, arguments: Sequence[Shards]) -> list[Shards]:
        self.held.update(zip(block.arguments, arguments, strict=True))
        for step in block.steps:
            self._step(step)
        return [self.held[local] for local in block.results]

    def _backward(self, outputs: list[Shards]) -> dict[Value, Shards]:
        if self.job.progress:
            self.job.progress(0.5, "backward")
        pairs = zip(outputs, self.job.cotangents or (), strict=True)
        each_rank = (pair for got, seeds in pairs if seeds for pair in zip(got, seeds, strict=True))
        roots, seeds = roots_and_seeds(each_rank)
        start = self.comm.clock.mark()
        try:
            torch.autograd.backward(roots, seeds)
        except RuntimeError as error:
            if is_device_error(error):
                raise
            raise Fault(Mismatch("the backward pass", f"raised: {error!s:.300}")) from error
        gradients = {
            source.local.value: self._gradient(source, shards)
            for source, shards in self.leaves.items()
            if source.local.value.type.requires_grad
        }
        self.comm.add("pass", None, None, "backward", start, self._ranks_in_a_stage)
        return gradients

    def _gradient(self, source: Source, leaves: Shards) -> Shards:
        shards: Shards = [
            None if leaf is None else torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
            for leaf in leaves
        ]
        if source.grad is None:
            return shards
        shards = self.comm.reducing(
            source.local.value, shards, functools.partial(self._reduce, source)
        )
        with torch.no_grad():
            self.comm.along(source.cut, leaves, source, "backward")
        # Under ZeRO 1 and 2 the updated shards are gathered. The gradient stands in for them.
        gathered = self.comm.along(source.to_optimizer + source.uncut, shards, source, "backward")
        return shards if source.reduced == source.grad else gathered

    def _reduce(self, source: Source, shards: Shards) -> Shards:
        shards = self.comm.along(source.reduction, shards, source, "backward")
        pipeline = self.rank_program.pipeline
        if pipeline and len({stage % pipeline.size for stage in source.stages}) > 1:
            return self.comm.among_stages(pipeline, shards, source)
        return shards


def _communicate(communication: Communication, shards: Shards, result: ShardedValue) -> Shards:
    if result.grad is None or not any(s is not None and s.requires_grad for s in shards):
        return communication(detached(shards), "forward")
    return list(Communicate.apply(communication, *shards))


def _agreed(step: Control, condition: Shards) -> bool:
    answers = {bool(shard) for shard in condition if shard is not None}
    if len(answers) != 1:
        raise Fault(Mismatch("the condition", "differs from rank to rank", call=step.call))
    return answers.pop()


def _uses(outer: Step) -> Iterator[ShardedValue]:
    for step in all_steps([outer]):
        yield from (*step.reads, *step.makes)
        yield from (local for block in step.inner_blocks for local in block.arguments)
