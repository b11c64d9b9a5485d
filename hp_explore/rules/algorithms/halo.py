"""A halo exchange: each shard borrows the border rows that its windows reach into."""

import torch

from hp_explore.rules.algorithms.protocol import RingPlace, Shifting


def padding_rows(ends: str, length: int, count: int, first: bool) -> list[int]:
    """The rows of the outermost shard that `reflect` or `replicate` puts beyond its end."""
    if ends == "replicate":
        return [0 if first else length - 1] * count
    return [count - n if first else length - 2 - n for n in range(count)]


class Halo:
    """Extends a shard along `dim` by its neighbours' rows.

    `ends` pads the outermost shards: a number, or a mode of `torch.nn.functional.pad`.
    """

    @staticmethod
    def forward(
        place: RingPlace,
        x: torch.Tensor,
        *,
        dim: int,
        before: int,
        after: int,
        ends: float | str = 0,
    ) -> Shifting:
        length = x.size(dim)
        if max(before, after) + (ends == "reflect") > length:
            raise ValueError(f"A shard of {length} rows cannot lend {max(before, after)} of them.")
        parts = [x]
        for count, start, offset in ((before, length - before, 1), (after, 0, -1)):
            if not count:
                continue
            (rows,) = (yield [x.narrow(dim, start, count)], offset)()
            if not 0 <= place.position - offset < place.ranks and ends != "circular":
                if isinstance(ends, str):
                    own = padding_rows(ends, length, count, offset > 0)
                    rows = x.index_select(dim, torch.tensor(own, device=x.device))
                else:
                    rows = torch.full_like(rows, ends)
            parts = [rows, *parts] if offset > 0 else [*parts, rows]
        return torch.cat(parts, dim), ()

    @staticmethod
    def backward(
        place: RingPlace,
        grad: torch.Tensor,
        *,
        dim: int,
        before: int,
        after: int,
        ends: float | str = 0,
    ) -> Shifting:
        length = grad.size(dim) - before - after
        first, total, last = grad.split([before, length, after], dim)
        total = total.clone()
        for borrowed, start, offset in ((first, length - before, -1), (last, 0, 1)):
            if not (count := borrowed.size(dim)):
                continue
            (rows,) = (yield [borrowed], offset)()
            if 0 <= place.position - offset < place.ranks or ends == "circular":
                total.narrow(dim, start, count).add_(rows)
            is_outermost = not 0 <= place.position + offset < place.ranks
            if is_outermost and isinstance(ends, str) and ends != "circular":
                own = padding_rows(ends, length, count, offset < 0)
                total.index_add_(dim, torch.tensor(own, device=grad.device), borrowed)
        return [total]
