"""Expert parallelism: each rank has some of the experts, and tokens travel to them."""

from hp_explore.errors import PlanError
from hp_explore.inference.passes.experts import stack_of
from hp_explore.layout import Axis
from hp_explore.planning.presets.draft import DraftPlan
from hp_explore.planning.presets.sizes import divisors, does_not_divide


def shard_experts(draft: DraftPlan, axis: Axis) -> None:
    routings = dict.fromkeys(draft.facts.routings.values())
    if not routings:
        raise PlanError(
            f"{draft.program.name} has no experts for expert= to shard. They are found where "
            "tokens are sorted by expert, multiplied with grouped_mm, and put back in order."
        )
    for routing in routings:
        for stack in filter(None, map(stack_of, routing.weights)):
            experts = stack.type.shape[0]
            if experts % axis.size:
                call = next(iter(routing.parts))
                raise does_not_divide(call, f"{experts} experts", axis, divisors(experts))
            draft.params[stack] = draft.replicated(stack).with_dim(0, (axis,))
