"""A strategy is one way to run a call: which factors are split, and which reductions pass."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from hp_explore.graph.program import TensorType
from hp_explore.inference.solver.projection import compose, nested_edges, project
from hp_explore.layout import Axis, Layout, Mesh, Split
from hp_explore.layout.layout import Partials
from hp_explore.layout.split import axes_of, is_even, piece_lengths
from hp_explore.rules.per_rank import Extent
from hp_explore.rules.rule import ADDITIVE, ORDERED, Dims, Linear, Rule

Passes = Mapping[Axis, tuple[str, Linear]]

_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


@dataclass(frozen=True, eq=False)
class Strategy:
    rule: Rule
    splits: Mapping[str, Split]
    passes: Passes
    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]

    @functools.cached_property
    def split_axes(self) -> tuple[Axis, ...]:
        return axes_of(itertools.chain(*self.splits.values()))

    @functools.cached_property
    def passed(self) -> Partials:
        return tuple([(axis, reduction) for axis, (reduction, _) in self.passes.items()])

    @functools.cached_property
    def idle(self) -> tuple[Extent, ...]:
        """The factors of which some rank holds nothing, if the operator might mind."""
        if self.rule.handles_empty:
            return ()
        sizes = self.rule.sizes
        empty = [name for name, split in self.splits.items() if leaves_empty(sizes[name], split)]
        return tuple(Extent(sizes[name], self.splits[name]) for name in empty)


def can_be_partial(reduction: str, dtype: torch.dtype) -> bool:
    if dtype in _WIDE_UNSIGNED or (dtype.is_floating_point and dtype.itemsize == 1):
        return False  # torch has no arithmetic for these.
    if reduction in ("max", "min"):
        return not dtype.is_complex
    if reduction == "avg":
        return dtype.is_floating_point or dtype.is_complex
    return dtype != torch.bool


def may_pass(rule: Rule, reduction: str, group: Linear) -> bool:
    """Whether the mathematics, the dtypes and the gradient all let `reduction` through."""
    op = rule.op
    if reduction not in group.reductions:
        return False
    # Only a selection's derivative does not depend on the values that are still to be combined.
    selects = group.reductions >= {"avg", "max", "min"}
    differentiable = any(result.requires_grad for result in op.results)
    if differentiable and reduction not in ADDITIVE and not selects:
        return False
    for index in group.operands:
        for result in op.results:
            source = result.dtype if rule.rounds_terms else op.operands[index].dtype
            if not _survives_cast(reduction, source, result.dtype):
                return False
    return True


@functools.cache
def _survives_cast(reduction: str, source: torch.dtype, target: torch.dtype) -> bool:
    if not can_be_partial(reduction, source) or not can_be_partial(reduction, target):
        return False
    if source == target:
        return True
    if not all(dtype.is_floating_point or dtype.is_complex for dtype in (source, target)):
        return False  # Integers wrap around or are rounded.
    if reduction in ORDERED:
        return True  # Rounding keeps the order.
    if reduction in ADDITIVE:
        source, target = source.to_real(), target.to_real()
    # Rounding terms that cancel could lose all that is left of their sum.
    return torch.promote_types(source, target) == target


def leaves_empty(size: int, split: Split) -> bool:
    return 0 in (piece_lengths(size, split) or ())


def may_reduce(rule: Rule, factor: str, split: Split) -> bool:
    reduction = rule.reductions[factor]
    for result in rule.op.results:
        # Which rank's element won, and how many tied, is not known when backward needs it.
        if result.requires_grad and reduction != "sum":
            return False
        if not can_be_partial(reduction, result.dtype):
            return False
    return not rule.addends or rule.handles_empty or not leaves_empty(rule.sizes[factor], split)


def is_aligned(rule: Rule, factor: str, split: Split) -> bool:
    step = rule.aligned.get(factor)
    return not step or not any(n % step for n in piece_lengths(rule.sizes[factor], split) or ())


def factor_splits(dims: Dims, tensor: TensorType, layout: Layout) -> dict[str, Split]:
    """How `layout` splits the factors of a tensor."""
    found: dict[str, Split] = {}
    for dim, size, split in zip(dims, tensor.shape, layout.dims, strict=True):
        if split:
            found |= project(dim, size, split)
    return found


def realise(
    rule: Rule,
    mesh: Mesh,
    splits: Mapping[str, Split],
    passes: Passes,
    like: Sequence[Layout],
    wanted: Sequence[Layout | None] = (),
) -> Strategy | None:
    """The layouts that follow from these splits and passes, or None if they cannot be had.

    `like` are the operands' present layouts, and `wanted` the results'. They decide only what is
    otherwise open.
    """
    used = [*axes_of(itertools.chain(*splits.values())), *passes]
    if len({axis.name for axis in used}) < len(used) and any(
        one.overlaps(other) for one, other in itertools.combinations(used, 2)
    ):
        return None
    if rule.aligned and not all(is_aligned(rule, *each) for each in splits.items()):
        return None
    if rule.accepts and splits and not rule.accepts(splits):
        return None
    reduced = [factor for factor in splits if factor in rule.reductions]
    if not all(may_reduce(rule, factor, splits[factor]) for factor in reduced):
        return None
    left = tuple((a, rule.reductions[f]) for f in reduced for a in axes_of(splits[f]) if a.size > 1)
    passed = tuple((axis, reduction) for axis, (reduction, _) in passes.items())
    kinds = {reduction for _, reduction in left + passed}
    # Unlike reductions keep their order only when one selection carries them all.
    one_selection = not left and len({group for _, group in passes.values()}) == 1
    if len(kinds) > 1 and kinds != ADDITIVE and not one_selection:
        return None

    op, layouts = rule.op, []
    edges = _edges_of(rule, splits, [*like, *wanted]) if rule.has_sections else ()
    for index, (dims, tensor) in enumerate(
        zip(rule.operands + rule.results, op.operands + op.results, strict=True)
    ):
        held = like[index] if index < len(like) else None
        tensor_splits = [
            compose(dim, size, splits, held.dims[position] if held else (), edges)
            for position, (dim, size) in enumerate(zip(dims, tensor.shape, strict=True))
        ]
        if None in tensor_splits:
            return None
        if held is None:
            partials = passed + left
        elif index in rule.shape_only:
            if not any(dims):
                layouts.append(held)
                continue
            partials = tuple(p for p in held.partials if not any(map(p[0].overlaps, used)))
        else:
            partials = tuple(p for p in passed if index in passes[p[0]][1].operands)
            partials += left if index in rule.addends else ()
        layouts.append(Layout(mesh, tuple(split or () for split in tensor_splits), partials))
    return Strategy(rule, splits, passes, tuple(layouts[: len(like)]), tuple(layouts[len(like) :]))


def _edges_of(
    rule: Rule, splits: Mapping[str, Split], layouts: Sequence[Layout | None]
) -> set[int]:
    tensors = zip(
        rule.operands + rule.results, rule.op.operands + rule.op.results, layouts, strict=False
    )
    return {
        edge
        for dims, tensor, layout in tensors
        for each in zip(dims, tensor.shape, layout.dims if layout else (), strict=False)
        for edge in nested_edges(*each, splits)
    }


def producing(rule: Rule, result: int, layout: Layout, like: Sequence[Layout]) -> Strategy | None:
    """The strategy whose result has as much of `layout`'s splits as the rule can give it."""
    wanted = factor_splits(rule.results[result], rule.op.results[result], layout)
    splits = {factor: split for factor, split in wanted.items() if factor in rule.splittable}
    return realise(rule, layout.mesh, splits, {}, like, [*[None] * result, layout])


def evenly(rule: Rule, factor: str, split: Split) -> bool:
    """Whether `split` divides `factor` into equal pieces wherever the factor stands."""
    tensors = zip(rule.operands + rule.results, rule.op.operands + rule.op.results, strict=True)
    sizes = [
        n for dims, t in tensors for dim, n in zip(dims, t.shape, strict=True) if dim == factor
    ]
    return all(is_even(size, split) for size in sizes or [rule.sizes.get(factor, 1)])
