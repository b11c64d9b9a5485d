"""Turns each call's strategy into the call that a rank makes on its shards."""

from hp_explore.inference.passes.state import PassState, ShardedCall, replace_steps
from hp_explore.inference.solver.localise import compute_step, exchange_step
from hp_explore.inference.steps import Compute


def localise_calls(state: PassState) -> None:
    def localised(step: ShardedCall) -> Compute:
        made = compute_step(
            step.call, step.strategy, step.operands, step.results, step.stage, step.part_of
        )
        return (
            exchange_step(made, step.implementation, step.strategy) if step.implementation else made
        )

    replace_steps(state.ranks.steps, ShardedCall, localised)
