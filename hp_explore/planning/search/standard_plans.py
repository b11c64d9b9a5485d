"""A best-first search of the standard plans, which yields them in the order of their predictions.

A candidate waits in a queue under hopeful figures. Whenever it is the best, it is worked out
further and put back, so most are never looked at twice. It starts with its layouts and
microbatches, and gets in turn a ZeRO stage, a schedule, stage borders and recomputation, the true
profile of its layers in place of a guess, and a simulation.

The work is bounded by counts and not by the clock, so a search gives the same plans under any load.
"""

import bisect
import functools
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hp_explore.cost.step_costs import element_costs
from hp_explore.graph.gc_pause import collector_paused
from hp_explore.plan import Pipeline
from hp_explore.plan.pipeline import makes_equal_rounds
from hp_explore.planning.presets.stages import balanced_starts
from hp_explore.planning.search.assignments import divisors_of
from hp_explore.planning.search.guesses import Guesses
from hp_explore.planning.search.prediction import (
    GATHER,
    KEPT,
    REDUCE_EACH,
    REDUCE_LAST,
    UPDATE,
    Prediction,
    weight_figures,
)
from hp_explore.planning.search.profiles import (
    BACKWARDS,
    FORWARDS,
    HOST_BACKWARDS,
    HOST_FORWARDS,
    SAVED,
    TEMPORARY,
    Figures,
    Profile,
    Profiles,
)
from hp_explore.planning.standard.limits import (
    PIPELINE_INSIDE_DATA,
    USUAL_ORDER,
    Limits,
    layout_reasons,
    step_reasons,
)
from hp_explore.planning.standard.record import StandardPlan, recomputing_first

# The budgets. Plans with and without context parallelism each have their own, and for predictions
# so has each kind of schedule: hopeful figures of one kind then cannot crowd out the others.
_MOST = {"layouts": 8, "profiles": 24, "bounds": 1500, "predictions": 2000, "passes": 250_000}
# If poor guesses have used a budget up, what promises this share of the best time gets more.
_FAR_AHEAD, _EXTENSION = 0.7, 3
_MOST_VIRTUAL_STAGES = 16
_LEAST_SAVING = 0.03  # Of the activations. Recomputation that saves less is not tried.
_STEPS_OF_A_LAYER = 8  # Stages are balanced to this part of a layer's time.
_LAYERS = ("layers",)


@dataclass(frozen=True)
class Choices:
    """What a search may choose, and what it was given."""

    limits: Limits
    recompute: tuple[str, ...] | None = None
    microbatches: int | None = None
    pipeline: Pipeline | None = None
    splits_data: bool = False  # Whether HSDP may cut the data axis in two.


class Predicted(NamedTuple):
    standard: StandardPlan
    seconds: float
    memory: float


class _Load(NamedTuple):
    """What one microbatch takes of all stages together, and at least of the busiest."""

    seconds: float
    layer_seconds: float
    saved: float  # Bytes, without the last unit's: only one microbatch is there at a time.
    last_saved: float
    least_held: float


class _Node(NamedTuple):
    standard: StandardPlan
    seconds: float
    memory: float
    refine: Callable[["_Node"], Iterable["_Node"]] | None  # None once it is simulated.
    recomputed: int = 0  # Layers at the start of each stage.
    prediction: Prediction | None = None
    used: tuple[Profile, ...] = ()  # By the prediction.
    is_postponed: bool = False


