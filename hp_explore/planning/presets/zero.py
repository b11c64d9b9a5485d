"""ZeRO: shard optimizer state (1), gradients (2) and weights (3, or FSDP) over the replicas."""

from collections.abc import Sequence

from hp_explore.layout import Axis
from hp_explore.layout.layout import shard_further
from hp_explore.planning.presets.draft import DraftPlan


def shard_state(draft: DraftPlan, axes: Sequence[Axis], stage: int) -> None:
    """Shard each weight's state over those of `axes` along which ranks hold copies of it."""
    for value in draft.program.params.values():
        smaller = used = draft.stored(value)
        for axis in axes if value.type.ndim else ():
            if axis not in used.axes:
                smaller = shard_further(smaller, value.type.shape, axis)
        if smaller == used:
            continue
        if stage == 3:
            # Gradients and optimizer state follow the stored layout.
            draft.params[value], draft.params_used[value] = smaller, used
        elif value.type.requires_grad:
            draft.optimizer[value] = smaller
            if stage == 2:
                draft.grads[value] = smaller
