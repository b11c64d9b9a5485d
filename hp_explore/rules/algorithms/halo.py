"""A halo exchange: each shard borrows the border rows that its windows reach into."""

import torch

from hp_explore.rules.algorithms.protocol import RingPlace, Shifting


class Halo:
    """Extends a shard along `dim` by its neighbours' rows, and by `fill` at the two ends."""

    @staticmethod
    def forward(
        place: RingPlace, x: torch.Tensor, *, dim: int, before: int, after: int, fill: float = 0
    ) -> Shifting:
        length = x.size(dim)
        if max(before, after) > length:
            raise ValueError(f"A shard of {length} rows cannot lend {max(before, after)} of them.")
        parts = [x]
        if before:
            (rows,) = (yield [x.narrow(dim, length - before, before)], 1)()
            parts.insert(0, rows if place.position else torch.full_like(rows, fill))
        if after:
            (rows,) = (yield [x.narrow(dim, 0, after)], -1)()
            parts.append(rows if place.position + 1 < place.ranks else torch.full_like(rows, fill))
        return torch.cat(parts, dim), ()

    @staticmethod
    def backward(
        place: RingPlace, grad: torch.Tensor, *, dim: int, before: int, after: int, fill: float = 0
    ) -> Shifting:
        length = grad.size(dim) - before - after
        first, own, last = grad.split([before, length, after], dim)
        own = own.clone()
        if before:
            (rows,) = (yield [first], -1)()
            if place.position + 1 < place.ranks:
                own.narrow(dim, length - before, before).add_(rows)
        if after:
            (rows,) = (yield [last], 1)()
            if place.position:
                own.narrow(dim, 0, after).add_(rows)
        return [own]
