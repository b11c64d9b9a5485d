"""The part of a rule for a mean over sharded dimensions, whose shards may be uneven."""

import math
from collections.abc import Iterable
from dataclasses import replace

from hp_explore.layout.split import is_even, ways
from hp_explore.rules import kernels
from hp_explore.rules.binding import Bound
from hp_explore.rules.per_rank import LocalCall, extent
from hp_explore.rules.rule import Dim, Rule, Splits, factors_in


def mean_over(call: Bound, made: Rule, averaged: Iterable[Dim]) -> Rule:
    """Weights each rank's own mean, so that the ranks' results add up to the true mean."""
    sizes = {name: made.sizes[name] for name in factors_in(averaged) if name in made.sizes}

    def adapt(splits: Splits) -> LocalCall | None:
        sharded = [(size, splits.of[name]) for name, size in sizes.items() if name in splits.of]
        if not sharded:
            return None
        if all(is_even(*each) for each in sharded):
            return call.through(kernels.mean_part, math.prod(ways(split) for _, split in sharded))
        held = tuple(extent(*each) for each in sharded)
        return call.through(kernels.uneven_mean_part, held, tuple(size for size, _ in sharded))

    if not all(sizes.values()):
        return made.whole(sizes, "a mean of nothing is not a number")
    made = replace(made, averaged=frozenset(sizes))
    return made.reduces(sizes).adapted(adapt).without_empty_shards()
