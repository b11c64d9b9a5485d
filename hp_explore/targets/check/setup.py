"""A per-rank program with its input shards and its unsharded reference, ready to run again."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from hp_explore.inference.steps import RankProgram
from hp_explore.targets.check.reference import Reference
from hp_explore.targets.common.shards import shard_tensor
from hp_explore.targets.job import Draw, Job, Outcome, Progress
from hp_explore.targets.local.interpreter import run_locally
from hp_explore.targets.ranks import places_in


@dataclass(frozen=True)
class RunSetup:
    rank_program: RankProgram
    job: Job
    reference: Reference

    @classmethod
    def of(
        cls,
        rank_program: RankProgram,
        reference: Reference,
        devices: Sequence[torch.device],
        seed: int,
        progress: Progress | None,
    ) -> "RunSetup":
        """Give the ranks their shards of the reference's sources and output gradients."""
        mesh, generator = rank_program.mesh, torch.Generator().manual_seed(seed)
        sources = {}
        for value, source in rank_program.sources.items():
            places = places_in(mesh, rank_program.pipeline, source.stages)
            tensor = reference.tensors[value]
            sources[value] = shard_tensor(tensor, source.local.layout, places, generator)
        cotangents = None
        if reference.cotangents is not None:
            cotangents = [
                None
                if gradient is None or local.grad is None
                else shard_tensor(gradient, local.grad, range(mesh.size), generator)
                for gradient, local in zip(reference.cotangents, rank_program.outputs, strict=True)
            ]
        job = Job(reference.tensors, sources, cotangents, devices, seed, progress)
        job = dataclasses.replace(job, in_float64=reference.in_float64)
        return cls(rank_program, job, reference)

    def in_float64(self) -> "RunSetup":
        """The same plan and numbers in float64, on the reference's device."""
        reference, job = self.reference.recorded(in_float64=True), self.job
        devices = [reference.device] * len(job.devices)
        job = RunSetup.of(self.rank_program, reference, devices, job.seed, job.progress).job
        return dataclasses.replace(self, job=job, reference=reference)

    def as_recorded(self, device: torch.device | None = None) -> "RunSetup":
        """This setup with the recorded calls as the reference, on `device` or else on its own."""
        return dataclasses.replace(self, reference=self.reference.recorded(device=device))

    def on(self, device: torch.device) -> "RunSetup":
        """This setup with every rank on `device`, and the reference on a device of that type."""
        setup = self if self.reference.device.type == device.type else self.as_recorded(device)
        job = dataclasses.replace(self.job, devices=[device] * len(self.job.devices))
        return dataclasses.replace(setup, job=job)

    def run_locally(self) -> tuple[Outcome, list[Draw]]:
        again = dataclasses.replace(self.job, observe=None, progress=None, draws=[])
        return run_locally(self.rank_program, again), again.draws

    def report(self, text: str) -> None:
        """Report progress after the target's pass, which lets the caller cancel."""
        if self.job.progress:
            self.job.progress(1.0, text)
