"""The numbers on each rank, as SVG."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from markupsafe import Markup

from hp_explore.layout import Layout, Mesh
from hp_explore.targets.common.compare import magnitudes, tolerance_of, typical, widened
from hp_explore.targets.common.shards import assemble
from hp_explore.targets.ranks import boxes, take
from hp_explore.views.html import svg
from hp_explore.views.html.markup import Child, tag
from hp_explore.views.html.palette import NEUTRAL, WRONG, device_colour
from hp_explore.views.html.words import number_text
from hp_explore.views.layout.devices import sample

MOST_RANKS = 16
_ROW = 16


def numbers_svg(
    tensor: Any, *, colour: str = NEUTRAL, wrong: Any = None, columns: int = 8
) -> Markup:
    """A tensor's elements, a row per index of all but its last dimension; a sample of a large one.

    `wrong` is a boolean tensor of the same shape that marks elements.
    """
    if tensor is None or tensor.numel() == 0:
        return svg.placeholder("none" if tensor is None else f"empty {list(tensor.shape)}")
    *leading, length = tensor.shape or (1,)
    rows, kept = sample(math.prod(leading), 12, head=6), sample(length, columns, head=columns - 2)

    def shown(full: Any) -> Any:
        flat = full.detach().reshape(-1, length)
        return flat[[row or 0 for row in rows]][:, [column or 0 for column in kept]].tolist()

    numbers = [list(map(number_text, row)) for row in shown(tensor)]
    marked = None if wrong is None else shown(wrong)
    step = max(svg.text_width(number) for row in numbers for number in row) + 7
    width, height = step * len(kept) + 4, _ROW * len(rows) + 4
    marks: list[Child] = [
        svg.box(0.5, 0.5, width, height, colour, fill_opacity=0.16, stroke=colour, rx=3)
    ]
    for (y, row), (x, column) in itertools.product(enumerate(rows), enumerate(kept)):
        left, top = 2 + x * step, 2.5 + y * _ROW
        if row is None or column is None:
            marks.append(
                svg.text(left + step / 2, top + 8, "⋮" if row is None else "⋯", opacity=0.6)
            )
            continue
        if marked and marked[y][x]:
            marks.append(
                svg.box(
                    left + 1,
                    top + 1,
                    step - 1,
                    _ROW - 2,
                    WRONG,
                    fill_opacity=0.2,
                    stroke=WRONG,
                    rx=2,
                    cls="hpx-wrong",
                )
            )
        marks.append(svg.text(left + step - 3, top + 8, numbers[y][x], "end"))
        if x == 0 and len(leading) > 1 and row and row % leading[-1] == 0:
            marks.append(svg.lines(f"M1 {top}h{width - 1:.1f}", 0.4, stroke_dasharray="2 2"))
    return svg.picture(width + 1, height + 1, marks, label=f"Values of shape {list(tensor.shape)}")


def shards_svg(
    mesh: Mesh,
    shards: Mapping[int, Any],
    *,
    wrong: Mapping[int, Any] | None = None,
    width: int = 760,
) -> Markup:
    """What each rank holds, arranged like the mesh where that fits `width`. Keys are ranks."""
    places = range(min(mesh.size, MOST_RANKS))
    tiles = [_tile(mesh, place, shards, wrong or {}) for place in places]
    wide, tall = (max(sizes) + 10 for sizes in zip(*map(svg.size_of, tiles), strict=True))
    per_row = _per_row(list(mesh.shape.values())[-1], len(tiles), int(width + 10) // wide)
    marks: list[Child] = [
        svg.placed(n % per_row * wide, n // per_row * tall, tile) for n, tile in enumerate(tiles)
    ]
    height = -(-len(tiles) // per_row) * tall - 8
    if mesh.size > MOST_RANKS:
        marks.append(
            svg.text(0, height + 10, f"and {mesh.size - MOST_RANKS:,} more ranks", "start")
        )
        height += 20
    return svg.picture(per_row * wide - 8, height, marks, label="The values on each rank")


def values_html(
    layout: Layout, shape: tuple[int, ...], shards: Sequence[Any], truth: Any = None
) -> Markup:
    figures = values_svgs(layout, shape, shards, truth).items()
    drawn = [tag("figure", tag("figcaption", caption), one) for caption, one in figures]
    return tag("div", drawn, cls="hpx-numbers")


def values_svgs(
    layout: Layout, shape: tuple[int, ...], shards: Sequence[Any], truth: Any = None
) -> dict[str, Markup]:
    """Each rank's numbers, and the tensor assembled from them, marked where `truth` differs."""
    mesh, full = layout.mesh, assemble(list(shards), layout, shape)
    held = dict(zip(mesh.ranks, shards, strict=True))
    off = None if truth is None else _differs(full, truth)
    is_wrong = off is not None and bool(off.any())
    wrong = {
        rank: _differs(shard, take(truth, box))
        for (rank, shard), box in zip(held.items(), boxes(layout, shape), strict=True)
        if truth is not None and shard is not None and not layout.partials
    }
    figures = {
        "on each rank": shards_svg(mesh, held, wrong=wrong, width=900),
        "reduced over the ranks" if layout.partials else "put together": numbers_svg(
            full, wrong=off, columns=16
        ),
    }
    return figures | ({"unsharded": numbers_svg(truth, columns=16)} if is_wrong else {})


def _differs(got: Any, want: Any) -> Any:
    share = tolerance_of(want.dtype)
    floor = share * typical(magnitudes(want))
    return ~widened(got.cpu()).isclose(widened(want), rtol=share, atol=floor, equal_nan=True)


def _per_row(last_axis: int, tiles: int, fitting: int) -> int:
    row = min(last_axis if last_axis > 1 else tiles, tiles)
    divisors = [n for n in range(2, row + 1) if row % n == 0 and n <= fitting]
    return max(divisors, default=max(1, min(fitting, row)))


def _tile(mesh: Mesh, place: int, shards: Mapping[int, Any], wrong: Mapping[int, Any]) -> Markup:
    rank, chip = mesh.ranks[place], svg.chip_width(mesh, [place])
    numbers = numbers_svg(
        shards.get(rank), colour=device_colour(mesh, place), wrong=wrong.get(rank)
    )
    width, height = svg.size_of(numbers)
    marks = svg.chip(mesh, place, 0, 0, chip), svg.placed(chip + 3, 0, numbers)
    tile = tag("g", marks, data_on=f"1:{mesh.size}:{place}")
    return svg.picture(width + chip + 3, height, tile, label=f"Rank {rank}")
