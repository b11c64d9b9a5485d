"""A rule proposed from experiments on the real operator. It stays a guess until registered."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from hp_explore.display import listed
from hp_explore.errors import RunError
from hp_explore.graph.program import Call, Op
from hp_explore.rule_guessing.experiments import Experiments, Factor
from hp_explore.rule_guessing.samples import MOST_ELEMENTS, Sample, samples_for
from hp_explore.rules import register_rule
from hp_explore.rules.dims import letters
from hp_explore.rules.examples import written_as
from hp_explore.targets.common.rng_replay import seeded

_MOST_CANDIDATES = 2000  # For each size that the operands have.
_MOST_OPERANDS = 16
_REDUCTIONS = ("sum", "max", "min", "prod")


@dataclass(frozen=True)
class Guess:
    """A rule that the trials did not refute. Inference does not use it before `register`."""

    name: str
    signature: str
    evidence: tuple[str, ...]
    trials: int
    fn: Callable[..., Any] = field(repr=False)

    @property
    def summary(self) -> str:
        return (
            f"A guess from {self.trials} trials: they can refute a rule but not prove one. "
            "Register it only if it agrees with what you know of the operator."
        )

    @property
    def code(self) -> str:
        return f'hp.register_rule({written_as(self.name)}, "{self.signature}")'

    def register(self) -> None:
        register_rule(self.fn, self.signature)


def guess_rule(call: Call, *, seed: int = 0) -> Guess:
    """Try splits and partial sums on the operator of `call`, and propose those that held."""
    op = call.op
    _check(op)
    with seeded(torch.device("cpu"), seed), torch.inference_mode(False), torch.enable_grad():
        samples = samples_for(call)
        if not samples:
            raise RunError(
                f"Cannot guess a rule for {op.name}: on the CPU it accepts none of the operands "
                f"that were made up for it, of at most {MOST_ELEMENTS:,} elements each. Trace it "
                "alone on a small example, or write its rule with hp.register_rule."
            )
        trials = Experiments(op)
        factors = _compatible(list(_factors(trials, samples)))
        groups = _linear_groups(trials, samples)
    signature = _signature(op, factors, groups)
    return Guess(op.name, signature, _evidence(op, factors, groups, samples), trials.count, op.fn)


def _check(op: Op) -> None:
    obstacles = {
        "it draws random numbers, so no two calls agree": op.random,
        "the shapes of its results depend on the data": op.shapes_depend_on_data,
        "it takes or gives no tensor": not op.operands or not op.results,
        f"it takes more than {_MOST_OPERANDS} tensors": len(op.operands) > _MOST_OPERANDS,
    }
    for why, applies in obstacles.items():
        if applies:
            raise RunError(
                f"Cannot guess a rule for {op.name}: {why}. Without one, its operands are "
                "gathered, which is always right."
            )


def _factors(trials: Experiments, samples: Sequence[Sample]) -> Iterator[Factor]:
    operands = trials.op.operands
    for size in dict.fromkeys(size for each in operands for size in each.shape if size > 1):
        choices = [[*(d for d, n in enumerate(each.shape) if n == size), None] for each in operands]
        for dims in itertools.islice(itertools.product(*choices), _MOST_CANDIDATES):
            if any(dim is not None for dim in dims):
                for factor in _readings(trials, Factor(dims), samples[0]):
                    if all(trials.splits(factor, sample) for sample in samples):
                        yield factor
                        break


def _readings(trials: Experiments, factor: Factor, sample: Sample) -> Iterator[Factor]:
    """The ways in which the results on shards might make up the unsharded results."""
    changed = trials.changed_dimensions(factor, sample)
    if changed and all(len(dims) == 1 for dims in changed):
        yield factor._replace(results=tuple(dims[0] for dims in changed))
    elif changed and not any(changed):
        yield from (factor._replace(reduction=reduction) for reduction in _REDUCTIONS)
        for index, dim in enumerate(factor.operands):
            if dim is None and sample.operands[index].is_floating_point():
                yield factor._replace(reduction="sum", once=index)


def _compatible(factors: list[Factor]) -> list[Factor]:
    """As many factors as one signature can express, those that span the most operands first."""

    def clash(one: Factor, other: Factor) -> bool:
        pairs = zip(one.operands + one.results, other.operands + other.results, strict=False)
        both_reduce = bool(one.reduction and other.reduction)
        return any(a is not None and a == b for a, b in pairs) or (
            both_reduce and one.once != other.once
        )

    kept: list[Factor] = []
    for factor in sorted(factors, key=lambda factor: factor.operands.count(None)):
        if not any(clash(factor, other) for other in kept):
            kept.append(factor)
    return kept


def _linear_groups(trials: Experiments, samples: Sequence[Sample]) -> list[tuple[int, ...]]:
    op = trials.op
    if not all(result.dtype.is_floating_point for result in op.results):
        return []
    floats = tuple(each.index for each in op.operands if each.dtype.is_floating_point)
    groups: list[tuple[int, ...]] = []
    for count in sorted({1, 2, len(floats)} - {0}):
        for group in itertools.combinations(floats, count):
            implied = any(set(smaller) <= set(group) for smaller in groups)
            if not implied and all(trials.is_linear(group, sample) for sample in samples):
                groups.append(group)
    return groups


def _named(factors: list[Factor]) -> dict[Factor, str]:
    """Letters, in the order in which the operands have the factors."""
    first = {
        factor: next((i, dim) for i, dim in enumerate(factor.operands) if dim is not None)
        for factor in factors
    }
    ordered = sorted(factors, key=first.__getitem__)
    return dict(zip(ordered, map(str, letters(len(factors))), strict=True))


def _signature(op: Op, factors: list[Factor], groups: list[tuple[int, ...]]) -> str:
    operands = [["_"] * operand.ndim for operand in op.operands]
    results = [["_"] * result.ndim for result in op.results]
    clauses = []
    for factor, name in _named(factors).items():
        for dims, dim in zip(operands + results, factor.operands + factor.results, strict=False):
            if dim is not None:
                dims[dim] = name
        if factor.reduction not in (None, "sum"):
            clauses.append(f"{factor.reduction}({name})")
    clauses += [f"linear({', '.join(map(str, group))})" for group in groups]
    clauses += {f"once({factor.once})" for factor in factors if factor.once is not None}
    body = " -> ".join(", ".join(map(" ".join, side)) for side in (operands, results)).strip()
    return f"{body} | {' '.join(clauses)}" if clauses else body


def _evidence(
    op: Op, factors: list[Factor], groups: list[tuple[int, ...]], samples: Sequence[Sample]
) -> tuple[str, ...]:
    sentences = []
    for factor, name in _named(factors).items():
        sizes = sorted({factor.size_in(sample) for sample in samples})
        joined = f"reduced by {factor.reduction}" if factor.reduction else "concatenated"
        sentences.append(
            f"Split along {name}, at size {listed(sizes)}, the shards' results, {joined}, gave "
            "the unsharded result."
        )
    if not factors:
        sentences.append("No split that was tried gave the unsharded result.")
    sentences += [
        f"It was linear in operand {listed(group)}, so a partial sum may pass through."
        for group in groups
    ]
    kinds = dict.fromkeys(sample.kind for sample in samples)
    sentences.append(f"The trials used uneven splits, on {'; '.join(kinds)}.")
    if len({sample.shapes for sample in samples}) == 1:
        sentences.append("Only one set of shapes could be tried, so the guess is a weak one.")
    if len(op.args) + len(op.kwargs) > len(op.operands):
        sentences.append(
            "Its other arguments stayed as they were traced, but a rule holds for every call."
        )
    if not any(result.requires_grad for result in op.results):
        sentences.append("No gradient was compared, as no operand requires one.")
    return tuple(sentences)
