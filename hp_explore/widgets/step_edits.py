"""Edits of a plan's training step. Each returns a new plan.

Presets and estimates are imported where they are used, so that the first paint does not wait.
"""

from hp_explore.graph.program import Program
from hp_explore.inference.steps import RankProgram, Reshard, steps_of_kind
from hp_explore.plan import Pipeline, Plan


def virtual_stages(plan: Plan) -> int:
    pipeline = plan.pipeline
    return (len(pipeline.starts) + 1) // plan.mesh.shape[pipeline.axis] if pipeline else 1


def with_step_of(old: Plan, plan: Plan) -> Plan:
    """`plan` with the settings of `old` that hold for any layouts and any mesh."""
    step = {"recompute": old.recompute, "precision": old.precision, "loss_chunks": old.loss_chunks}
    return plan.replace(**step)


def with_dividing_microbatches(plan: Plan, program: Program, most: int = 0) -> Plan:
    """The plan with as many microbatches as divide its batch, up to `most` or its own count."""
    if (most := most or plan.microbatches) == 1 == plan.microbatches:
        return plan
    from hp_explore.cost.advice.plan_edits import with_microbatches

    return with_microbatches(plan, program, most)


def restaged(plan: Plan, program: Program, axis: str, schedule: str, virtual: int) -> Plan:
    """The plan with the model split anew into `virtual` stages for each rank along `axis`."""
    from hp_explore.planning.presets.draft import DraftPlan
    from hp_explore.planning.presets.stages import split_into_stages

    starts: tuple[str, ...] = ()
    if plan.mesh.shape[axis] > 1:
        starts = split_into_stages(DraftPlan(program, plan.mesh), plan.mesh.axis(axis), virtual)
    staged = plan.replace(pipeline=Pipeline(axis, starts, 1, schedule))
    return with_dividing_microbatches(staged, program, plan.microbatches)


def with_sequence_parallelism(ranks: RankProgram) -> Plan:
    """The plan with its tensor-parallel all-reduces split as the preset does; if none, as it is."""
    from hp_explore.planning.presets.borders import pin_block_borders
    from hp_explore.planning.presets.draft import DraftPlan
    from hp_explore.planning.presets.tensor import shard_weights

    plan, program = ranks.plan, ranks.program
    reshards = list(steps_of_kind(Reshard, ranks.steps))
    used = {value: ranks.sources[value].local.layout for value in program.params.values()}
    used |= {it.source.value: it.target.layout for it in reshards if it.source.value in used}
    sharding = {axis for layout in used.values() for axis in layout.split_axes}
    hops = (hop for it in reshards if it.source.value.type.ndim > 2 for hop in it.forward)
    reduced = (axis for hop in hops if hop.kind == "all_reduce" for axis in hop.axes)
    if (axis := next((each for each in reduced if each in sharding), None)) is None:
        return plan
    draft = DraftPlan(program, plan.mesh)
    draft.inputs = {value: ranks.sources[value].local.layout for value in program.inputs.values()}
    columns = shard_weights(draft, axis)
    draft.params = used
    pin_block_borders(draft, axis, columns, sequence=True)
    borders = draft.plan()
    sections = ("module_inputs", "module_outputs", "values")
    return plan.replace(**{name: getattr(plan, name) | getattr(borders, name) for name in sections})
