"""A rule: what an operator does with each dimension, as data that the one solver reads."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from hp_explore.graph.program import Op, Operand
from hp_explore.layout import REDUCTIONS, Layout, Split
from hp_explore.rules.per_rank import Communication, Extent, LocalCall, extent

ADDITIVE = frozenset({"sum", "avg"})
ORDERED = frozenset({"max", "min"})
ANY_REDUCTION = frozenset(REDUCTIONS)
_LARGEST_AVERAGED = 100


class Product(NamedTuple):
    """A dimension made of sized factors, the slowest first: `(heads, head_dim)`."""

    factors: tuple[tuple[str, int], ...]


class Sections(NamedTuple):
    """A dimension in which each `(start, stop)` of `spans` is one entire copy of `factor`."""

    factor: str
    spans: tuple[tuple[int, int], ...]
    nested: bool = False  # Each span is a `Section` elsewhere, so it may have blocks of its own.


class Section(str):
    """A factor's name, on the tensor that is one span of its `Sections`."""

    start: int

    @classmethod
    def at(cls, factor: object, start: int) -> Section:
        made = cls(factor)
        made.start = start
        return made


# A name is a factor that the dimension shares with others of that name. None is never split.
Dim = str | Product | Sections | None
Dims = tuple[Dim, ...]


class Linear(NamedTuple):
    """`reductions` may stay partial through the call when all of `operands` carry them."""

    operands: frozenset[int]
    reductions: frozenset[str]


class Expansion(NamedTuple):
    """Simpler calls with the same results, used when one of `factors` is split."""

    factors: frozenset[str]
    calls: LocalCall
    because: str


class Implementation(NamedTuple):
    """Another way to run the call, in which one of `factors` is split."""

    name: str
    rule: Rule  # Its own layouts.
    factors: frozenset[str]
    communication: Callable[[Splits], Communication] | None = None
    by_default: bool = False  # Otherwise a plan has to name it.


class Splits(NamedTuple):
    """What the solver chose, for a rule that adapts the local call to it."""

    of: Mapping[str, Split]
    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]
    op: Op

    def result_shape(self, index: int = 0) -> tuple[int | Extent, ...]:
        return tuple(map(extent, self.op.results[index].shape, self.results[index].dims))


def product(*factors: tuple[str, int]) -> Dim:
    sized = tuple(factor for factor in factors if factor[1] != 1)
    return Product(sized) if len(sized) > 1 else sized[0][0] if sized else None


def factors_in(dims: Iterable[Dim]) -> list[str]:
    found: list[str] = []
    for dim in dims:
        if isinstance(dim, str):
            found.append(dim)
        elif isinstance(dim, Product):
            found += [factor for factor, _ in dim.factors]
        elif dim is not None:
            found.append(dim.factor)
    return found


def _indices(operands: Iterable[Any]) -> frozenset[int]:
    return frozenset([operand.index for operand in operands if isinstance(operand, Operand)])


