"""Whether a target's pass matches the unsharded answer, is wrong, or could not be checked."""

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

from hp_explore.display import listed
from hp_explore.graph.program import Call, Program
from hp_explore.graph.walk import preorder
from hp_explore.rules.registry import users_rule
from hp_explore.targets.check.reference import TensorKey
from hp_explore.targets.check.setup import RunSetup
from hp_explore.targets.check.tolerance import FLOAT32_RTOL, Agreement, Comparison, RunTensor
from hp_explore.targets.common import compare
from hp_explore.targets.common.compare import Difference, widened
from hp_explore.targets.common.reductions import is_inexact
from hp_explore.targets.common.shards import assemble
from hp_explore.targets.job import Draw, Mismatch, Outcome

_NAMES_IN_A_SENTENCE = 3
_MARGIN_OFF_LOCAL = 3
_SLIGHT = 0.5  # Of a tensor's largest element.
_ALL_NAN = "the unsharded values are NaN or infinite, which would hide any error"
_UNSET = "uninitialised memory has no values to compare, only a shape and a dtype"
_FLIPS = (
    "rounding alone changes the unsharded answer by as much as the shards differ, as at a tie or "
    "a threshold. Try other inputs"
)
_ONLY_IN_FLOAT64 = (
    "the shards agree in float64, but not in the model's own dtypes. Rounding may have flipped a "
    "tie or a threshold, or a sharded call loses precision. Try other inputs or a wider dtype"
)
_FURTHER_THAN_LOCAL = (
    "the plan agrees in float64, but this target's error is much larger than the local one's. "
    "Check it with a model that is all in float32"
)
_NO_ROOM = "that would not fit in memory_limit"
_NO_FLOAT64 = "the shards differ slightly, and only a run in float64 could tell if that is rounding"


@dataclass
class Verdict:
    max_error: float = math.nan  # Of the tensors that were compared.
    mismatch: Mismatch | None = None
    in_backward: bool = False  # Whether the forward pass is right and a gradient wrong.
    matching: int = 0  # Tensors.
    unchecked: dict[str, list[str]] = field(default_factory=dict)  # The tensors, by reason.
    differs: bool = False  # Whether some tensor is off, be it wrong or undecided.
    notes: list[str] = field(default_factory=list)
    microbatches: int = 1  # In how many the step was run and compared too.

    @property
    def outcome(self) -> Literal["matches", "wrong", "not checked"]:
        if self.mismatch:
            return "wrong"
        return "matches" if self.matching and not self.unchecked else "not checked"

    @property
    def why_unchecked(self) -> str:
        sentences = [
            f"{_listed(names)} could not be checked: {why}."
            for why, names in self.unchecked.items()
        ]
        if not sentences:
            return "Nothing could be checked: the program gives no tensor and writes to none."
        if self.matching:
            others = "tensor matches" if self.matching == 1 else f"{self.matching:,} tensors match"
            sentences.append(f"The other {others}.")
        return " ".join(sentences)


def judge(setup: RunSetup, outcome: Outcome, draws: Sequence[Draw], is_local: bool) -> Verdict:
    """Compare `outcome` with the unsharded answer. `is_local` says that `local` gave it."""
    return _Judge(Comparison(setup, outcome, draws), is_local).verdict()


