"""Guesses the profile of layouts that have not been inferred. A guess errs on the hopeful side."""

import functools
import math
from typing import NamedTuple

from hp_explore.cost.network import collective_seconds
from hp_explore.inference.analysis.program_facts import facts_of
from hp_explore.planning.presets.dataflow import dataflow_of
from hp_explore.planning.search.profiles import (
    HOST_FORWARDS,
    RECEIVED,
    SAVED,
    Profile,
    Profiles,
    WeightKind,
)
from hp_explore.planning.standard.record import StandardPlan


class Factors(NamedTuple):
    """How a guess follows from a known profile."""

    source: Profile
    seconds: float  # The factors on its times,
    size: float  # and on its activations.
    tensor: int = 1
    expert: int = 1  # Over how many ranks the experts' weights are sharded.


class _Known(NamedTuple):
    standard: StandardPlan
    share: float
    slowdown: float  # Beside the same share of the unsharded model.
    profile: Profile


class Guesses:
    def __init__(self, profiles: Profiles) -> None:
        self.profiles = profiles
        self._known: list[_Known] = []
        self._known_factors: dict[object, Factors] = {}
        self._small = functools.cache(self._slowdown_of_small)
        attention = dataflow_of(facts_of(profiles.short)).attention
        # The bytes of a layer's keys and values, for the entire batch.
        self._keys = max(
            (
                sum(v.type.numel * v.type.dtype.itemsize for v in call.operands[1:3])
                for call in attention
            ),
            default=0,
        )
        # For how many experts a token is sent. A loop over experts does not show it.
        routings = facts_of(profiles.short).routings.values()
        sorted_pairs = (each for each in routings if each.offsets and each.tokens)
        self._copies = min((each.ids.type.numel / each.tokens for each in sorted_pairs), default=1)

    def _slowdown_of_small(self, halvings: int) -> float:
        """Give how much less efficient the unsharded model is on this small a part of the batch."""
        whole, parts = self.profiles.unsharded(()), 2 ** max(halvings, 0)
        return self.profiles.unsharded((), parts).seconds * parts / (whole.seconds or 1)

    def is_known(self, standard: StandardPlan) -> bool:
        return self.profiles.key(standard) in self.profiles.priced

    def learn(self, standard: StandardPlan) -> bool:
        """Work out the true profile. Returns whether the model has such layouts."""
        if self.is_known(standard):
            return True
        if (profile := self.profiles.of(standard)) is None:
            return False
        share = self._share(standard)
        scaled = share * self.profiles.unsharded(standard.recompute).seconds
        self._known.append(_Known(standard, share, profile.seconds / (scaled or 1), profile))
        self._known_factors.clear()
        return True

    def profile(self, standard: StandardPlan) -> Profile:
        """Give the true profile if it is known. A guess is the same object until it changes."""
        return self.profiles.priced.get(self.profiles.key(standard)) or _scaled(
            self.factors(standard)
        )

    def factors(self, standard: StandardPlan) -> Factors:
        if (key := self.profiles.key(standard)) not in self._known_factors:
            self._known_factors[key] = self._factors(standard)
        return self._known_factors[key]

    def _factors(self, standard: StandardPlan) -> Factors:
        profiles, share = self.profiles, self._share(standard)
        whole, layouts = profiles.unsharded(standard.recompute), profiles.layout_key(standard)
        implied = [each.slowdown for each in self._known if _implies(each, standard, share)]
        scaled = share * whole.seconds or 1
        alone = self._small(round(math.log2(1 / (share * standard.degree("tensor"))) - 0.5))
        slowdown = max([alone + self._waiting(standard, whole, share) / scaled, *implied])
        for known in self._known:
            is_alike = known.standard.recompute == standard.recompute
            if is_alike and profiles.layout_key(known.standard) == layouts and known.slowdown:
                size = share / known.share
                return Factors(known.profile, size * slowdown / known.slowdown, size)
        tensor, expert = standard.degree("tensor"), standard.degree("expert")
        expert *= 1 if standard.expert == standard.tensor else tensor
        return Factors(whole, share * slowdown, share, tensor, expert)

    def _share(self, standard: StandardPlan) -> float:
        """Give a microbatch's share of the tokens and features, on one device."""
        batch = self.profiles.batch
        samples = math.ceil(batch / standard.replicas) / standard.microbatches
        return samples / batch / standard.degree("tensor") / standard.degree("context")

    def _waiting(self, standard: StandardPlan, whole: Profile, share: float) -> float:
        """Add up the collectives on activations that a transformer's layers cannot do without."""
        settings, mesh = self.profiles.settings, standard.mesh
        layers = int(self.profiles.is_layer.sum())
        stream = whole.totals[RECEIVED] * share / len(self.profiles.units)

        def sending(kind: str, name: str | None, size: float) -> float:
            if name is None:
                return 0
            axes, sent = (mesh.axis(name),), size * (1 - 1 / mesh.shape[name])
            return collective_seconds(kind, axes, mesh, settings.hardware, sent)

        trainer, passes = settings.trainer, 1 + settings.training
        backward = trainer.interference if trainer.overlaps_input_gradients else 1
        reducing = sending("all_reduce", standard.tensor, 2 * stream * standard.degree("tensor"))
        context = sending("all_to_all", standard.context, stream) * 2 * passes
        if standard.attention != "ulysses":  # Keys and values go round, at best beside the work.
            keys = self._keys * share * standard.degree("context")
            context = sending("all_gather", standard.context, keys) * passes * trainer.interference
        # Where each expert is sharded too, all of its tensor ranks need a token's entire row.
        rows = self._copies * (
            1 if standard.expert == standard.tensor else standard.degree("tensor")
        )
        experts = sending("all_to_all", standard.expert, stream * rows) * 2 * passes
        return layers * (reducing * 2 * (1 + backward * settings.training) + experts + context)


@functools.lru_cache(maxsize=512)
def _scaled(factors: Factors) -> Profile:
    figures = factors.source.figures.copy()
    figures[:HOST_FORWARDS] *= factors.seconds
    figures[SAVED:] *= factors.size

    def ways(kind: WeightKind) -> int:
        return factors.expert if kind.is_expert else factors.tensor

    weights = factors.source.weights
    return Profile(figures, {kind: elements // ways(kind) for kind, elements in weights.items()})


def _implies(known: _Known, other: StandardPlan, share: float) -> bool:
    """Whether `other` shards further than `known` in the same way, and so is no more efficient."""
    first = known.standard
    return (
        share <= known.share
        and first.recompute == other.recompute
        and first.degree("tensor") <= other.degree("tensor")
        and first.degree("context") <= other.degree("context")
        and first.degree("expert") == other.degree("expert")
        and first.experts_share == other.experts_share
        and (not first.tensor or first.sequence == other.sequence)
        and (not first.context or first.attention == other.attention)
    )
