"""The one standard to which shards are held.

An element may differ from the unsharded one by its dtype's share of its size, plus 8 times the
unsharded call's own rounding error (1,000 times in float64). Unless the shards already agree to
float32's share, the plan must meet that again when both are run in float64.
"""

import contextlib
import enum
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from hp_explore.errors import TraceError
from hp_explore.graph.program import Value
from hp_explore.inference.steps import RankProgram
from hp_explore.layout import Layout
from hp_explore.targets.check.case import Case
from hp_explore.targets.check.reference import Slot
from hp_explore.targets.common.compare import (
    Difference,
    difference,
    magnitudes,
    tolerance_of,
    typical_of,
    widened,
)
from hp_explore.targets.common.reductions import is_inexact
from hp_explore.targets.common.rounding import narrowest_dtype
from hp_explore.targets.job import Draw, Fault, Outcome
from hp_explore.targets.ranks import Shards

FLOAT32_SHARE = tolerance_of(torch.float32)
# One trial's error may be small by chance, above all in a scalar. They run only while needed.
_MOST_TRIALS = 8
_MOST_UNMEASURED = 1e-6  # Of a tensor's largest element.

Tensors = dict[Slot, torch.Tensor]


class Agreement(enum.Enum):
    WITHIN = enum.auto()
    # Rounding moves the unsharded answer as far, and much further than its dtype's share.
    UNSTABLE = enum.auto()
    BEYOND = enum.auto()


class Held(NamedTuple):
    """A tensor that a pass gave."""

    what: str
    value: Value
    layout: Layout
    shards: Shards


