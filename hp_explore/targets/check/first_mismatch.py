"""Finding the first call at which a wrong run diverges from the unsharded one."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import torch

from hp_explore.graph.program import Call, Value
from hp_explore.graph.wording import value_words
from hp_explore.inference.steps import RankProgram, ShardedValue
from hp_explore.layout import Layout
from hp_explore.targets.check.device_faults import is_right_locally
from hp_explore.targets.check.setup import RunSetup
from hp_explore.targets.check.verdict import Verdict
from hp_explore.targets.common.compare import difference, tolerance_of, typical
from hp_explore.targets.common.rng_replay import is_random
from hp_explore.targets.common.rounding import narrowest_dtype
from hp_explore.targets.job import Draw, Fault, Mismatch
from hp_explore.targets.local.interpreter import run_locally
from hp_explore.targets.ranks import Shards

# This only looks for the call to blame, and measures no rounding, so its tolerance is wider.
_LOOSER = 10


def blame(verdict: Verdict, setup: RunSetup, has_finished: bool, is_local: bool) -> None:
    """Add to a wrong run's verdict the first call that diverges, or whatever else is at fault."""
    assert verdict.mismatch is not None
    if has_finished and not is_local and is_right_locally(setup):
        verdict.notes.append(_blame_the_target(setup.rank_program))
        return
    passes = (False, True)[: 1 + verdict.in_backward]
    searches = (first_divergence(each, backward) for each in _dtypes(setup) for backward in passes)
    found = next(filter(None, searches), None)
    if found and found.call:
        verdict.mismatch = dataclasses.replace(verdict.mismatch, call=found.call)
        if found.why != verdict.mismatch.why:  # Else it is the same tensor under another name.
            verdict.notes.append(str(dataclasses.replace(found, call=None)))
    elif found is None and has_finished:
        verdict.notes.append(
            "No single call diverges from the recorded program. If the function or model has "
            "changed since it was traced, trace it again."
        )


def _dtypes(setup: RunSetup) -> Iterator[RunSetup]:
    """The setup as it is, and then in float64, which shows what 16 bits hide."""
    yield setup
    if (
        setup.reference.fits_in_float64
        and narrowest_dtype(setup.rank_program.program) != torch.float64
    ):
        yield setup.in_float64()


def _blame_the_target(rank_program: RankProgram) -> str:
    if rules := rank_program.plan.source_rules:
        named = (f"{path} on {', '.join(r.match)}" for r in rules for path in r.targets.values())
        return f"The plan is right without its source rules, so look at {'; '.join(named)}."
    return "The per-rank program is right on the local target, so this target changes its meaning."


def first_divergence(setup: RunSetup, backward: bool) -> Mismatch | None:
    """Run the shards again beside the recorded calls, unsharded. None if every value agrees."""
    rank_program, job = setup.rank_program, setup.job
    job = dataclasses.replace(job, cotangents=job.cotangents if backward else None, progress=None)
    draws: list[Draw] = []
    if is_random(rank_program.program):  # Another target may have drawn other numbers.
        with contextlib.suppress(Fault):
            run_locally(rank_program, dataclasses.replace(job, observe=None, draws=draws))
    try:
        truth = setup.reference.intermediates(draws, backward)
    except Exception:
        if job.in_float64:  # Not every program runs in it.
            return None
        raise
    shared = {value for value, source in rank_program.sources.items() if source.stages[1:]}
    search = _MismatchSearch(truth, backward, shared)
    with contextlib.suppress(Fault):
        run_locally(rank_program, dataclasses.replace(job, observe=search.observe, draws=[]))
    return search.wrong_gradient(rank_program.program.calls) if backward else search.found


class _MismatchSearch:
    def __init__(
        self, truth: dict[Value, torch.Tensor], backward: bool, shared: set[Value]
    ) -> None:
        self.truth, self.backward = truth, backward
        self.shared = shared  # Sources of which each stage has only a part of the gradient.
        self.found: Mismatch | None = None
        self.gradients: dict[Value, tuple[Layout, Shards]] = {}

    def observe(self, local: ShardedValue, shards: Shards) -> None:
        value, call = local.value, local.value.producer
        if value not in self.truth:
            return
        if self.backward:
            if local.grad and value not in self.gradients and value not in self.shared:
                self._watch_gradient(value, local.grad, shards)
            return
        nearby = [self.truth[v] for v in (call.operands if call else ()) if v in self.truth]
        what = value_words(value)
        if found := _compare(what, shards, local.layout, self.truth[value], nearby, call):
            self.found = found
            raise Fault(found)

    def _watch_gradient(self, value: Value, layout: Layout, shards: Shards) -> None:
        gradients: Shards = [None if s is None else torch.zeros_like(s) for s in shards]
        self.gradients[value] = layout, gradients
        for place, shard in enumerate(shards):
            if shard is not None and shard.requires_grad:
                # A call may return its operand itself; the view has a gradient of its own.
                own = shards[place] = shard.view_as(shard) if value.producer else shard
                own.register_hook(functools.partial(_keep, gradients, place))

    def wrong_gradient(self, calls: Sequence[Call]) -> Mismatch | None:
        """The last wrong gradient, blamed on its last reader, since backward starts at the end."""
        last_reader = {value: call for call in calls for value in call.operands}
        for value, (layout, shards) in reversed(self.gradients.items()):
            if (want := self.truth[value].grad) is None:
                continue
            call = last_reader.get(value)
            after = [self.truth[v] for v in (call.results if call else ()) if v in self.truth]
            nearby = [t.grad for t in after if t.grad is not None]
            what = f"the gradient of {value_words(value)}"
            if found := _compare(what, shards, layout, want, nearby, call):
                return found
        return None


def _keep(gradients: Shards, place: int, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        gradients[place] = gradient.detach().clone()


def _compare(
    what: str,
    shards: Shards,
    layout: Layout,
    want: torch.Tensor,
    nearby: Sequence[torch.Tensor],
    call: Call | None,
) -> Mismatch | None:
    tolerance = max(tolerance_of(tensor.dtype) for tensor in (want, *nearby))
    if not difference(shards, layout, want, _LOOSER * tolerance).why:
        return None
    # Where operands cancel, the result's rounding follows their size and not its own.
    floor = tolerance * max(map(typical, nearby), default=0.0)
    found = difference(shards, layout, want, _LOOSER * tolerance, floor)
    return Mismatch(what, found.why, found.rank, call) if found.why else None
