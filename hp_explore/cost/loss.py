"""The cross-entropy of a language model that was traced without one."""

from typing import NamedTuple

from hp_explore.cost.step_costs import StepCosts


class LossCosts(NamedTuple):
    """Bytes and seconds for one microbatch."""

    saved: float = 0
    gradients: float = 0
    forward: float = 0
    backward: float = 0


def implied_loss_costs(costs: StepCosts) -> LossCosts:
    """Price it as transformers computes it, or as one kernel on the logits as they are."""
    if (logits := costs.implied_loss) is None:
        return LossCosts()
    size, seconds = costs.size(logits), costs.settings.device.pointwise
    if costs.settings.trainer.fuses_loss:
        return LossCosts(size, size, seconds(size), seconds(2 * size))
    # A float32 copy and its log-softmax, which is saved; then a gradient for each of the two.
    wide = size / logits.value.type.dtype.itemsize * 4
    return LossCosts(wide, 2 * wide, seconds(size + 3 * wide), seconds(size + 3 * wide))
