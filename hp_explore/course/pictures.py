"""Pictures for a notebook and for slides."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from markupsafe import Markup

from hp_explore.errors import LayoutError
from hp_explore.layout import Layout, Mesh
from hp_explore.plan.writing import write_file
from hp_explore.sharded import Sharded, rank_program_of
from hp_explore.targets import Run
from hp_explore.targets.common.shards import shard_tensor
from hp_explore.views.cell import framed
from hp_explore.views.html import svg
from hp_explore.views.html.markup import tag
from hp_explore.views.layout.mesh import mesh_svg
from hp_explore.views.layout.shards import MOST_RANKS, numbers_svg, shards_svg
from hp_explore.views.layout.tensor_map import tensor_map_svg
from hp_explore.views.program.index import ProgramIndex
from hp_explore.views.program.tensors import tensors_around

_ON_SCREEN = 1.25  # Larger than in the explorer, for the back of the room.


class Picture:
    """An SVG picture that shows as a cell's result, and can be saved."""

    def __init__(self, drawing: Markup) -> None:
        self._drawing = drawing

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as an SVG file, on white so that it shows on any slide."""
        if Path(path).suffix.lower() not in ("", ".svg"):
            warnings.warn(f"A picture is SVG, so {path} should end in .svg.", stacklevel=2)
        write_file(path, str(svg.on_white(self._drawing)))

    def _repr_html_(self) -> str:
        body = tag("div", self._drawing, cls="hpx-map", style=f"zoom:{_ON_SCREEN}")
        return framed(body, "cards")


def picture(
    subject: Mesh | Layout | Sharded | Run, of: Sequence[int] | torch.Tensor | str | None = None
) -> Picture:
    """Draw a mesh; a layout, of a shape or a tensor; a plan's tensors; or a value of a run."""
    if isinstance(subject, Mesh):
        return Picture(mesh_svg(subject, across=True))
    if isinstance(subject, Layout) and not isinstance(of, str):
        return Picture(_layout(subject, of))
    if isinstance(subject, Sharded):
        index = ProgramIndex(rank_program_of(subject))
        before, after = tensors_around(index, index.program.root)
        maps = [
            svg.captioned(tensor_map_svg(t.layout, t.shape, on=t.on), t.name, str(t.layout))
            for t in (*before, *after)
        ]
        return Picture(svg.stack(*maps, label=index.program.name))
    if isinstance(subject, Run) and (of is None or isinstance(of, str)):
        layout = subject.layout(of or 0)
        held = dict(zip(layout.mesh.ranks, subject.fetch(of or 0), strict=True))
        return Picture(svg.captioned(shards_svg(layout.mesh, held), f"{of or 'result'} {layout}"))
    raise LayoutError(
        "picture takes a mesh, a layout with a shape or a tensor, a Sharded, or a run with a "
        f"value's name; not a {type(subject).__name__} with {type(of).__name__}."
    )


def _layout(layout: Layout, of: Sequence[int] | torch.Tensor | None) -> Markup:
    shape = None if of is None else tuple(getattr(of, "shape", of))
    if shape is not None:
        layout.check(shape)
    drawn = svg.captioned(tensor_map_svg(layout, shape), str(layout))
    if not isinstance(of, torch.Tensor):
        return drawn
    mesh = layout.mesh
    places = range(min(mesh.size, MOST_RANKS))
    shards = shard_tensor(of, layout, places, torch.Generator().manual_seed(0))
    on_ranks = shards_svg(mesh, dict(zip(mesh.ranks, shards, strict=True)), width=420)
    unsharded = svg.captioned(numbers_svg(of), "the tensor")
    return svg.stack(unsharded, drawn, svg.captioned(on_ranks, "on each rank"), label=str(layout))
