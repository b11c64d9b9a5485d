"""ZeRO: shard optimizer state (1), gradients (2) and weights (3, or FSDP) over the replicas."""

from hp_explore.layout import Axis
from hp_explore.layout.layout import shard_further
from hp_explore.planning.presets.draft import DraftPlan


def shard_state(draft: DraftPlan, axis: Axis, stage: int) -> None:
    for value in draft.program.params.values():
        used = draft.stored(value)
        if not value.type.ndim or axis in used.axes:
            continue
        smaller = shard_further(used, value.type.shape, axis)
        if stage == 3:
            # Gradients and optimizer state follow the stored layout.
            draft.params[value], draft.params_used[value] = smaller, used
        elif value.type.requires_grad:
            draft.optimizer[value] = smaller
            if stage == 2:
                draft.grads[value] = smaller
