"""Whether a target's pass matches the unsharded answer, is wrong, or could not be checked."""

import collections
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

from hp_explore.graph.program import Call, Program
from hp_explore.rules.registry import users_rule
from hp_explore.targets.check.case import Case
from hp_explore.targets.check.reference import Slot
from hp_explore.targets.check.tolerance import FLOAT32_SHARE, Agreement, Comparison, Held
from hp_explore.targets.common.compare import (
    Difference,
    difference,
    malformed,
    tolerance_of,
    widened,
)
from hp_explore.targets.common.reductions import is_inexact
from hp_explore.targets.common.shards import assemble
from hp_explore.targets.job import Draw, Mismatch, Outcome

_NAMES_IN_A_SENTENCE = 3
_MARGIN_OFF_LOCAL = 3
_SLIGHT = 0.5  # Of a tensor's largest element.
_ALL_NAN = "the unsharded values are NaN or infinite, which would hide any error"
_UNSET = "uninitialised memory has no values to compare, only a shape and a dtype"
_FLIPS = (
    "rounding alone moves the unsharded answer as far as the shards are off, as it does at a tie "
    "or a threshold. Try other inputs"
)
_ONLY_IN_FLOAT64 = (
    "the shards agree in float64, but not in the model's own dtypes. Rounding may have flipped a "
    "tie or a threshold, or a sharded call loses precision. Try other inputs or a wider dtype"
)
_FURTHER_THAN_LOCAL = (
    "the plan agrees in float64, but this target is further off than rounding takes the local "
    "one. Check it with a model that is all in float32"
)
_NO_ROOM = "that would not fit in memory_limit"
_NO_FLOAT64 = "the shards are off by a little, and only a run in float64 could tell if by rounding"


@dataclass
class Verdict:
    max_error: float = math.nan  # Of the tensors that were compared.
    mismatch: Mismatch | None = None
    in_backward: bool = False  # Whether the forward pass is right and a gradient wrong.
    matching: int = 0  # Tensors.
    unchecked: dict[str, list[str]] = field(default_factory=dict)  # The tensors, by reason.
    differs: bool = False  # Whether some tensor is off, be it wrong or undecided.
    notes: list[str] = field(default_factory=list)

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


def judge(case: Case, outcome: Outcome, draws: Sequence[Draw], is_local: bool) -> Verdict:
    """`is_local` says that `outcome` is the local target's, which a pass in float64 speaks for."""
    return _Judge(Comparison(case, outcome, draws), is_local).verdict()


