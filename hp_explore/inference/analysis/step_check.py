"""Checks a plan's training step against one program: its microbatches and what it recomputes."""

import math
from collections.abc import Mapping

from hp_explore.display import listed
from hp_explore.errors import LayoutError, PlanError, suggest
from hp_explore.graph.program import Program, Value
from hp_explore.inference.analysis.input_dims import microbatch_dims
from hp_explore.inference.analysis.pins import ResolvedPins
from hp_explore.inference.analysis.program_facts import ProgramFacts
from hp_explore.layout import Axis, Layout, Split
from hp_explore.layout.split import longest
from hp_explore.plan import Plan
from hp_explore.plan.patterns import resolve
from hp_explore.plan.pipeline import makes_equal_rounds
from hp_explore.plan.step import RECOMPUTE_NAMES

_MOST_OFFERED = 10


def check_step(facts: ProgramFacts, plan: Plan, pins: ResolvedPins) -> None:
    check_recompute_patterns(facts, plan.recompute)
    if plan.microbatches > 1:
        layouts = {value: pin.layout for value, pin in pins.stored.items()}
        pipeline = plan.pipeline
        ranks = plan.mesh.shape[pipeline.axis] if pipeline else 1
        is_virtual = pipeline is not None and len(pipeline.starts) >= ranks
        check_microbatches(facts.program, layouts, plan.microbatches, ranks if is_virtual else 1)


def check_recompute_patterns(facts: ProgramFacts, recompute: tuple[str, ...]) -> None:
    for pattern in recompute:
        try:
            if pattern not in RECOMPUTE_NAMES:
                resolve([pattern], facts.modules, "recompute")
        except PlanError as error:
            if hint := suggest(pattern.lower(), RECOMPUTE_NAMES):
                raise PlanError(f"recompute: {pattern!r} matches nothing.{hint}") from None
            names = listed(map(repr, RECOMPUTE_NAMES))
            raise PlanError(f"{error} Beside patterns for modules, it takes {names}.") from None


def microbatch_counts(
    program: Program, layouts: Mapping[Value, Layout], round_ranks: int = 1
) -> list[int]:
    """List the counts that divide every rank's batch, given the inputs' `layouts`.

    Under virtual stages, they must also make equal rounds on a pipeline of `round_ranks`.
    """
    batch = math.gcd(*_rank_batches(program, layouts)) or 1
    small = [count for count in range(1, math.isqrt(batch) + 1) if batch % count == 0]
    counts = sorted({*small, *(batch // count for count in small)})
    return [count for count in counts if makes_equal_rounds(count, round_ranks)]


def check_microbatches(
    program: Program, layouts: Mapping[Value, Layout], count: int, round_ranks: int = 1
) -> None:
    counts = microbatch_counts(program, layouts, round_ranks)
    if count in counts:
        return
    batches = _rank_batches(program, layouts)
    if not batches:
        raise LayoutError(
            f"{program.name} has no input with a batch to split into {count} microbatches. "
            "Use microbatches=1."
        )
    nearest = sorted(counts, key=lambda each: abs(math.log(each / count)))[:_MOST_OFFERED]
    advice = f"Use microbatches={listed(sorted(nearest), 'or')}"
    if not any(batch % count for batch in batches):
        raise LayoutError(
            f"Virtual stages take the microbatches in equal rounds of at least {round_ranks}, one "
            f"for each rank of the pipeline, and {count} makes none. {advice}."
        )
    first, dim = next(iter(microbatch_dims(program).items()))
    split, total = _split_of(layouts, first, dim), first.type.shape[dim]
    axes = [term for term in split if isinstance(term, Axis)]
    over = f" over {' × '.join(f'{axis.name}={axis.size}' for axis in axes)}" if axes else ""
    step = count * math.prod(axis.size for axis in axes)
    raise LayoutError(
        f"Cannot split each replica's batch of {listed(batches, 'or')} into {count} microbatches "
        f"({first.name} has a batch of {total}{over}). {advice}, or trace with a batch of "
        f"{math.ceil(total / step) * step}."
    )


def _split_of(layouts: Mapping[Value, Layout], value: Value, dim: int) -> Split:
    return layouts[value].dims[dim] if value in layouts else ()


def _rank_batches(program: Program, layouts: Mapping[Value, Layout]) -> list[int]:
    """List the sizes that a rank's batch has. There are several where it is sharded unevenly."""
    found: set[int] = set()
    for value, dim in microbatch_dims(program).items():
        split, size = _split_of(layouts, value, dim), value.type.shape[dim]
        axes = [term for term in split if isinstance(term, Axis)]
        sizes = {size} if len(axes) == len(split) else {longest(size, split)}
        for axis in axes if len(axes) == len(split) else ():
            shards = {size: longest(size, (axis,)) for size in sizes if size}
            sizes = {each for size, shard in shards.items() for each in (shard, size % shard)}
        found |= sizes
    return sorted(found - {0})
