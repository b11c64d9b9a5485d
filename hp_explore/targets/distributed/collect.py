"""Putting the workers' reports together into the outcome of a run."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

import torch

from hp_explore.graph.program import Value
from hp_explore.inference import list_collectives
from hp_explore.inference.steps import Collective, Compute, RankProgram, all_steps
from hp_explore.layout import Axis, Layout
from hp_explore.targets.distributed import torchrun
from hp_explore.targets.distributed.messages import RankReport
from hp_explore.targets.job import Draw, Fault, Job, Mismatch, Outcome, Timing
from hp_explore.targets.local.interpreter import run_locally
from hp_explore.targets.ranks import Shards, coordinates, local_shapes, places_in


def key_of(value: Value) -> tuple[str, str]:
    return value.kind, value.name


def outcome_of(rank_program: RankProgram, job: Job, reports: Sequence[RankReport]) -> Outcome:
    mesh, pipeline = rank_program.mesh, rank_program.pipeline
    outputs: list[Shards] = [[None] * mesh.size for _ in rank_program.outputs]
    for place in places_in(mesh, pipeline, rank_program.last_stages):
        if (count := len(reports[place].outputs)) != len(outputs):
            why = f"has {count} tensors, not {len(outputs)}"
            raise Fault(Mismatch("the generated code's result", why, mesh.ranks[place]))
        for shards, output in zip(outputs, reports[place].outputs, strict=True):
            shards[place] = output
    outcome = Outcome(outputs, timings=lambda: _timings(rank_program, spans))
    spans = [report.spans for report in reports]
    for value, last in rank_program.updates.items():
        held = places_in(mesh, pipeline, () if last.stage is None else (last.stage,))
        outcome.updates[value] = [
            report.updates[key_of(value)] if place in held else None
            for place, report in enumerate(reports)
        ]
    for value, source in rank_program.sources.items():
        if job.cotangents is not None and value.type.requires_grad:
            # `.grad` has its tensor's shape, also where ZeRO keeps a smaller shard between steps.
            layout = outcome.gradient_layouts[value] = source.local.layout.with_partials()
            held = places_in(mesh, pipeline, source.stages)
            outcome.gradients[value] = [
                _gradient(report, value, layout, place) if place in held else None
                for place, report in enumerate(reports)
            ]
    peaks = collections.Counter[object]()
    for place, (report, device) in enumerate(zip(reports, job.devices, strict=True)):
        if report.peak_memory is not None:
            peaks[place if torchrun.is_in_job() else device] += report.peak_memory
    outcome.peak_memory = max(peaks.values(), default=None)
    return outcome


def _gradient(report: RankReport, value: Value, layout: Layout, place: int) -> torch.Tensor:
    shape, found = value.type.shape, report.gradients.get(key_of(value))
    if found is None:
        return torch.zeros(local_shapes(layout, shape)[place], dtype=value.type.dtype)
    if key_of(value) in report.gathered:
        for dim, held in enumerate(layout.indices(shape, layout.mesh.ranks[place])):
            found = found.index_select(dim, torch.tensor(held, dtype=torch.long))
        return found.to(value.type.dtype)
    return found


def record_draws(rank_program: RankProgram, job: Job, reports: Sequence[RankReport]) -> None:
    """Add the workers' random numbers to the job. A local pass says which call each is from."""
    pattern: list[Draw] = []
    forward = dataclasses.replace(job, cotangents=None, observe=None, draws=pattern)
    run_locally(rank_program, forward)
    counts = [
        sum(draw.shards[place] is not None for draw in pattern) for place in range(len(reports))
    ]
    if counts != [len(report.drawn) for report in reports]:
        return
    drawn = [iter(report.drawn) for report in reports]
    for draw in pattern:
        shards = [
            None if s is None else next(own) for s, own in zip(draw.shards, drawn, strict=True)
        ]
        job.draws.append(Draw(draw.step, shards))


def _timings(rank_program: RankProgram, spans: Sequence[list[Timing]]) -> list[Timing]:
    """The timings of the first rank of each stage, each with its step if there is exactly one."""
    timings = []
    listed: dict[tuple[str, str, tuple[str, ...]], list[Collective]] = collections.defaultdict(list)
    for each in list_collectives(rank_program):
        listed[each.phase, each.kind, each.axes].append(each)
    calls: dict[object, collections.deque[Compute]] = collections.defaultdict(collections.deque)
    for step in all_steps(rank_program.steps):
        if isinstance(step, Compute):
            calls[step.region.name, step.call.op.name].append(step)
    ours = [
        span
        for at, own in zip(coordinates(rank_program.mesh), spans, strict=True)
        for span in own
        if _is_timed_here(span, at, rank_program.pipeline)
    ]
    counts = collections.Counter((span.phase, span.kind, span.axes) for span in ours)
    merged = {key for key, alike in listed.items() if counts[key] < len(alike)}
    for span in ours:
        timing, key = span, (span.phase, span.kind, span.axes)
        # Uneven shards are padded, so sizes may differ a little. A bucket has no one step.
        alike = [each for each in listed[key] if key not in merged or each.bytes == span.bytes]
        if alike:
            nearest = min(alike, key=lambda each: abs(each.bytes - span.bytes))
            listed[key].remove(nearest)
            timing = dataclasses.replace(Timing.of(nearest, span.seconds), bytes=span.bytes)
        elif span.kind == "call" and calls[span.module, span.name]:
            timing = dataclasses.replace(timing, step=calls[span.module, span.name].popleft())
        timings.append(timing)
    return timings


def _is_timed_here(span: Timing, at: Mapping[str, int], pipeline: Axis | None) -> bool:
    stage = pipeline.position(at) if pipeline else 0
    is_among_stages = span.kind == "all_reduce" and span.axes == (str(pipeline),)
    return sum(at.values()) == stage and span.kind != "recv" and not (is_among_stages and stage)