@dataclass(frozen=True, eq=False)
class Rule:
    """The factors of each dimension of one call's tensors, and what may be split or partial.

    A factor may be split if every result has it, or if splitting it leaves a partial reduction.
    """

    op: Op
    operands: tuple[Dims, ...]
    results: tuple[Dims, ...]
    because: str  # Why a split of a free factor needs no communication.
    whole_because: Mapping[str, str] = field(default_factory=dict)  # Factors never split.
    reductions: Mapping[str, str] = field(default_factory=dict)
    averaged: frozenset[str] = frozenset()  # Summed, once `adapt` has weighted each rank's mean.
    linear_in: tuple[Linear, ...] = ()
    addends: frozenset[int] = frozenset()  # Added to the result, so counted once in a sum.
    shape_only: frozenset[int] = frozenset()  # Their values are not read.
    same_gradient: frozenset[int] = frozenset()  # Every rank gets all of it, not a partial sum.
    scratch: frozenset[int] = frozenset()  # Results that only the operator's backward reads.
    generated: frozenset[str] = frozenset()  # In no operand, yet a rank can make its own part.
    aligned: Mapping[str, int] = field(default_factory=dict)  # A shard has a multiple of this.
    # By dimension of the first operand, the size and the stride of windows that it does not pad.
    bare_windows: Mapping[int, tuple[int, int]] = field(default_factory=dict)
    adapt: Callable[[Splits], LocalCall | None] | None = None
    expansion: Expansion | None = None
    implementations: tuple[Implementation, ...] = ()
    accepts: Callable[[Mapping[str, Split]], bool] | None = None  # If only some splits are right.
    rounds_terms: bool = False  # A partial sum passes a cast to a narrower dtype.
    handles_empty: bool = False  # The operator is right on empty shards.
    flops: int = 0  # Of the unsharded call, where it multiplies matrices.
    known: bool = True  # False for the stand-in that gathers everything.

    def whole(self, factors: Iterable[Dim], because: str) -> Rule:
        """Keeps these factors unsharded, as the notation's `whole(k)` does."""
        reasons = dict.fromkeys(factors_in(factors), because)
        return replace(self, whole_because={**reasons, **self.whole_because})

    def reduces(self, factors: Iterable[Dim], reduction: str = "sum") -> Rule:
        added = dict.fromkeys(factors_in(factors), reduction)
        return replace(self, reductions={**self.reductions, **added})

    def linear(self, *together: Any, reductions: frozenset[str] = ADDITIVE) -> Rule:
        """Lets reductions pass when all tensors in `together` carry them. A None is skipped."""
        indices = _indices(together)
        if not reductions or not indices:
            return self
        return replace(self, linear_in=(*self.linear_in, Linear(indices, reductions)))

    def multilinear(self, *operands: Any, plus: Any = None) -> Rule:
        """A sum of products of `operands`, to which `plus` is added."""
        groups = [Linear(each, ADDITIVE) for one in operands if (each := _indices([one, plus]))]
        return replace(self.adding_once(plus), linear_in=(*self.linear_in, *groups))

    def adding_once(self, addend: Any) -> Rule:
        return replace(self, addends=self.addends | _indices([addend])) if addend else self

    def selects(self, *operands: Any, fill: Any = None) -> Rule:
        """Every result element is an element of `operands`, or the number `fill`."""
        passing = ANY_REDUCTION
        if fill is not None:
            passing -= {op for op, fixed in [("sum", [0]), ("prod", [0, 1])] if fill not in fixed}
            # An average is summed before it is divided, and a mask's huge number would overflow.
            passing -= {"avg"} if _LARGEST_AVERAGED < abs(fill) < math.inf else set()
        return self.linear(*operands, reductions=passing)

    def reading_only_shape_of(self, *operands: Any) -> Rule:
        return replace(self, shape_only=self.shape_only | _indices(operands))

    def generating(self, factors: Iterable[Dim]) -> Rule:
        return replace(self, generated=frozenset(factors_in(factors)))

    def adapted(self, adapt: Callable[[Splits], LocalCall | None]) -> Rule:
        return replace(self, adapt=adapt)

    def expanded(self, factors: Iterable[Dim], calls: LocalCall, because: str) -> Rule:
        return replace(self, expansion=Expansion(frozenset(factors_in(factors)), calls, because))

    def offering(self, implementation: Implementation) -> Rule:
        return replace(self, implementations=(*self.implementations, implementation))

    def only_if(self, accepts: Callable[[Mapping[str, Split]], bool]) -> Rule:
        return replace(self, accepts=accepts)

    def with_empty_shards(self) -> Rule:
        return replace(self, handles_empty=True)

    def without_empty_shards(self) -> Rule:
        return replace(self, handles_empty=False)

    def costing(self, flops: int) -> Rule:
        return replace(self, flops=flops)

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """The size of each factor, where it has one."""
        sizes: dict[str, int] = {}
        tensors = self.op.operands + self.op.results
        for tensor, dims in zip(tensors, self.operands + self.results, strict=True):
            for size, dim in zip(tensor.shape, dims, strict=True):
                if isinstance(dim, str):
                    sizes.setdefault(dim, size)
                elif isinstance(dim, Product):
                    sizes.update(dim.factors)
        return sizes

    @functools.cached_property
    def has_sections(self) -> bool:
        return any(
            isinstance(dim, Section) for dims in self.operands + self.results for dim in dims
        )

    @functools.cached_property
    def work(self) -> int:
        """The arithmetic of the unsharded call, at least a step for each element."""
        return max(self.flops, *[tensor.numel for tensor in self.op.operands + self.op.results], 1)

    @functools.cached_property
    def splittable(self) -> tuple[str, ...]:
        read = dict.fromkeys(factors_in(sum(self.operands, ())) + sorted(self.generated))
        reaching = set(read)
        for index, dims in enumerate(self.results):
            # An empty vector beside other results is torch's way to return nothing there.
            is_nothing = index and dims == (None,) and self.op.results[index].shape == (0,)
            if not is_nothing and index not in self.scratch:
                reaching.intersection_update(factors_in(dims))
        allowed = reaching.union(self.reductions).difference(self.whole_because)
        return tuple(filter(allowed.__contains__, read))


def gather_everything(op: Op, because: str = "has no rule") -> Rule:
    """The stand-in for an operator without a rule: each rank makes the unsharded call.

    `because` follows the operator's name in a sentence.
    """
    operands = tuple((None,) * operand.ndim for operand in op.operands)
    results = tuple((None,) * result.ndim for result in op.results)
    return Rule(op, operands, results, because, known=False)