class _Judge:
    def __init__(self, comparison: Comparison, is_local: bool) -> None:
        self.comparison, self.answer, self.is_local = comparison, comparison.answer, is_local
        self.setup, self.program = comparison.setup, comparison.setup.rank_program.program
        self.found = Verdict()
        self.remarks: dict[str, list[str]] = collections.defaultdict(list)

    def verdict(self) -> Verdict:
        verdict = self.found
        for key, held in self.comparison.held.items():
            if self.answer.not_replayed and _is_random(self.program, key, held):
                self._without_values(key, held)
            else:
                self._with_values(key, held)
        if not self.comparison.held and self.is_local:  # As of `torch.equal`, a Python value.
            verdict.matching = sum(not call.results for call in self.program.calls)
            verdict.max_error = 0.0 if verdict.matching else math.nan
        if not verdict.mismatch:
            verdict.notes += [f"{_listed(names)}: {text}." for text, names in self.remarks.items()]
        if self.comparison.draws and not self.answer.not_replayed:
            verdict.notes += _notes_on_draws(self.answer.adopted)
        return verdict

    def _without_values(self, key: TensorKey, held: RunTensor) -> None:
        if (found := _among_replicas(held, self.answer.tensors[key])).why:
            self._count(found.error)
            self._wrong(key, found)
        else:
            why = f"{self.answer.not_replayed}. Shapes are right, and replicas are equal"
            self._unchecked(key, why)

    def _with_values(self, key: TensorKey, held: RunTensor) -> None:
        found = self.comparison.difference(key, min(self.comparison.rtol(key), FLOAT32_RTOL))
        hidden = self._hidden(key)
        if found.why or not hidden:
            self._count(found.error)
        if found.why and (self.found.mismatch or not math.isfinite(found.error)):
            self._wrong(key, found)
        elif found.why and not self._is_rounding(key):
            self.found.differs = True
        elif hidden:
            self._unchecked(key, hidden)
        else:
            self.found.matching += 1

    def _is_rounding(self, key: TensorKey) -> bool:
        """Whether a tensor that differs is within the tolerance. If not, the verdict records it."""
        if wide := self.comparison.again_in_float64:
            return self._given_float64(key, wide)
        own, found = self.comparison.agreement(key)
        if own is Agreement.UNSTABLE:
            return self._unchecked(key, _FLIPS)
        if not self.comparison.is_in_float64:
            return self._without_float64(key, found)
        if own is Agreement.BEYOND:
            return self._wrong(key, found)
        return self._remark(key, "off by no more than the unsharded call's own rounding")

    def _given_float64(self, key: TensorKey, wide: Comparison) -> bool:
        comparison = self.comparison
        in_float64, off = wide.agreement(key)
        if in_float64 is Agreement.BEYOND:
            found = comparison.difference(key, comparison.rtol(key))
            why = f"{off.why}, when both are run in float64"
            return self._wrong(key, found if found.why else off._replace(why=why))
        if in_float64 is Agreement.UNSTABLE:
            return self._unchecked(key, _FLIPS)
        own, found = comparison.agreement(key)
        # Among millions of ReLUs, some always flip. Each changes one term of a gradient's sum.
        is_slight = comparison.rtol(key) and found.error <= _SLIGHT * comparison.largest(key)
        if own is Agreement.WITHIN and not self.is_local and not self._is_as_near_as_local(key):
            return self._unchecked(key, _FURTHER_THAN_LOCAL)
        if own is Agreement.WITHIN or (own is Agreement.UNSTABLE and is_slight and self.is_local):
            return self._remark(key, "off by rounding alone, since the shards agree in float64")
        if own is Agreement.BEYOND and self._is_right_as_recorded(key):
            return self._wrong(key, found)
        return self._unchecked(key, _ONLY_IN_FLOAT64)

    def _without_float64(self, key: TensorKey, found: Difference) -> bool:
        comparison, rtol = self.comparison, self.comparison.rtol(key)
        fits = self.setup.reference.fits_in_float64
        cause = "this program cannot run in it" if fits else _NO_ROOM
        if not found.why:
            text = f"an error under {100 * rtol:.1g}% would show only in float64, and {cause}"
            return self._remark(key, text)
        if rtol and found.error <= comparison.most_rounding(key):
            return self._unchecked(key, f"{_NO_FLOAT64}, but {cause}")
        return self._wrong(key, found)

    def _is_as_near_as_local(self, key: TensorKey) -> bool:
        """Whether a target meets a tighter margin, as the float64 repeat does not run its code."""
        own, found = self.comparison.agreement(key, _MARGIN_OFF_LOCAL)
        if own is Agreement.WITHIN or not self._as_recorded:
            return own is Agreement.WITHIN
        return found.error <= _MARGIN_OFF_LOCAL * self._as_recorded.difference(key, 0.0).error

    def _is_right_as_recorded(self, key: TensorKey) -> bool:
        """Whether the recorded calls pass locally, so the target or a changed model is to blame."""
        return bool(self._as_recorded and self._as_recorded.agreement(key)[0] is Agreement.WITHIN)

    @functools.cached_property
    def _as_recorded(self) -> Comparison | None:
        return Comparison.of_local_pass(self.setup.as_recorded())

    def _hidden(self, key: TensorKey) -> str:
        """Why agreeing with the unsharded tensor would show nothing, if that is so."""
        want, unset = self.answer.tensors[key], self.answer.unset.get(key)
        if unset is None and (not is_inexact(want.dtype) or widened(want).sum().isfinite()):
            return ""
        blind = ~widened(want).isfinite() if unset is None else ~widened(want).isfinite() | unset
        if not blind.any():
            return ""
        if not widened(want)[~blind].any() and not (unset is None and self._reduces_to_nan(want)):
            return _ALL_NAN if unset is None else _UNSET
        kind = "NaN or infinite, as the unsharded ones are" if unset is None else "uninitialised"
        self._remark(key, f"some elements are {kind}, and an error in those would not show")
        return ""

    def _reduces_to_nan(self, want: torch.Tensor) -> bool:
        """Whether this is a lone built-in reduction, such as `max`, whose answer is its NaN."""
        calls, sources = self.program.calls, self.setup.reference.tensors.values()
        return (
            len(calls) == 1
            and not users_rule(calls[0].op)
            and want.numel() < max([2, *(source.numel() for source in sources)])
            and all(widened(source).isfinite().any() for source in sources if source.numel())
        )

    def _count(self, error: float) -> None:
        self.found.max_error = max(error, self.found.max_error)  # Passes over the first NaN.

    def _remark(self, key: TensorKey, text: str) -> bool:
        self.remarks[text].append(self.comparison.held[key].what)
        return True

    def _unchecked(self, key: TensorKey, why: str) -> bool:
        self.found.unchecked.setdefault(why, []).append(self.comparison.held[key].what)
        return False

    def _wrong(self, key: TensorKey, found: Difference) -> bool:
        self.found.differs = True
        if self.found.mismatch is None:
            self.found.mismatch = Mismatch(self.comparison.held[key].what, found.why, found.rank)
            self.found.in_backward = key[0] == "gradient"
        return False


