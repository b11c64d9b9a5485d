"""Reads the degrees off an inferred plan, and says where it differs from the standard one."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from hp_explore.errors import ExploreError
from hp_explore.graph.program import Program, Value
from hp_explore.graph.wording import module_words
from hp_explore.inference import RankProgram, list_collectives, partition
from hp_explore.inference.analysis.input_dims import microbatch_dims
from hp_explore.inference.steps import Reshard, steps_of_kind
from hp_explore.layout import Layout
from hp_explore.layout.split import axes_of
from hp_explore.plan import Plan
from hp_explore.plan.layer_numbers import fold_layers
from hp_explore.planning.presets.experts import expert_stacks
from hp_explore.planning.standard.record import ATTENTION_WORDS, StandardPlan
from hp_explore.schedule.orders import schedule_of

_MOST_DIFFERENCES = 4


class Recognised(NamedTuple):
    standard: StandardPlan
    differences: list[str]  # None, if the plan is that standard one.


def recognise(
    ranks: RankProgram, build: Callable[[StandardPlan, Program], Plan] = StandardPlan.plan_for
) -> Recognised:
    """Find the standard plan that is most like this one. `build` makes a trainer's own layouts."""
    read, found = _degrees(ranks), list[Recognised]()
    sequences = (True, False) if read.tensor else (False,)
    kinds = ATTENTION_WORDS if read.context else (read.attention,)
    for sequence, attention in itertools.product(sequences, kinds):
        standard = read._replace(sequence=sequence, attention=attention)
        with contextlib.suppress(ExploreError):
            plan = build(standard, ranks.program)
            same = plan == ranks.plan.replace(rules=None)
            other = ranks if same else partition(ranks.program, plan)
            found.append(Recognised(standard, [] if same else list(_differences(ranks, other))))
            if not found[-1].differences:
                break
    if not found:
        return Recognised(read, [f"The model has no standard plan with {read.words()}."])
    standard, differences = min(found, key=lambda each: len(each.differences))
    return Recognised(standard, differences[:_MOST_DIFFERENCES])


def _degrees(ranks: RankProgram) -> StandardPlan:
    program, plan, sources = ranks.program, ranks.plan, ranks.sources
    used = {value: sources[value].local.layout for value in program.params.values()}
    for step in steps_of_kind(Reshard, ranks.steps):
        if step.source.value in used and step.communicates:
            used[step.source.value] = step.target.layout

    def names(layouts: Iterable[Layout | None]) -> set[str]:
        return {axis.name for layout in layouts if layout for axis in layout.split_axes}

    def first(among: set[str]) -> str | None:
        return next((name for name in reversed([*plan.mesh.shape]) if name in among), None)

    batch = {
        axis.name
        for value, dim in microbatch_dims(program).items()
        for axis in axes_of(sources[value].local.layout.dims[dim])
    }
    tokens = names(sources[value].local.layout for value in program.inputs.values()) - batch
    stacks = expert_stacks(program) & used.keys()
    expert = first({axis.name for stack in stacks for axis in axes_of(used[stack].dims[0])})
    tensor = first(names(layout for value, layout in used.items() if value not in stacks) - batch)
    context = first(tokens - {tensor})
    copies = batch | {context}
    zero, sharded = 0, set[str]()
    parts: list[Callable[[Value], Layout | None]] = [
        lambda value: sources[value].optimizer,
        lambda value: sources[value].grad,
        lambda value: sources[value].local.layout,
    ]
    for stage, part in enumerate(parts, 1):
        further = [names([part(value)]) - names([layout]) for value, layout in used.items()]
        if over := set[str]().union(*further) & copies:
            zero, sharded = stage, sharded | over
    batch -= {expert}
    data = first(batch & sharded if zero else batch)
    pipeline = plan.pipeline if plan.pipeline and plan.pipeline.starts else None
    stages: dict[str, Any] = {}
    if pipeline:
        stages = {"pipeline": pipeline.axis, "starts": pipeline.starts}
        stages["virtual_stages"] = virtual = schedule_of(plan).virtual_stages
        is_1f1b = pipeline.schedule == "interleaved" and virtual == 1
        stages["schedule"] = "1f1b" if is_1f1b else pipeline.schedule
    return StandardPlan(
        plan.mesh,
        replicate=first(batch - {data}),
        data=data,
        expert=expert,
        context=context,
        tensor=tensor,
        zero=zero,
        microbatches=plan.microbatches,
        recompute=plan.recompute,
        precision=plan.precision,
        loss_chunks=plan.loss_chunks,
        **stages,
    )


def _differences(ours: RankProgram, theirs: RankProgram) -> Iterator[str]:
    said = set[object]()
    others = {value.name: source for value, source in theirs.sources.items()}
    for value in (*ours.program.inputs.values(), *ours.program.params.values()):
        own, other = ours.sources[value], others[value.name]
        pairs = {
            "": (own.local.layout, other.local.layout),
            "the gradient of ": (own.grad, other.grad),
            "the optimizer's state for ": (own.optimizer, other.optimizer),
        }
        for what, (given, usual) in pairs.items():
            if given != usual and (key := fold_layers(value.name)) not in said:
                said.add(key)
                yield f"The plan has {what}{value.name} as {given}, and it would have {usual}."
    own_sent, other_sent = _sent(ours), _sent(theirs)
    for sent, words in (
        (own_sent - other_sent, "The plan has {}, which it would not send."),
        (other_sent - own_sent, "It would send {}, which the plan does not have."),
    ):
        for (kind, axes, _, phase), module in sent:
            if (place := (kind, axes, phase, fold_layers(module))) not in said:
                said.add(place)
                what = f"{kind.replace('_', '-')} over {', '.join(axes)} in {module_words(module)}"
                yield words.format(f"a {phase} {what}")


def _sent(ranks: RankProgram) -> Counter[tuple[Any, str]]:
    """Count the collectives. Each goes by the layer around it, wherever in that it is issued."""
    return Counter(
        ((each.kind, each.axes, each.bytes, each.phase), _layer_of(each.module))
        for each in list_collectives(ranks)
    )


def _layer_of(module: str) -> str:
    parts = module.split(".")
    numbered = next((at for at, part in enumerate(parts) if part.isdigit()), -1)
    return ".".join(parts[: numbered + 1])
