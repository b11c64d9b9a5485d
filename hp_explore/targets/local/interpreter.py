"""The `local` target: every rank's own calls on its own shards, in this process."""

import functools
from collections.abc import Sequence

import torch

from hp_explore.graph.program import Value
from hp_explore.inference.steps import (
    Block,
    Compute,
    Control,
    RankProgram,
    Reshard,
    Send,
    ShardedValue,
    Source,
    Step,
    all_steps,
)
from hp_explore.targets.common.gpu import PeakMemory, is_device_error
from hp_explore.targets.common.rounding import computing_in_float64
from hp_explore.targets.common.shards import on_devices
from hp_explore.targets.job import Fault, Job, Mismatch, Outcome
from hp_explore.targets.local.autograd import (
    CollectiveLog,
    ExpertDispatch,
    ReshardFunction,
    StageSend,
    detached,
)
from hp_explore.targets.local.compute import compute
from hp_explore.targets.ranks import Shards, places_in


def run_locally(rank_program: RankProgram, job: Job) -> Outcome:
    memory = PeakMemory(job.devices)
    with torch.set_grad_enabled(job.cotangents is not None), computing_in_float64(job.in_float64):
        outcome = _Pass(rank_program, job).outcome()
    outcome.peak_memory = memory.peak()
    return outcome


