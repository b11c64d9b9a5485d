"""Recurrent layers and their cells."""

from hp_explore.graph.torch_private import tree_leaves
from hp_explore.rules.binding import Bound
from hp_explore.rules.registry import rule
from hp_explore.rules.rule import Dim, Rule

_BECAUSE = "each sequence of the batch is run on its own"


@rule("lstm gru rnn_tanh rnn_relu")
def layers(call: Bound) -> Rule:
    """The batch may be split, unless its sequences are packed."""
    steps: list[Dim] = ["batch", "step", None] if call.batch_first else ["step", "batch", None]
    state: list[Dim] = [None, "batch", None]
    operands = dict.fromkeys(tree_leaves(call.hx), state) | {call.input: steps}
    made = call.rule(operands, steps, *[state] * (len(call.op.results) - 1), because=_BECAUSE)
    made = made.whole(["step"], "each step needs the state of the one before")
    tokens = call.input.shape[0] * call.input.shape[1]
    return made.costing(2 * tokens * sum(weight.numel for weight in call.params))


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def cell(call: Bound) -> Rule:
    """The batch may be split."""
    rows: list[Dim] = ["batch", None]
    made = call.rule(
        dict.fromkeys(tree_leaves([call.input, call.hx]), rows), rows, because=_BECAUSE
    )
    return made.costing(2 * call.input.shape[0] * (call.w_ih.numel + call.w_hh.numel))
