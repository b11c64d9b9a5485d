"""Which standard plans each trainer can run, and the nearest to one that it cannot.

These follow from the sources of Megatron-LM 0.20, torchtitan 0.2.2 and accelerate 1.16.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hp_explore.display import listed
from hp_explore.graph.program import Program
from hp_explore.inference.analysis.input_dims import input_sizes, microbatch_dims
from hp_explore.inference.analysis.program_facts import facts_of
from hp_explore.plan.pipeline import SCHEDULES, makes_equal_rounds
from hp_explore.plan.precision import PRECISIONS, Precision, precision_text
from hp_explore.plan.step import RECOMPUTE_NAMES
from hp_explore.planning.standard.record import (
    ATTENTION_WORDS,
    AXIS_NAMES,
    SCHEDULE_WORDS,
    StandardPlan,
    layer_names,
    layers_by_stage,
    recomputing_every,
    recomputing_first,
)
from hp_explore.schedule.recompute import recomputation_of

Check = Callable[[StandardPlan, Program], Iterator[str]]

USUAL_ORDER = tuple(AXIS_NAMES)
PIPELINE_INSIDE_DATA = ("replicate", "data", "pipeline", "expert", "context", "tensor")
_HALF_GRADIENTS = tuple(Precision(each, reduce=each) for each in ("bfloat16", "float16"))
_WHOLLY_HALF = tuple(Precision("bfloat16", "bfloat16", each) for each in ("float32", "bfloat16"))


def _nothing(standard: StandardPlan, program: Program) -> Iterator[str]:
    yield from ()


@dataclass(frozen=True)
class Limits:
    title: str
    roles: tuple[str, ...] = USUAL_ORDER
    orders: tuple[tuple[str, ...], ...] = (USUAL_ORDER,)
    zero: tuple[int, ...] = (0, 1, 2, 3)
    schedules: tuple[str, ...] = SCHEDULES
    attention: tuple[str, ...] = tuple(ATTENTION_WORDS)
    sequence: tuple[bool, ...] = (True, False)
    recompute: tuple[str, ...] = ("layers",)
    recomputes_first_layers: bool = False  # Of each stage.
    recomputes_every_nth: bool = False
    precisions: tuple[Precision, ...] = tuple(PRECISIONS.values())
    # Why a role is not among `roles`, where the trainer has something of that name.
    unlike: tuple[tuple[str, str], ...] = (("replicate", "It has no HSDP."),)
    any_layouts: bool = False  # It runs every plan, so nothing here limits it.
    # Further reasons: those that follow from the layouts alone, and those of the step.
    of_layouts: Check = _nothing
    of_step: Check = _nothing


def global_batch(program: Program) -> int:
    return next((value.type.shape[dim] for value, dim in microbatch_dims(program).items()), 1)


def _whole_heads(standard: StandardPlan, program: Program) -> Iterator[str]:
    config, degree = getattr(program.root.callee, "config", None), standard.degree("tensor")
    heads = getattr(config, "num_key_value_heads", None)
    if isinstance(heads, int) and heads % degree:
        yield f"It shards whole KV heads, and tensor parallelism of {degree} splits {heads}."
    parts = (degree if standard.sequence else 1) * standard.degree("context")
    parts *= 2 if standard.context else 1  # To balance causal attention.
    if (tokens := input_sizes(program)[1]) and tokens % parts:
        yield f"It cuts each sequence into {parts} equal parts, and there are {tokens} tokens."
    if standard.expert and standard.context and not standard.experts_share:
        yield "Its groups of experts take the ranks of context parallelism first."


def _megatron_layouts(standard: StandardPlan, program: Program) -> Iterator[str]:
    yield from _whole_heads(standard, program)
    config, tensor = getattr(program.root.callee, "config", None), standard.degree("tensor")
    if facts_of(program).routings and standard.tensor and not standard.sequence:
        yield "With experts, its tensor parallelism needs sequence parallelism."
    heads, parts = getattr(config, "num_key_value_heads", 0), tensor * standard.degree("context")
    if standard.context and standard.attention == "ulysses" and heads and heads % parts:
        yield f"Its Ulysses attention shards whole KV heads, and {parts} ranks split {heads}."
    if not is_in_order(standard, USUAL_ORDER) and (standard.expert or standard.context):
        yield "With experts or context parallelism, its pipeline is the outermost axis."


def _megatron_step(standard: StandardPlan, program: Program) -> Iterator[str]:
    ranks, count = standard.degree("pipeline"), standard.microbatches
    if standard.virtual_stages > 1 and count % ranks:
        yield f"It interleaves a multiple of {ranks} microbatches, and the plan has {count}."


def _torchtitan_layouts(standard: StandardPlan, program: Program) -> Iterator[str]:
    yield from _whole_heads(standard, program)
    if standard.pipeline and any(value.other_names for value in program.params.values()):
        yield "Its pipelines take no tied weights."


def _torchtitan_step(standard: StandardPlan, program: Program) -> Iterator[str]:
    others = standard.roles.keys() - {"data", "replicate"}
    if others and standard.holds_copies and not standard.zero:
        yield "Beside any other parallelism, its data parallelism is FSDP (ZeRO 3)."
    if others and standard.replicate and not standard.zero:
        yield "Beside any other parallelism, its replicated groups need FSDP within them."
    precision = standard.precision
    if others and not standard.holds_copies and precision and precision.compute != precision.stored:
        yield "Beside tensor or pipeline parallelism, its mixed precision needs FSDP."
    ranks, count = standard.degree("pipeline"), standard.microbatches
    if standard.schedule == "1f1b" and count < ranks:
        yield f"Its 1F1B needs {ranks} microbatches or more, and the plan has {count}."


def _accelerate_step(standard: StandardPlan, program: Program) -> Iterator[str]:
    if standard.zero != 3 and (standard.context or (standard.zero and standard.replicate)):
        yield "Its context parallelism and its replicated groups need FSDP (ZeRO 3)."


def _accelerate_layouts(standard: StandardPlan, program: Program) -> Iterator[str]:
    yield from _whole_heads(standard, program)
    if standard.context and standard.replicate and not standard.data:
        yield "Beside context parallelism, its replicated groups need a data axis to shard over."


LIMITS: Mapping[str, Limits] = {
    "torch": Limits(
        "The exported file",
        orders=(USUAL_ORDER, PIPELINE_INSIDE_DATA),
        recompute=RECOMPUTE_NAMES,
        recomputes_first_layers=True,
        any_layouts=True,
    ),
    "megatron": Limits(
        "Megatron-LM",
        orders=(USUAL_ORDER, PIPELINE_INSIDE_DATA),
        zero=(0, 1),
        schedules=("1f1b", "interleaved"),
        recompute=("attention", "layers"),
        recomputes_first_layers=True,
        precisions=(*PRECISIONS.values(), *_HALF_GRADIENTS),
        of_layouts=_megatron_layouts,
        of_step=_megatron_step,
    ),
    "torchtitan": Limits(
        "torchtitan",
        zero=(0, 3),
        schedules=("1f1b", "gpipe", "interleaved"),  # torch's zero-bubble takes no compiled layers.
        attention=("all_gather",),
        sequence=(True,),
        recomputes_every_nth=True,
        precisions=(*(PRECISIONS[name] for name in ("bf16", "fp32", "fp8")), *_WHOLLY_HALF),
        of_layouts=_torchtitan_layouts,
        of_step=_torchtitan_step,
    ),
    "accelerate": Limits(
        "accelerate",
        roles=("replicate", "data", "context"),
        unlike=(("tensor", "It leaves tensor parallelism to the format 'transformers'."),),
        attention=("all_gather", "ring"),
        sequence=(False,),
        precisions=(*(PRECISIONS[name] for name in ("bf16", "fp16", "fp32")), *_HALF_GRADIENTS),
        of_layouts=_accelerate_layouts,
        of_step=_accelerate_step,
    ),
    "nanotron": Limits(
        "nanotron",
        roles=("pipeline", "data", "tensor"),
        zero=(0, 1),
        schedules=("1f1b", "gpipe"),
        of_layouts=_whole_heads,
    ),
    "fsdp": Limits("FSDP", roles=("replicate", "data"), zero=(0, 2, 3)),
}


def layout_reasons(limits: Limits, standard: StandardPlan, program: Program) -> Iterator[str]:
    """Say why the trainer cannot run this mesh, its roles or their attention."""
    if limits.any_layouts:
        return
    mesh, roles = standard.mesh, standard.roles
    for role in (role for role in roles if role not in limits.roles):
        yield dict(limits.unlike).get(role, f"It has no {role} parallelism.")
    for name, size in mesh.shape.items():
        if size > 1 and name not in roles.values():
            yield f"It gives every device a role, and the {size} along {name} repeat each other."
    if not any(is_in_order(standard, order) for order in limits.orders):
        order = ", ".join(dict.fromkeys(roles.values()))
        yield f"It makes its own mesh, with plain ranks and the axes in the order {order}."
    if (batch := global_batch(program)) % standard.replicas:
        yield f"Its replicas get equal batches, and {standard.replicas} do not divide {batch}."
    if standard.tensor and "tensor" in limits.roles and standard.sequence not in limits.sequence:
        how = "never" if standard.sequence else "always"
        yield f"Its tensor parallelism {how} shards the sequence too."
    if standard.context and standard.attention not in limits.attention:
        kinds = listed((ATTENTION_WORDS[each] for each in limits.attention), "or")
        given = ATTENTION_WORDS[standard.attention]
        yield f"Its context parallelism is {kinds} attention, not {given}."
    yield from limits.of_layouts(standard, program)


def step_reasons(limits: Limits, standard: StandardPlan, program: Program) -> Iterator[str]:
    """Say why the trainer cannot run this ZeRO stage or schedule."""
    if limits.any_layouts:
        return
    if standard.zero not in limits.zero:
        stages = listed((stage for stage in limits.zero if stage), "or")
        yield f"It shards state as ZeRO {stages}, and the plan has ZeRO {standard.zero}."
    if standard.pipeline and standard.schedule not in limits.schedules:
        names = listed(SCHEDULE_WORDS[each] for each in limits.schedules)
        yield f"Its schedules are {names}, not {SCHEDULE_WORDS[standard.schedule]}."
    elif standard.schedule == "gpipe" and standard.virtual_stages > 1:
        yield "Its GPipe runs one stage on each rank."
    yield from limits.of_step(standard, program)


def option_reasons(limits: Limits, standard: StandardPlan, program: Program) -> Iterator[str]:
    """Say why the trainer cannot run these stage borders, recomputation, precision or loss."""
    if limits.any_layouts:
        return
    if inner := _inside_layers(standard, program):
        yield f"Its stages are made of whole layers, and one starts at {inner[0]}."
    if not _recomputes(limits, standard, program):
        parts = [*limits.recompute, *["each stage's first layers"] * limits.recomputes_first_layers]
        parts += ["every n-th layer"] * limits.recomputes_every_nth
        yield f"It recomputes {listed(parts, 'or')}, not {listed(standard.recompute)}."
    if standard.precision and standard.precision not in limits.precisions:
        yield f"It has no precision {precision_text(standard.precision)}."
    if standard.loss_chunks > 1:
        yield "It computes the loss in one piece."


def reasons(limits: Limits, standard: StandardPlan, program: Program) -> list[str]:
    checks = (layout_reasons, step_reasons, option_reasons)
    return list(dict.fromkeys(why for check in checks for why in check(limits, standard, program)))


def first_layers_recomputed(standard: StandardPlan, program: Program) -> int | None:
    """Count the layers at the start of each stage that are recomputed, if those are all."""
    if any(name in RECOMPUTE_NAMES for name in standard.recompute):
        return None
    found, stages = _modules(program, standard.recompute), layers_by_stage(program, standard.starts)
    count = max(len(found.intersection(layers)) for layers in stages)
    first = recomputing_first(program, standard.starts, count)
    return count if found == _modules(program, first) else None


def every_layer_recomputed(standard: StandardPlan, program: Program) -> int | None:
    """Give n, if each n-th layer of a rank is recomputed and nothing else."""
    found, ranks = _modules(program, standard.recompute), standard.degree("pipeline")
    stages = layers_by_stage(program, standard.starts)
    own = ([name for layers in stages[rank::ranks] for name in layers] for rank in range(ranks))
    places = (at for layers in own for at, name in enumerate(layers, 1) if name in found)
    if (every := min(places, default=None)) is None:
        return None
    pattern = recomputing_every(program, standard.starts, ranks, every)
    return every if found == _modules(program, pattern) else None


def _modules(program: Program, recompute: tuple[str, ...]) -> set[str]:
    return {each.name for each in recomputation_of(program, recompute).modules.values()}


def _recomputes(limits: Limits, standard: StandardPlan, program: Program) -> bool:
    recompute = standard.recompute
    if not recompute or (len(recompute) == 1 and recompute[0] in limits.recompute):
        return True
    if any(name in RECOMPUTE_NAMES for name in recompute):
        return False
    if limits.recomputes_every_nth and every_layer_recomputed(standard, program):
        return True
    count = first_layers_recomputed(standard, program)
    longest = max(map(len, layers_by_stage(program, standard.starts)))
    return count is not None and (limits.recomputes_first_layers or count == longest)


def _inside_layers(standard: StandardPlan, program: Program) -> list[str]:
    layers = tuple(f"{name}." for name in layer_names(program)) if standard.starts else ()
    return [start for start in standard.starts if start.startswith(layers)]


def is_in_order(standard: StandardPlan, order: tuple[str, ...]) -> bool:
    roles, mesh = standard.roles, standard.mesh
    own = [r for r in order if r in roles and not (r == "expert" and standard.experts_share)]
    names = list(dict.fromkeys(roles[role] for role in own))
    return isinstance(mesh.ranks, range) and names == [n for n in mesh.shape if n in names]


def nearest(limits: Limits, standard: StandardPlan, program: Program) -> StandardPlan | None:
    """Change as little as makes the trainer run it, on as many devices; None if that fails."""
    degrees = {role: standard.degree(role) for role in limits.roles if role != "data"}
    if standard.experts_share:
        degrees.pop("expert", None)
    # What it cannot run goes to data parallelism, one role after another.
    for dropped in (None, "context", "replicate", "pipeline", "tensor", "expert"):
        degrees.pop(dropped or "", None)
        data = standard.mesh.size // math.prod(degrees.values())
        moved = StandardPlan.of_degrees(data=data, **degrees)  # type: ignore[arg-type]
        if standard.experts_share and "expert" in limits.roles:
            shared = moved.tensor if standard.expert == standard.tensor else moved.context
            moved = moved._replace(expert=shared)
        for candidate in _adapted(limits, standard, moved, program):
            if not reasons(limits, candidate, program):
                return candidate
    return None


def _adapted(
    limits: Limits, old: StandardPlan, new: StandardPlan, program: Program
) -> Iterator[StandardPlan]:
    """Yield `new` with the settings of `old`, or those next to them, the nearest first."""

    def kept(value: Any, allowed: tuple[Any, ...], otherwise: Any = None) -> Any:
        return value if value in allowed else otherwise or allowed[0]

    if new.tensor:
        needed = bool(facts_of(program).routings) and True in limits.sequence
        new = new._replace(sequence=needed or kept(old.sequence, limits.sequence))
    if new.context:
        new = new._replace(attention=kept(old.attention, limits.attention))
    if new.pipeline:
        schedule = "interleaved" if old.virtual_stages > 1 else kept(old.schedule, limits.schedules)
        new = new._replace(schedule=schedule, virtual_stages=old.virtual_stages, starts=old.starts)
        if _inside_layers(old, program) or schedule not in limits.schedules:
            layers, ranks = layer_names(program), new.degree("pipeline")
            starts = tuple(layers[len(layers) * stage // ranks] for stage in range(1, ranks))
            if len(layers) < ranks:
                return
            new = new._replace(schedule="1f1b", virtual_stages=1, starts=starts)
    new = new._replace(
        recompute=old.recompute,
        precision=old.precision and kept(old.precision, limits.precisions, PRECISIONS["bf16"]),
    )
    if not _recomputes(limits, new, program):
        new = new._replace(recompute=("layers",))
    batch = global_batch(program) // new.replicas
    wanted = old.microbatches * old.replicas / new.replicas  # Microbatches of the same size.
    counts = [count for count in range(1, batch + 1) if batch % count == 0]
    if new.virtual_stages > 1:
        counts = [count for count in counts if makes_equal_rounds(count, new.degree("pipeline"))]
    # A stage that shards more comes first, so that a plan that fitted still does.
    stages = sorted(limits.zero, key=lambda stage: (stage < old.zero, abs(stage - old.zero)))
    for zero in stages if new.holds_copies else (0,):
        for count in sorted(counts, key=lambda count: abs(math.log(count / wanted))):
            yield new._replace(zero=zero, microbatches=count)