class Comparison:
    """One pass beside the unsharded answer. All but that answer is worked out when first needed."""

    def __init__(self, case: Case, outcome: Outcome, draws: Sequence[Draw]) -> None:
        self.case, self.draws = case, draws
        self.held = dict(_everything(case.rank_program, outcome))
        self.answer = case.reference.answer(draws)
        self._own_errors: dict[Slot, float] = {}
        self._trials = 0

    @classmethod
    def of_local_pass(cls, case: Case) -> "Comparison | None":
        """None if either pass fails, as one that reads a float's bits does in float64."""
        with contextlib.suppress(Fault, TraceError):
            return cls(case, *case.run_locally())
        return None

    def difference(self, slot: Slot, share: float, slack: float = 0.0) -> Difference:
        held, want = self.held[slot], self.answer.tensors[slot]
        return difference(held.shards, held.layout, want, share, slack, self.answer.unset.get(slot))

    def share(self, slot: Slot) -> float:
        dtype = self.answer.tensors[slot].dtype
        return self._share_of(dtype) if is_inexact(dtype) else 0.0

    def agreement(self, slot: Slot, margin: int | None = None) -> tuple[Agreement, Difference]:
        """How the shards stand to the first sentence of the standard, or to another `margin`."""
        share = self.share(slot)
        found = self.difference(slot, share)
        if not found.why:
            return Agreement.WITHIN, found
        while math.isfinite(found.error):
            slack = (margin or self._margin) * self._own_error(slot)
            if share and not self.difference(slot, share, min(slack, self.most_rounding(slot))).why:
                return Agreement.WITHIN, found
            if found.error <= slack:
                return Agreement.UNSTABLE, found
            if not self._measure_once_more():
                break
        return Agreement.BEYOND, found

    def most_rounding(self, slot: Slot) -> float:
        """Past this, a difference is an error or a flipped comparison, and no mere rounding."""
        return self._share_of(self.dtype) * max(self._scale, self.largest(slot))

    def largest(self, slot: Slot) -> float:
        sizes = magnitudes(self.answer.tensors[slot])
        return float(sizes.masked_fill_(sizes >= 1e30, 0).max())

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        """The narrowest that the pass computes in."""
        is_wide = self.case.reference.in_float64
        return torch.float64 if is_wide else narrowest_dtype(self.case.rank_program.program)

    @property
    def is_in_float64(self) -> bool:
        return self.dtype == torch.float64

    @property
    def _margin(self) -> int:
        return 1000 if self.is_in_float64 else 8

    @functools.cached_property
    def again_in_float64(self) -> "Comparison | None":
        """None if the program is in float64 already, or cannot be run in it."""
        if self.is_in_float64 or not self.case.fits_in_float64:
            return None
        self.case.say("running again in float64")
        wide = Comparison.of_local_pass(self.case.in_float64())
        return None if wide and wide.answer.not_replayed and not self.answer.not_replayed else wide

    def _share_of(self, dtype: torch.dtype) -> float:
        # A repeat in float64 may still hold kernels that round to float32.
        return FLOAT32_SHARE if self.case.reference.in_float64 else tolerance_of(dtype)

    def _own_error(self, slot: Slot) -> float:
        measured = self._own_errors.get(slot, 0.0)
        if not self.share(slot):
            return measured
        of_the_terms = self._scale * min(
            torch.finfo(self.dtype).eps, torch.finfo(torch.float32).eps
        )
        if not self.answer.tensors[slot].any():  # `x - x` is 0 however it is rounded.
            return max(measured, of_the_terms)
        if self.is_in_float64:  # `1 + tiny - 1` rounds alike whatever the last places.
            return max(measured, min(of_the_terms, _MOST_UNMEASURED * self.largest(slot)))
        return measured

    def _measure_once_more(self) -> bool:
        """Run the unsharded calls on other last places, and note how far rounding takes them."""
        if self._trials == _MOST_TRIALS or not (self.is_in_float64 or self.again_in_float64):
            return False
        self.case.say("measuring the unsharded call's rounding error")
        places, self._trials = self._trials + self.is_in_float64, self._trials + 1
        reference = self.case.reference.recorded(shrink=places * torch.finfo(self.dtype).eps)
        # Other last places may change a shape that depends on data.
        with contextlib.suppress(TraceError):
            if self.is_in_float64:  # There is nothing more exact, only other roundings.
                exact = self._recorded
            else:
                exact = reference.recorded(in_float64=True).answer(self.draws).tensors
            for slot, rounded in reference.answer(self.draws).tensors.items():
                error = _error_beyond(self.share(slot) / self._margin, rounded, exact[slot])
                self._own_errors[slot] = max(self._own_errors.get(slot, 0.0), error)
        return True

    @functools.cached_property
    def _recorded(self) -> Tensors:
        if self.case.reference.in_float64:
            return self.answer.tensors
        return self.case.reference.recorded().answer(self.draws).tensors

    @functools.cached_property
    def _scale(self) -> float:
        seen = (*self.answer.tensors.values(), *self.case.reference.tensors.values())
        return max((typical_of(t) for t in seen if is_inexact(t.dtype)), default=0.0)


def _error_beyond(share: float, rounded: torch.Tensor, exact: torch.Tensor) -> float:
    """The largest error, less what an element's own size explains: a mask's is huge."""
    if not exact.numel():
        return 0.0
    errors = magnitudes(widened(rounded) - widened(exact)) - share * magnitudes(exact)
    return float(errors.max())


def _everything(rank_program: RankProgram, outcome: Outcome) -> Iterator[tuple[Slot, Held]]:
    outputs = zip(rank_program.program.outputs, rank_program.outputs, outcome.outputs, strict=True)
    for index, (name, local, shards) in enumerate(outputs):
        yield ("output", index), Held(f"output {name}", local.value, local.layout, shards)
    for value, shards in outcome.updates.items():
        last = rank_program.updates[value]
        yield ("update", value), Held(f"the updated {value.name}", last.value, last.layout, shards)
    for value, shards in outcome.gradients.items():
        layout = outcome.gradient_layouts[value]
        yield ("gradient", value), Held(f"the gradient of {value.name}", value, layout, shards)
