"""ZeRO: split optimizer state, then gradients, then the parameters themselves, over replicas."""

from hp_explore.graph.program import Value
from hp_explore.layout import Axis, Layout
from hp_explore.planning.presets.draft import Draft


def split_state(draft: Draft, axis: Axis, stage: int) -> None:
    for value in draft.program.params.values():
        used = draft.params.get(value, draft.whole(value))
        if not value.type.ndim or axis in used.axes:
            continue
        smaller = cut_further(value, used, axis)
        if stage == 3:
            # Gradients and optimizer state follow the stored layout.
            draft.params[value], draft.params_used[value] = smaller, used
        elif value.type.requires_grad:
            draft.optimizer[value] = smaller
            if stage == 2:
                draft.grads[value] = smaller


def cut_further(value: Value, layout: Layout, axis: Axis) -> Layout:
    """Along the first dimension, as `fully_shard` does, unless that would leave ranks empty."""
    local = layout.local_shape(value.type.shape)
    dim = 0 if local[0] >= axis.size else local.index(max(local))
    return layout.with_dim(dim, (*layout.dims[dim], axis))
