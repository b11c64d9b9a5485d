"""The shards of any value of a run, kept from its pass or computed by running that again."""

import dataclasses

from hp_explore.errors import RunError
from hp_explore.graph.wording import value_words
from hp_explore.inference.steps import RankProgram, ShardedValue
from hp_explore.targets.common.isolation import isolated
from hp_explore.targets.job import Fault, Job
from hp_explore.targets.local.autograd import detached
from hp_explore.targets.local.interpreter import run_locally
from hp_explore.targets.ranks import Shards


class ValueStore:
    def __init__(self, rank_program: RankProgram, job: Job) -> None:
        self.rank_program = rank_program
        self.job = dataclasses.replace(job, cotangents=None, progress=None)
        self.kept = {s.local: job.sources[value] for value, s in rank_program.sources.items()}
        self.is_remote = False

    def keep(self, local: ShardedValue, shards: Shards) -> None:
        self.kept[local] = detached(shards)

    def look_up(self, local: ShardedValue) -> Shards:
        if local in self.kept:
            return self.kept[local]
        name = value_words(local.value)
        if self.is_remote and (self.job.draws or self.rank_program.plan.source_rules):
            raise RunError(
                f"Workers return no intermediate values, and {name} cannot be computed "
                "here without their random numbers or source rules. Fetch it from a run on "
                "target='local' of the plan without source rules."
            )
        found: list[Shards] = []

        def observe(made: ShardedValue, shards: Shards) -> None:
            if made is local:
                found[:] = [shards]

        stopped, again = "", dataclasses.replace(self.job, observe=observe, draws=[])
        try:
            with isolated(self.rank_program.program, self.job.devices):
                run_locally(self.rank_program, again)
        except Fault as fault:
            stopped = f" {fault}"
        if not found:
            raise RunError(f"The run never computed {name}.{stopped}")
        return found[0]
