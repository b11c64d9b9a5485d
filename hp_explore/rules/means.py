"""Means over split dimensions, which may be split unevenly."""

import math
from collections.abc import Iterable

from hp_explore.layout.split import is_even, ways
from hp_explore.rules import kernels
from hp_explore.rules.binding import Bound
from hp_explore.rules.per_rank import LocalCall, extent
from hp_explore.rules.rule import Dim, Rule, Splits, factors_in


def mean_over(call: Bound, made: Rule, averaged: Iterable[Dim]) -> Rule:
    """Each rank's own mean is weighted so that the ranks' results add up to the true mean."""
    sizes = {name: made.sizes[name] for name in factors_in(averaged) if name in made.sizes}

    def adapt(splits: Splits) -> LocalCall | None:
        cuts = [(size, splits.of[name]) for name, size in sizes.items() if name in splits.of]
        if not cuts:
            return None
        if all(is_even(*cut) for cut in cuts):
            return call.through(kernels.mean_part, math.prod(ways(split) for _, split in cuts))
        held = tuple(extent(*cut) for cut in cuts)
        return call.through(kernels.uneven_mean_part, held, tuple(size for size, _ in cuts))

    if not all(sizes.values()):
        return made.whole(sizes, "a mean of nothing is not a number")
    made = made.changed(averaged=frozenset(sizes))
    return made.reduces(sizes).adapted(adapt).without_empty_shards()