class StandardPlans:
    def __init__(
        self, guesses: Guesses, choices: Choices, limit: float, assignments: Iterable[StandardPlan]
    ) -> None:
        self.guesses, self.choices, self.limit = guesses, choices, limit
        self.profiles: Profiles = guesses.profiles
        self.settings, self.program = self.profiles.settings, self.profiles.program
        self._queue: list[tuple[tuple[float, bool, float, int], int, _Node]] = []
        self._order, self._spent = itertools.count(), Counter[object]()
        self._best_fit, self._layers = math.inf, int(self.profiles.is_layer.sum())
        self._weights = functools.lru_cache(1024)(weight_figures)
        self._load = functools.lru_cache(1024)(self._load_of)
        self._varied = set[object]()
        self._recomputations, state = self._useful_recomputations(), self._unsharded_state()
        step = {"precision": self.profiles.step.precision, "recompute": choices.recompute or ()}
        for roles in assignments:
            roles = roles._replace(loss_chunks=self.profiles.step.loss_chunks, **step)  # type: ignore[arg-type]
            # The other variants are tried on those plans that come near to the best.
            for standard in itertools.islice(self._variants(roles), 1):
                for count in self._counts(standard):
                    node = _Node(standard._replace(microbatches=count), 0, 0, self._with_zero)
                    self._push(self._bounded(node, state / standard.mesh.size))

    @collector_paused()
    def best(
        self, is_wanted: Callable[[Predicted], bool], has_time: Callable[[], bool]
    ) -> Predicted | None:
        """Take the best plan that is left, of those whose optimistic figures are wanted."""
        while self._queue and has_time():
            _, _, node = heapq.heappop(self._queue)
            if not is_wanted(found := Predicted(*node[:3])) or self.profiles.rules_out(
                node.standard
            ):
                continue
            if node.refine:
                children = node.refine(node)
            elif variants := self._other_variants(node):
                children = [node, *variants]
            else:
                return found._replace(standard=self._complete(node))
            for child in children:
                self._push(child._replace(is_postponed=False))
        return None

    @property
    def _has_fit(self) -> bool:
        return self._best_fit < math.inf

    def _push(self, node: _Node) -> None:
        over, seconds = max(0, node.memory - self.limit), float(f"{node.seconds:.6e}")
        key = over, node.is_postponed, seconds, node.standard.microbatches
        heapq.heappush(self._queue, (key, next(self._order), node))

    def _account(self, node: _Node, work: str) -> object:
        standard = node.standard
        schedule = work == "predictions" and standard.pipeline and standard.schedule
        return work, bool(standard.context), schedule

    def _spend(self, node: _Node, work: str, amount: int = 1) -> None:
        self._spent[self._account(node, work)] += amount

    def _may_spend(self, node: _Node, work: str) -> bool:
        """Past its budget, a candidate waits for the others, and is given up if one fits."""
        is_far_ahead = node.memory <= self.limit and node.seconds < _FAR_AHEAD * self._best_fit
        most = _MOST[work] * (_EXTENSION if self._has_fit and is_far_ahead else 1)
        if self._spent[self._account(node, work)] < most:
            return True
        if self._has_fit or node.memory > self.limit:
            return False
        if not node.is_postponed:
            self._push(node._replace(is_postponed=True))
        return node.is_postponed

    def _useful_recomputations(self) -> list[tuple[str, ...]]:
        if self.choices.recompute is not None or not self.settings.training:
            return []
        unsharded = self.profiles.unsharded
        least = (1 - _LEAST_SAVING) * unsharded(()).totals[SAVED]
        names = self.choices.limits.recompute
        return [(name,) for name in names if unsharded((name,)).totals[SAVED] < least]

    def _variants(self, standard: StandardPlan) -> Iterator[StandardPlan]:
        """Yield it with and without sequence parallelism and each attention, likeliest first."""
        limits = self.choices.limits
        sequences = limits.sequence if standard.tensor else (False,)
        ranks = standard.degree("context") * standard.degree("tensor")
        likeliest = "ulysses" if ranks <= self.settings.hardware.node_size else "ring"
        kinds = sorted(limits.attention, key=likeliest.__ne__) if standard.context else ["ulysses"]
        for sequence, attention in itertools.product(sequences, kinds):
            layouts = standard._replace(sequence=sequence, attention=attention)
            if not any(layout_reasons(limits, layouts, self.program)):
                yield layouts

    def _other_variants(self, node: _Node) -> list[_Node]:
        """Predict the variants that differ in one respect, unless that has been done."""
        assert node.prediction is not None
        own, starts = node.standard, node.prediction.starts[1:]
        own = own._replace(recompute=self.choices.recompute or ())
        self._varied.add((own, starts))
        found: list[_Node] = []
        for standard in self._variants(own):
            is_near = standard.sequence == own.sequence or standard.attention == own.attention
            if is_near and (standard, starts) not in self._varied:
                self._varied.add((standard, starts))
                found += self._fitting(node._replace(standard=standard), starts)
        return found

    def _counts(self, standard: StandardPlan) -> list[int]:
        batch, replicas = self.profiles.batch, standard.replicas
        largest = math.ceil(batch / replicas)
        counts = divisors_of(math.gcd(largest, batch % largest))
        if given := self.choices.microbatches:
            return [given] * (given in counts)
        return counts

    def _unsharded_state(self) -> float:
        """Give the bytes of all weights, gradients and optimizer state."""
        total = 0.0
        for kind, row in self.profiles.unsharded(self.choices.recompute or ()).weights.items():
            size = int(row.sum()) * (not kind.is_tied)
            elements = (size, size, *(size * kind.is_trained,) * 2)
            total += sum(element_costs(self.settings, kind.dtype, elements, False)[:3])
        return total

    def _load_of(self, profile: Profile) -> _Load:
        figures, is_layer = profile.figures, self.profiles.is_layer
        seconds = figures[FORWARDS] + figures[BACKWARDS]
        return _Load(
            profile.seconds,
            float(seconds[is_layer].min()) if self._layers else 0,
            float(figures[SAVED, :-1].sum()),
            float(figures[SAVED, -1]),
            float((figures[SAVED] + figures[TEMPORARY]).max()),
        )

    def _hoped(self, standard: StandardPlan, besides: float) -> tuple[float, float]:
        """Give the least seconds and bytes of activations that the busiest rank could have.

        `besides` are the seconds that each microbatch spends on the weights of all stages.
        """
        source, slowdown, size, _, _ = self.guesses.factors(standard)
        load, schedules = self._load(source), self.choices.limits.schedules
        ranks, count = standard.degree("pipeline"), standard.microbatches
        virtual, splits = standard.virtual_stages, standard.schedule == "zero_bubble"
        if not virtual:  # No schedule is chosen yet.
            virtual = self._most_virtual_stages(standard) if "interleaved" in schedules else 1
            splits = "zero_bubble" in schedules
        host = source.totals[HOST_FORWARDS] + source.totals[HOST_BACKWARDS]
        equal = max(load.seconds * slowdown + besides, host) / ranks
        busiest = max(equal, math.ceil(self._layers / ranks) * load.layer_seconds * slowdown)
        bubble = equal * (ranks - 1) / virtual / (3 if splits else 1)
        # With too few microbatches, one of them goes through all the stages alone.
        seconds = max(count * busiest + bubble, equal * ranks / (1 + splits))
        # The first rank may have fewer layers, so this is what the second one holds.
        later = max(ranks - 2, 0) * (2 if standard.schedule == "interleaved" else 1)
        chunks = standard.virtual_stages or 1
        held = min(count * chunks, (chunks - 1) * ranks + later + 1) / (ranks * chunks)
        held *= self.settings.training
        # Under zero-bubble the last rank holds as many microbatches as the first.
        last = load.last_saved * (min(ranks, count) if standard.schedule == "zero_bubble" else 1)
        return seconds, size * max(held * load.saved, load.least_held, last / chunks)

    def _bounded(self, node: _Node, state: float, each: float = 0, once: float = 0) -> _Node:
        """`each` and `once` are seconds on the weights: for each microbatch, and for the step."""
        standard, room = node.standard, self.limit - state
        if node.refine != self._with_borders:
            standard = standard._replace(virtual_stages=0)
        seconds, saved = self._hoped(standard, each)
        if saved > room and self._recomputations:
            options = []
            for recompute in self._recomputations:
                slowest, least = self._hoped(standard._replace(recompute=recompute), each)
                is_partial = self._is_partial(recompute) and least < room
                needed = (saved - room) / (saved - least) if is_partial else 1
                options.append((max(least, room), seconds + needed * (slowest - seconds), least))
            _, seconds, saved = min(options)
        return node._replace(seconds=seconds + once, memory=state + saved)

    def _is_partial(self, recompute: tuple[str, ...]) -> bool:
        return recompute == _LAYERS and self.choices.limits.recomputes_first_layers

    def _weights_of(self, standard: StandardPlan) -> Figures:
        recompute = self.choices.recompute or ()
        plain = standard._replace(schedule="1f1b", virtual_stages=1, recompute=recompute)
        return self._weights(plain, self.guesses.profile(plain), self.settings)

    def _weight_totals(self, standard: StandardPlan) -> tuple[float, float, float]:
        """Give the arguments of `_bounded`."""
        totals, trainer = self._weights_of(standard).sum(axis=1).tolist(), self.settings.trainer
        ranks, slowing = standard.degree("pipeline"), trainer.interference
        gathers_once = trainer.keeps_gathered_weights and ranks > 1
        each = totals[REDUCE_EACH] + (1 + self.settings.training) * totals[GATHER] * (
            not gathers_once
        )
        once = totals[UPDATE] + slowing * (totals[REDUCE_LAST] + totals[GATHER] * gathers_once)
        return totals[KEPT] / ranks, slowing * each, once / ranks

    def _with_zero(self, node: _Node) -> Iterator[_Node]:
        if not self._may_spend(node, "bounds"):
            return
        limits, standard = self.choices.limits, node.standard
        stages = limits.zero if standard.holds_copies else (0,)
        found = []
        for zero in stages if self.settings.training else sorted({0, 3}.intersection(stages)):
            plain = standard._replace(zero=zero)
            may_split = zero and self.choices.splits_data and "replicate" in limits.roles
            for each in (plain, *(self._hybrids(plain) if may_split else ())):
                self._spend(node, "bounds")
                found.append((self._weight_totals(each), each))
        found.sort(key=lambda each: each[0][1] * standard.microbatches + each[0][2])
        least = dict.fromkeys(stages, math.inf)
        for totals, each in found:
            # Slower groups for the same stage are of use only if they hold less.
            if totals[0] < least[each.zero]:
                least[each.zero] = totals[0]
                yield self._bounded(
                    node._replace(standard=each, refine=self._with_schedule), *totals
                )

    def _hybrids(self, standard: StandardPlan) -> Iterator[StandardPlan]:
        """Shard over a node, or over a few, and keep copies beyond."""
        degrees = {role: standard.degree(role) for role in standard.roles}
        if standard.experts_share:
            del degrees["expert"]
        data, node = degrees.pop("data", 1), self.settings.hardware.node_size
        names = list(standard.mesh.shape)
        is_usual = not standard.pipeline or names[0] == standard.pipeline
        inner = math.prod(degrees.values()) // (standard.degree("pipeline") if is_usual else 1)
        for shards in divisors_of(data)[:-1]:
            nodes = shards * inner / node
            if nodes in (1, 4, 16, 64) or (shards == 1 and nodes > 1):
                order = USUAL_ORDER if is_usual else PIPELINE_INSIDE_DATA
                cut = StandardPlan.of_degrees(
                    order, replicate=data // shards, data=shards, **degrees
                )
                hybrid = standard._replace(mesh=cut.mesh, replicate=cut.replicate, data=cut.data)
                if hybrid.holds_copies:
                    yield hybrid

    def _with_schedule(self, node: _Node) -> Iterator[_Node]:
        if not self._may_spend(node, "bounds"):
            return
        self._spend(node, "bounds")
        totals = self._weight_totals(node.standard)
        for standard in self._schedules(node.standard):
            if not any(step_reasons(self.choices.limits, standard, self.program)):
                yield self._bounded(
                    node._replace(standard=standard, refine=self._with_borders), *totals
                )

    def _most_virtual_stages(self, standard: StandardPlan) -> int:
        ranks = standard.degree("pipeline")
        most = min(len(self.profiles.units) // ranks, _MOST_VIRTUAL_STAGES)
        return most if makes_equal_rounds(standard.microbatches, ranks) else 1

    def _schedules(self, standard: StandardPlan) -> Iterator[StandardPlan]:
        ranks, given = standard.degree("pipeline"), self.choices.pipeline
        if given and standard.pipeline:
            virtual = (len(given.starts) + 1) // ranks
            yield standard._replace(schedule=given.schedule, virtual_stages=virtual)
            return
        if not standard.pipeline:
            yield standard
            return
        most, names = self._most_virtual_stages(standard), self.choices.limits.schedules
        # Of counts whose longest stage is as long, the least has the most equal stages.
        sizes = (len(self.profiles.units), self._layers + 1, self._layers)
        longest = {(n, math.ceil(n / ranks / v)): v for n in sizes for v in range(most, 0, -1)}
        # GPipe is never quicker than 1F1B, and holds more.
        for virtual, splits in itertools.product(sorted({*longest.values(), most}), (False, True)):
            name = "zero_bubble" if splits else "interleaved" if virtual > 1 else "1f1b"
            if name == "1f1b" and "gpipe" in names and standard.microbatches < ranks:
                yield standard._replace(schedule="gpipe")
            if name in names and (self.settings.training or not splits):
                yield standard._replace(schedule=name, virtual_stages=virtual)

    def _with_borders(self, node: _Node) -> Iterator[_Node]:
        if not self._may_spend(node, "predictions"):
            return
        standard = node.standard
        profile, weights = self.guesses.profile(standard), self._weights_of(standard)
        for starts in self._borders(standard, profile):
            self._spend(node, "predictions")
            found = Prediction(standard, starts, profile.figures, weights, self.settings)
            seconds = max(node.seconds, found.least_seconds)
            yield node._replace(seconds=seconds, prediction=found, refine=self._with_memory)

    def _with_memory(self, node: _Node) -> Iterator[_Node]:
        assert node.prediction is not None
        if self._may_spend(node, "predictions"):
            yield from self._fitting(node, node.prediction.starts[1:])

    def _borders(self, standard: StandardPlan, profile: Profile) -> list[tuple[int, ...]]:
        """Balance the stages by time, and also with a layer less on the first, which holds most."""
        units, given = self.profiles.units, self.choices.pipeline
        if not standard.pipeline:
            return [()]
        if given and set(given.starts) <= set(units[1:]):
            return [tuple(map(units.index, given.starts))]
        seconds = profile.figures[FORWARDS] + profile.figures[BACKWARDS]
        layer = float(np.median(seconds)) or float(seconds.max()) or 1
        work = np.maximum(1, np.round(seconds / layer * _STEPS_OF_A_LAYER)).astype(int).tolist()
        shape = standard.degree("pipeline"), standard.virtual_stages
        eased = (work[0] + _STEPS_OF_A_LAYER, *work[1:])
        return list(dict.fromkeys(_starts(each, *shape) for each in (tuple(work), eased)))

    def _needed(self, node: _Node) -> list[StandardPlan]:
        """List the plans whose profiles a prediction is made of."""
        return [node.standard, *[node.standard._replace(recompute=_LAYERS)] * bool(node.recomputed)]

    def _fitting(self, node: _Node, starts: tuple[int, ...]) -> Iterator[_Node]:
        """Predict the plan, and if it does not fit, each way to recompute."""
        standard = node.standard._replace(recompute=self.choices.recompute or ())
        node = node._replace(standard=standard)
        yield (plain := self._predicted(node, starts, 0))
        for recompute in self._recomputations if plain.memory > self.limit else ():
            if recompute != _LAYERS:
                other = node._replace(standard=standard._replace(recompute=recompute))
                yield self._predicted(other, starts, 0)
            else:
                yield self._with_fewest_recomputed(node, starts)

    def _with_fewest_recomputed(self, node: _Node, starts: tuple[int, ...]) -> _Node:
        is_layer = self.profiles.is_layer
        most = int(_places_in_stage(is_layer, starts)[is_layer].max(initial=0)) + 1
        with_first = functools.cache(functools.partial(self._predicted, node, starts))

        def fits(count: int) -> bool:
            return with_first(count).memory <= self.limit

        if self._is_partial(_LAYERS) and fits(most):
            return with_first(bisect.bisect(range(most), False, lo=1, key=fits))
        return with_first(most)

    def _predicted(self, node: _Node, starts: tuple[int, ...], recomputed: int) -> _Node:
        self._spend(node, "predictions")
        standard, node = node.standard, node._replace(recomputed=recomputed)
        used = tuple(map(self.guesses.profile, self._needed(node)))
        figures, is_layer = used[0].figures, self.profiles.is_layer
        if recomputed:
            kept = is_layer & (_places_in_stage(is_layer, starts) >= recomputed)
            figures = np.where(kept, figures, used[1].figures)
        found = Prediction(standard, starts, figures, self._weights_of(standard), self.settings)
        return node._replace(
            seconds=found.least_seconds,
            memory=found.memory,
            refine=self._with_true_profile,
            prediction=found,
            used=used,
        )

    def _with_true_profile(self, node: _Node) -> Iterator[_Node]:
        assert node.prediction is not None
        guesses, needed, starts = self.guesses, self._needed(node), node.prediction.starts[1:]
        unknown = [each for each in needed if not guesses.is_known(each)]
        is_current = node.used == tuple(map(guesses.profile, needed))
        if is_current and not unknown:
            if node.memory <= self.limit:
                self._best_fit = min(self._best_fit, node.seconds)
            yield from self._simulated(node)
            return
        is_new = self.profiles.layout_key(node.standard) not in self.profiles.inferred
        work = "layouts" if is_new else "profiles"
        if unknown and not self._may_spend(node, work):
            return
        if is_current:  # Or else another profile has changed the guess, which may now lose.
            exists = guesses.learn(unknown[0])
            self._spend(node, work, is_new or exists)
            if not exists or (is_new and node.standard.context):
                yield from self._other_variants(node)
            if not exists:
                return
        if node.recomputed:
            yield self._with_fewest_recomputed(node, starts)
        elif node.standard.recompute or node.memory > self.limit:
            yield self._predicted(node, starts, 0)
        else:
            yield from self._fitting(node, starts)

    def _simulated(self, node: _Node) -> Iterator[_Node]:
        assert node.prediction is not None
        if not node.standard.pipeline:
            yield node._replace(refine=None)
        elif self._may_spend(node, "passes"):
            simulation = node.prediction.simulation()
            self._spend(node, "passes", sum(len(run.passes) + 50 for run in simulation.runs))
            yield node._replace(seconds=sum(simulation.totals[:3]), refine=None)

    def _complete(self, node: _Node) -> StandardPlan:
        assert node.prediction is not None
        standard, given = node.standard, self.choices.pipeline
        starts = tuple(self.profiles.units[at] for at in node.prediction.starts[1:])
        starts = given.starts if given else starts
        if node.recomputed:
            first = recomputing_first(self.program, starts, node.recomputed)
            standard = standard._replace(recompute=first or _LAYERS)
        return standard._replace(starts=starts)


def _places_in_stage(is_layer: NDArray[np.bool_], starts: tuple[int, ...]) -> NDArray[np.int64]:
    """Count the layers before each unit in its stage."""
    before: NDArray[np.int64] = np.cumsum(is_layer) - is_layer
    firsts = np.array([0, *starts])
    return before - np.repeat(before[firsts], np.diff(firsts, append=len(is_layer)))


@functools.lru_cache(maxsize=1024)
def _starts(work: tuple[int, ...], ranks: int, virtual: int) -> tuple[int, ...]:
    return tuple(balanced_starts(list(work), ranks, virtual))
