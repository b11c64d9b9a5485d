"""The one tolerance that shards are held to.

An element may differ from the unsharded one by its dtype's relative tolerance, plus 8 times the
unsharded call's own rounding error (1,000 times in float64). Unless the shards already meet
float32's relative tolerance, the plan must pass again when both are run in float64.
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
from hp_explore.targets.check.reference import TensorKey
from hp_explore.targets.check.setup import RunSetup
from hp_explore.targets.common import compare
from hp_explore.targets.common.compare import Difference, magnitudes, tolerance_of, typical, widened
from hp_explore.targets.common.reductions import is_inexact
from hp_explore.targets.common.rounding import narrowest_dtype
from hp_explore.targets.job import Draw, Fault, Outcome
from hp_explore.targets.ranks import Shards

FLOAT32_RTOL = tolerance_of(torch.float32)
# One trial's error may be small by chance, above all in a scalar. They run only while needed.
_MOST_TRIALS = 8
_MOST_UNMEASURED = 1e-6  # Of a tensor's largest element.

Tensors = dict[TensorKey, torch.Tensor]


class Agreement(enum.Enum):
    WITHIN = enum.auto()
    # Rounding alone changes the unsharded answer as much, far beyond its dtype's tolerance.
    UNSTABLE = enum.auto()
    BEYOND = enum.auto()


class RunTensor(NamedTuple):
    """An output, an updated source or a gradient, as a pass gave it."""

    what: str
    value: Value
    layout: Layout
    shards: Shards


class Comparison:
    """One pass beside the unsharded answer. Further runs are made only when first needed."""

    def __init__(self, setup: RunSetup, outcome: Outcome, draws: Sequence[Draw]) -> None:
        self.setup, self.draws = setup, draws
        self.held = dict(_compared_tensors(setup.rank_program, outcome))
        self.answer = setup.reference.answer(draws)
        self._own_errors: dict[TensorKey, float] = {}
        self._trials = 0

    @classmethod
    def of_local_pass(cls, setup: RunSetup) -> "Comparison | None":
        """Compare a new local pass. None if it fails, as some operators do in float64."""
        with contextlib.suppress(Fault, TraceError):
            return cls(setup, *setup.run_locally())
        return None

    def difference(self, key: TensorKey, rtol: float, slack: float = 0.0) -> Difference:
        held, want = self.held[key], self.answer.tensors[key]
        unset = self.answer.unset.get(key)
        return compare.difference(held.shards, held.layout, want, rtol, slack, unset)

    def rtol(self, key: TensorKey) -> float:
        dtype = self.answer.tensors[key].dtype
        return self._rtol_of(dtype) if is_inexact(dtype) else 0.0

    def agreement(self, key: TensorKey, margin: int | None = None) -> tuple[Agreement, Difference]:
        """Whether a tensor is within the tolerance. `margin` replaces the factor of 8 or 1,000."""
        rtol = self.rtol(key)
        found = self.difference(key, rtol)
        if not found.why:
            return Agreement.WITHIN, found
        while math.isfinite(found.error):
            slack = (margin or self._margin) * self._own_error(key)
            if rtol and not self.difference(key, rtol, min(slack, self.most_rounding(key))).why:
                return Agreement.WITHIN, found
            if found.error <= slack:
                return Agreement.UNSTABLE, found
            if not self._measure_once_more():
                break
        return Agreement.BEYOND, found

    def most_rounding(self, key: TensorKey) -> float:
        """The largest difference that can be rounding, and not an error or a flipped comparison."""
        return self._rtol_of(self.dtype) * max(self._scale, self.largest(key))

    def largest(self, key: TensorKey) -> float:
        sizes = magnitudes(self.answer.tensors[key])
        return float(sizes.masked_fill_(sizes >= 1e30, 0).max())

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        """The narrowest dtype that the pass computes in."""
        is_wide = self.setup.reference.in_float64
        return torch.float64 if is_wide else narrowest_dtype(self.setup.rank_program.program)

    @property
    def is_in_float64(self) -> bool:
        return self.dtype == torch.float64

    @property
    def _margin(self) -> int:
        return 1000 if self.is_in_float64 else 8

    @functools.cached_property
    def again_in_float64(self) -> "Comparison | None":
        """This comparison repeated in float64. None if it is so already, or cannot be."""
        if self.is_in_float64 or not self.setup.reference.fits_in_float64:
            return None
        self.setup.report("running again in float64")
        wide = Comparison.of_local_pass(self.setup.in_float64())
        return None if wide and wide.answer.not_replayed and not self.answer.not_replayed else wide

    def _rtol_of(self, dtype: torch.dtype) -> float:
        # A repeat in float64 may still hold kernels that round to float32.
        return FLOAT32_RTOL if self.setup.reference.in_float64 else tolerance_of(dtype)

    def _own_error(self, key: TensorKey) -> float:
        measured = self._own_errors.get(key, 0.0)
        if not self.rtol(key):
            return measured
        eps = min(torch.finfo(self.dtype).eps, torch.finfo(torch.float32).eps)
        of_the_terms = self._scale * eps
        if not self.answer.tensors[key].any():  # `x - x` is 0 however it is rounded.
            return max(measured, of_the_terms)
        if self.is_in_float64:  # `1 + tiny - 1` rounds alike however it is perturbed.
            return max(measured, min(of_the_terms, _MOST_UNMEASURED * self.largest(key)))
        return measured

    def _measure_once_more(self) -> bool:
        """Run the unsharded calls on inputs perturbed by some ULPs, and note their error."""
        if self._trials == _MOST_TRIALS or not (self.is_in_float64 or self.again_in_float64):
            return False
        self.setup.report("measuring the unsharded call's rounding error")
        ulps, self._trials = self._trials + self.is_in_float64, self._trials + 1
        reference = self.setup.reference.recorded(shrink=ulps * torch.finfo(self.dtype).eps)
        # A perturbation may change a shape that depends on data.
        with contextlib.suppress(TraceError):
            if self.is_in_float64:  # There is nothing more exact, only other roundings.
                exact = self._recorded
            else:
                exact = reference.recorded(in_float64=True).answer(self.draws).tensors
            for key, rounded in reference.answer(self.draws).tensors.items():
                error = _error_beyond(self.rtol(key) / self._margin, rounded, exact[key])
                self._own_errors[key] = max(self._own_errors.get(key, 0.0), error)
        return True

    @functools.cached_property
    def _recorded(self) -> Tensors:
        if self.setup.reference.in_float64:
            return self.answer.tensors
        return self.setup.reference.recorded().answer(self.draws).tensors

    @functools.cached_property
    def _scale(self) -> float:
        seen = (*self.answer.tensors.values(), *self.setup.reference.tensors.values())
        return max((typical(t) for t in seen if is_inexact(t.dtype)), default=0.0)


def _error_beyond(rtol: float, rounded: torch.Tensor, exact: torch.Tensor) -> float:
    """The largest error, less what an element's own size explains: a mask's is huge."""
    if not exact.numel():
        return 0.0
    errors = magnitudes(widened(rounded) - widened(exact)) - rtol * magnitudes(exact)
    return float(errors.max())


def _compared_tensors(
    rank_program: RankProgram, outcome: Outcome
) -> Iterator[tuple[TensorKey, RunTensor]]:
    outputs = zip(rank_program.program.outputs, rank_program.outputs, outcome.outputs, strict=True)
    for index, (name, local, shards) in enumerate(outputs):
        yield ("output", index), RunTensor(f"output {name}", local.value, local.layout, shards)
    for value, shards in outcome.updates.items():
        last = rank_program.updates[value]
        what = f"the updated {value.name}"
        yield ("update", value), RunTensor(what, last.value, last.layout, shards)
    for value, shards in outcome.gradients.items():
        layout = outcome.gradient_layouts[value]
        yield ("gradient", value), RunTensor(f"the gradient of {value.name}", value, layout, shards)