class _Judge:
    def __init__(self, comparison: Comparison, is_local: bool) -> None:
        self.comparison, self.answer, self.is_local = comparison, comparison.answer, is_local
        self.case, self.program = comparison.case, comparison.case.rank_program.program
        self.found = Verdict()
        self.remarks: dict[str, list[str]] = collections.defaultdict(list)

    def verdict(self) -> Verdict:
        verdict = self.found
        for slot, held in self.comparison.held.items():
            if self.answer.not_replayed and _is_random(self.program, slot, held):
                self._without_values(slot, held)
            else:
                self._with_values(slot, held)
        if not self.comparison.held and self.is_local:  # As of `torch.equal`, a Python value.
            verdict.matching = sum(not call.results for call in self.program.calls)
            verdict.max_error = 0.0 if verdict.matching else math.nan
        if not verdict.mismatch:
            verdict.notes += [f"{_listed(names)}: {text}." for text, names in self.remarks.items()]
        if self.comparison.draws and not self.answer.not_replayed:
            verdict.notes += _notes_on_draws(self.answer.adopted)
        return verdict

    def _without_values(self, slot: Slot, held: Held) -> None:
        if (found := _among_copies(held, self.answer.tensors[slot])).why:
            self._count(found.error)
            self._wrong(slot, found)
        else:
            why = f"{self.answer.not_replayed}. Shapes are right, and copies are equal"
            self._unchecked(slot, why)

    def _with_values(self, slot: Slot, held: Held) -> None:
        found = self.comparison.difference(slot, min(self.comparison.share(slot), FLOAT32_SHARE))
        hidden = self._hidden(slot)
        if found.why or not hidden:
            self._count(found.error)
        if found.why and (self.found.mismatch or not math.isfinite(found.error)):
            self._wrong(slot, found)
        elif found.why and not self._is_rounding(slot):
            self.found.differs = True
        elif hidden:
            self._unchecked(slot, hidden)
        else:
            self.found.matching += 1

    def _is_rounding(self, slot: Slot) -> bool:
        """Whether a tensor that is off still meets the standard. If not, it is put on record."""
        if wide := self.comparison.again_in_float64:
            return self._given_float64(slot, wide)
        own, found = self.comparison.agreement(slot)
        if own is Agreement.UNSTABLE:
            return self._unchecked(slot, _FLIPS)
        if not self.comparison.is_in_float64:
            return self._without_float64(slot, found)
        if own is Agreement.BEYOND:
            return self._wrong(slot, found)
        return self._remark(slot, "off by no more than the unsharded call's own rounding")

    def _given_float64(self, slot: Slot, wide: Comparison) -> bool:
        comparison = self.comparison
        in_float64, off = wide.agreement(slot)
        if in_float64 is Agreement.BEYOND:
            found = comparison.difference(slot, comparison.share(slot))
            why = f"{off.why}, when both are run in float64"
            return self._wrong(slot, found if found.why else off._replace(why=why))
        if in_float64 is Agreement.UNSTABLE:
            return self._unchecked(slot, _FLIPS)
        own, found = comparison.agreement(slot)
        # Among millions of ReLUs, some always flip. Each changes one term of a gradient's sum.
        is_slight = comparison.share(slot) and found.error <= _SLIGHT * comparison.largest(slot)
        if own is Agreement.WITHIN and not self.is_local and not self._is_as_near_as_local(slot):
            return self._unchecked(slot, _FURTHER_THAN_LOCAL)
        if own is Agreement.WITHIN or (own is Agreement.UNSTABLE and is_slight and self.is_local):
            return self._remark(slot, "off by rounding alone, since the shards agree in float64")
        if own is Agreement.BEYOND and self._is_right_as_recorded(slot):
            return self._wrong(slot, found)
        return self._unchecked(slot, _ONLY_IN_FLOAT64)

    def _without_float64(self, slot: Slot, found: Difference) -> bool:
        comparison, share = self.comparison, self.comparison.share(slot)
        cause = "this program cannot run in it" if self.case.fits_in_float64 else _NO_ROOM
        if not found.why:
            text = f"an error under {100 * share:.1g}% would show only in float64, and {cause}"
            return self._remark(slot, text)
        if share and found.error <= comparison.most_rounding(slot):
            return self._unchecked(slot, f"{_NO_FLOAT64}, but {cause}")
        return self._wrong(slot, found)

    def _is_as_near_as_local(self, slot: Slot) -> bool:
        """The repeat in float64 does not run a target's own code, so that gets less room."""
        own, found = self.comparison.agreement(slot, _MARGIN_OFF_LOCAL)
        if own is Agreement.WITHIN or not self._as_recorded:
            return own is Agreement.WITHIN
        return found.error <= _MARGIN_OFF_LOCAL * self._as_recorded.difference(slot, 0.0).error

    def _is_right_as_recorded(self, slot: Slot) -> bool:
        """Then it is the target that differs, or a model that has changed since it was traced."""
        return bool(self._as_recorded and self._as_recorded.agreement(slot)[0] is Agreement.WITHIN)

    @functools.cached_property
    def _as_recorded(self) -> Comparison | None:
        return Comparison.of_local_pass(self.case.as_recorded())

    def _hidden(self, slot: Slot) -> str:
        """Why agreeing with the unsharded tensor would show nothing, if that is so."""
        want, unset = self.answer.tensors[slot], self.answer.unset.get(slot)
        if unset is None and (not is_inexact(want.dtype) or widened(want).sum().isfinite()):
            return ""
        blind = ~widened(want).isfinite() if unset is None else ~widened(want).isfinite() | unset
        if not blind.any():
            return ""
        if not widened(want)[~blind].any() and not (unset is None and self._reduces_to_nan(want)):
            return _ALL_NAN if unset is None else _UNSET
        kind = "NaN or infinite, as the unsharded ones are" if unset is None else "uninitialised"
        self._remark(slot, f"some elements are {kind}, and an error in those would not show")
        return ""

    def _reduces_to_nan(self, want: torch.Tensor) -> bool:
        """Whether this is a lone built-in reduction, such as `max`, whose answer is its NaN."""
        calls, sources = self.program.calls, self.case.reference.tensors.values()
        return (
            len(calls) == 1
            and not users_rule(calls[0].op)
            and want.numel() < max([2, *(source.numel() for source in sources)])
            and all(widened(source).isfinite().any() for source in sources if source.numel())
        )

    def _count(self, error: float) -> None:
        self.found.max_error = max(error, self.found.max_error)  # Passes over the first NaN.

    def _remark(self, slot: Slot, text: str) -> bool:
        self.remarks[text].append(self.comparison.held[slot].what)
        return True

    def _unchecked(self, slot: Slot, why: str) -> bool:
        self.found.unchecked.setdefault(why, []).append(self.comparison.held[slot].what)
        return False

    def _wrong(self, slot: Slot, found: Difference) -> bool:
        self.found.differs = True
        if self.found.mismatch is None:
            self.found.mismatch = Mismatch(self.comparison.held[slot].what, found.why, found.rank)
            self.found.in_backward = slot[0] == "gradient"
        return False


def _among_copies(held: Held, want: torch.Tensor) -> Difference:
    if found := malformed(held.shards, held.layout, want):
        return found
    first_copy = assemble(held.shards, held.layout, tuple(want.shape))
    found = difference(held.shards, held.layout, first_copy, tolerance_of(want.dtype))
    return found._replace(why=found.why.replace("the unsharded value", "another rank's copy"))


def _is_random(program: Program, slot: Slot, held: Held) -> bool:
    """Whether `held` may depend on a call that draws, or on one in that call's bodies."""
    waiting = list(program.calls) if slot[0] == "gradient" else [held.value.producer]
    seen: set[Call] = set()
    while waiting:
        if (call := waiting.pop()) is not None and call not in seen:
            if call.op.random:
                return True
            seen.add(call)
            read = [*call.operands, *(value for body in call.bodies for value in body.results)]
            waiting += [value.producer for value in read]
    return False


def _notes_on_draws(adopted: set[str]) -> list[str]:
    notes = ["The unsharded call was given the random numbers that the ranks drew."]
    if adopted:
        notes.append(
            f"What {', '.join(sorted(adopted))} draws depends on its operands, which match. The "
            "ranks' draws were taken as they are, so their distribution was not compared."
        )
    return notes


def _listed(names: Sequence[str]) -> str:
    """The subject of a sentence."""
    shown = list(names[:_NAMES_IN_A_SENTENCE])
    *others, last = shown + [f"{len(names) - len(shown):,} more"] * (len(names) > len(shown))
    text = f"{', '.join(others)} and {last}" if others else last
    return text[0].upper() + text[1:]