class _Pass:
    def __init__(self, rank_program: RankProgram, job: Job) -> None:
        self.rank_program, self.job = rank_program, job
        self.held: dict[ShardedValue, Shards] = {}
        self.log = CollectiveLog(job.devices)

    def outcome(self) -> Outcome:
        rank_program, job = self.rank_program, self.job
        for value, source in rank_program.sources.items():
            self._hold(source.local, self._leaves(value, job.sources[value]))
        leaves = {source: self.held[source.local] for source in rank_program.sources.values()}
        steps, ends = rank_program.steps, _last_reads(rank_program)
        share = 1 / max(len(steps), 1) / (1 if job.cotangents is None else 2)
        start = self.log.clock.mark()
        for index, step in enumerate(steps):
            if job.progress and isinstance(step, Compute):
                job.progress(index * share, step.region.name or step.call.op.name)
            self._step(step)
            for local in ends.get(index, ()):
                self.held.pop(local, None)
        self.log.add("pass", None, None, "forward", start, len(job.devices))
        last = rank_program.pipeline.size - 1 if rank_program.pipeline else None
        outputs = [self._in_stage(local, last) for local in rank_program.outputs]
        gradients = {} if job.cotangents is None else self._backward(outputs, leaves)
        return Outcome(
            outputs=[detached(shards) for shards in outputs],
            gradients=gradients,
            gradient_layouts={
                value: source.grad or source.local.layout.with_partials()
                for value, source in rank_program.sources.items()
                if value in gradients
            },
            updates={v: detached(self.held[end]) for v, end in rank_program.updates.items()},
            timings=functools.partial(self.log.timings, rank_program),
        )

    def _leaves(self, value: Value, shards: Shards) -> Shards:
        if self.log.clock.gpus:
            shards = on_devices(shards, self.job.devices)
        if self.job.cotangents is None or not value.type.requires_grad:
            return shards
        return [None if shard is None else shard.detach().requires_grad_() for shard in shards]

    def _places(self, stage: int | None) -> tuple[int, ...]:
        stages = () if stage is None else (stage,)
        return places_in(self.rank_program.mesh, self.rank_program.pipeline, stages)

    def _in_stage(self, local: ShardedValue, stage: int | None) -> Shards:
        """A source may be on several stages, of which each reads its own."""
        if stage is None:
            return self.held[local]
        places = set(self._places(stage))
        return [shard if place in places else None for place, shard in enumerate(self.held[local])]

    def _hold(self, local: ShardedValue, shards: Shards) -> None:
        self.held[local] = shards
        if self.job.observe:
            self.job.observe(local, shards)

    def _step(self, step: Step) -> None:
        if isinstance(step, Compute):
            places = self._places(step.stage)
            operands = [self.held[local] for local in step.operands]
            start = self.log.clock.mark()
            results = compute(step, operands, places, self.job)
            self.log.add("call", step, None, "forward", start, len(places))
            for local, shards in zip(step.results, results, strict=True):
                self._hold(local, shards)
        elif isinstance(step, Reshard):
            self._hold(step.target, self._move(step))
        elif isinstance(step, Send):
            self._hold(step.target, self._send(step))
        elif isinstance(step, Control):
            for local, shards in zip(step.results, self._control(step), strict=True):
                self._hold(local, shards)

    def _move(self, move: Reshard) -> Shards:
        shards = self._in_stage(move.source, move.stage)
        if move.offsets:
            return list(ExpertDispatch.apply(self.log, move, self.held[move.offsets], *shards))
        if not move.forward and not move.backward:
            return shards
        if move.target.grad is None or not _any_gradient(shards):
            return self.log.travel(move.forward, detached(shards), move, "forward")
        return list(ReshardFunction.apply(self.log, move, *shards))

    def _send(self, send: Send) -> Shards:
        shards = self.held[send.source]
        pairs = list(zip(*map(self._places, (send.source.stage, send.target.stage)), strict=True))
        if send.target.grad is None or not _any_gradient(shards):
            return self.log.hand_over(pairs, detached(shards), send, "forward")
        return list(StageSend.apply(self.log, send, pairs, *shards))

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

    def _backward(self, outputs: list[Shards], leaves: dict[Source, Shards]) -> dict[Value, Shards]:
        if self.job.progress:
            self.job.progress(0.5, "backward")
        seeds = [
            (shard, cotangent.to(shard.device))
            for shards, cotangents in zip(outputs, self.job.cotangents or (), strict=True)
            if cotangents is not None
            for shard, cotangent in zip(shards, cotangents, strict=True)
            if shard is not None and cotangent is not None and shard.requires_grad
        ]
        start = self.log.clock.mark()
        try:
            torch.autograd.backward([shard for shard, _ in seeds], [seed for _, seed in seeds])
        except RuntimeError as error:
            if is_device_error(error):
                raise
            raise Fault(Mismatch("the backward pass", f"raised: {error!s:.300}")) from error
        self.log.add("pass", None, None, "backward", start, len(self.job.devices))
        return {
            source.local.value: self._gradient(source, shards)
            for source, shards in leaves.items()
            if source.local.value.type.requires_grad
        }

    def _gradient(self, source: Source, leaves: Shards) -> Shards:
        shards: Shards = [
            None if leaf is None else torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
            for leaf in leaves
        ]
        shards = self.log.travel(source.reduction, shards, source, "backward")
        if source.grad is None:
            return shards
        if len(source.stages) > 1 and self.rank_program.pipeline:
            shards = self.log.among_stages(self.rank_program.pipeline, shards, source)
        with torch.no_grad():
            self.log.travel(source.cut, leaves, source, "backward")
        # Under ZeRO 1 and 2 the updated pieces are gathered. The gradient's stand in for them.
        self.log.travel(source.to_optimizer + source.uncut, shards, source, "backward")
        return shards


def _any_gradient(shards: Shards) -> bool:
    return any(shard is not None and shard.requires_grad for shard in shards)


def _agreed(step: Control, condition: Shards) -> bool:
    answers = {bool(shard) for shard in condition if shard is not None}
    if len(answers) != 1:
        raise Fault(Mismatch("the condition", "differs from rank to rank", call=step.call))
    return answers.pop()


def _last_reads(rank_program: RankProgram) -> dict[int, list[ShardedValue]]:
    """For each step's index, the locals that nothing needs after it."""
    last: dict[ShardedValue, int] = {}
    for index, outer in enumerate(rank_program.steps):
        for step in all_steps([outer]):
            last.update(dict.fromkeys([*step.reads, *step.makes], index))
            for block in step.inner_blocks:
                last.update(dict.fromkeys(block.arguments + block.results, index))
    for local in (*rank_program.outputs, *rank_program.updates.values()):
        last.pop(local, None)
    ends: dict[int, list[ShardedValue]] = {}
    for local, index in last.items():
        ends.setdefault(index, []).append(local)
    return ends