def _among_replicas(held: RunTensor, want: torch.Tensor) -> Difference:
    if found := compare.malformed(held.shards, held.layout, want):
        return found
    first = assemble(held.shards, held.layout, tuple(want.shape))
    found = compare.difference(held.shards, held.layout, first, compare.tolerance_of(want.dtype))
    return found._replace(why=found.why.replace("the unsharded value", "another replica"))


def _is_random(program: Program, key: TensorKey, held: RunTensor) -> bool:
    """Whether `held` may depend on a random call, also one inside a branch or loop."""

    def earlier(call: Call) -> Iterator[Call]:
        read = [*call.operands, *(value for body in call.bodies for value in body.results)]
        return (value.producer for value in read if value.producer)

    last = program.calls if key[0] == "gradient" else filter(None, [held.value.producer])
    return any(call.op.random for call in preorder(last, earlier))


def _notes_on_draws(adopted: set[str]) -> list[str]:
    notes = ["The unsharded call was given the random numbers that the ranks drew."]
    if adopted:
        notes.append(
            f"The results of {listed(sorted(adopted))} depend on operands, which match. The ranks' "
            "random numbers were taken as they are, so their distribution was not compared."
        )
    return notes


def _listed(names: Sequence[str]) -> str:
    """The first few names, as the subject of a sentence."""
    shown, rest = names[:_NAMES_IN_A_SENTENCE], len(names) - _NAMES_IN_A_SENTENCE
    text = listed([*shown, f"{rest:,} more"] if rest > 0 else shown)
    return text[0].upper() + text[1:]
