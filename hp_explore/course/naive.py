"""Hand-written per-rank code, run as it is, beside the unsharded answer."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hp_explore.course.pictures import Picture
from hp_explore.errors import LayoutError, RunError
from hp_explore.layout import Layout, Mesh
from hp_explore.targets.common.compare import difference, tolerance_of, widened
from hp_explore.targets.common.shards import shard_tensor
from hp_explore.targets.ranks import Shards, local_shapes
from hp_explore.views.cell import framed
from hp_explore.views.html import svg
from hp_explore.views.html.markup import tag
from hp_explore.views.layout.layout_summary import layout_html
from hp_explore.views.layout.shards import MOST_RANKS, values_html, values_svgs
from hp_explore.views.program.verdict import OUTCOME_MARKS

# For each outcome, a word for the repr and a sentence for the screen.
_VERDICTS = {
    "matches": ("ok", "this is the unsharded result"),
    "wrong": ("WRONG", "this is not the unsharded result"),
    "not checked": ("not checked", "this is NaN or infinite, like the unsharded result"),
}


class Attempt:
    """What naive code gave. It shows the ranks' numbers as a cell's result, wrong ones marked."""

    def __init__(self, layout: Layout, shards: Shards, truth: torch.Tensor) -> None:
        self._layout, self._shards, self._truth = layout, shards, truth
        is_wrong = bool(difference(shards, layout, truth, tolerance_of(truth.dtype)).why)
        finite = widened(truth).isfinite()
        is_hidden = not finite.all() and not widened(truth)[finite].any()  # As in a run.
        self._outcome = "wrong" if is_wrong else "not checked" if is_hidden else "matches"
        self.ok: bool = self._outcome == "matches"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as an SVG file."""
        figures = values_svgs(self._layout, tuple(self._truth.shape), self._shards, self._truth)
        drawn = svg.stack(*(svg.captioned(one, title) for title, one in figures.items()), label="")
        title = f"Read as {self._layout}, {_VERDICTS[self._outcome][1]}."
        Picture(svg.captioned(drawn, title)).save(path)

    def _repr_html_(self) -> str:
        mark, tone = OUTCOME_MARKS[self._outcome]
        words = "Read as ", layout_html(self._layout), f", {_VERDICTS[self._outcome][1]}."
        line = tag("p", tag("b", mark), tag("span", words))
        numbers = values_html(self._layout, tuple(self._truth.shape), self._shards, self._truth)
        head = tag("div", line, cls=f"hpx-verdict {tone}")
        return framed((head, tag("div", numbers, style="zoom:1.25;margin-top:6px")), "steps")

    def __repr__(self) -> str:
        return f"<Attempt {_VERDICTS[self._outcome][0]} as {self._layout}>"


def naive(
    fn: Callable[..., torch.Tensor],
    args: Sequence[torch.Tensor],
    mesh: Mesh,
    layouts: Sequence[Any],
    result: Any,
) -> Attempt:
    """Call `fn` on each rank's shards of `args`, and read what it gives in the layout `result`.

    Nothing is inferred or adapted. `fn` on the unsharded `args` is the right answer.
    """
    if len(args) != len(layouts):
        raise LayoutError(f"Give a layout for each of the {len(args)} tensors, not {len(layouts)}.")
    if mesh.size > MOST_RANKS:
        raise RunError(f"naive shows at most {MOST_RANKS} ranks, and {mesh} has {mesh.size}.")
    claimed, generator, sharded = mesh.layout(result), torch.Generator().manual_seed(0), []
    for tensor, layout in zip(args, map(mesh.layout, layouts), strict=True):
        layout.check(tensor.shape)
        sharded.append(shard_tensor(tensor, layout, range(mesh.size), generator))

    def call(tensors: Sequence[Any]) -> torch.Tensor:
        pairs = zip(tensors, args, strict=True)
        with torch.random.fork_rng(devices=[]):
            made = fn(*(own.detach().clone().requires_grad_(t.requires_grad) for own, t in pairs))
        if not isinstance(made, torch.Tensor):
            raise RunError(f"naive needs a function that gives one tensor, not {made!r:.60}.")
        return made.detach()

    truth = call([tensor.cpu() for tensor in args])
    claimed.check(truth.shape)
    shards = [call(tensors) for tensors in zip(*sharded, strict=True)]
    promised = local_shapes(claimed, tuple(truth.shape))
    for rank, shard, shape in zip(mesh.ranks, shards, promised, strict=True):
        if shard.shape != shape:
            raise RunError(
                f"Rank {rank} made a tensor of shape {list(shard.shape)}, but its part of "
                f"{list(truth.shape)} as {claimed} has shape {list(shape)}."
            )
    return Attempt(claimed, list(shards), truth)
