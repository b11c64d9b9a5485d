"""The targets that come with the package."""

import functools

from hp_explore.inference.steps import RankProgram
from hp_explore.targets.job import Runnable
from hp_explore.targets.local import run_locally
from hp_explore.targets.registry import Target


def _compile_local(rank_program: RankProgram) -> Runnable:
    return functools.partial(run_locally, rank_program)


BUILT_IN = {
    "local": Target(
        compile=_compile_local, base=None, description="Every rank's shards, in this process"
    ),
}
