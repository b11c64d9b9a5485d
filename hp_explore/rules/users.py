"""Rules that users give their own operators."""

import inspect
from collections.abc import Callable
from typing import Any

from hp_explore.capture.leaf_functions import set_leaf_function
from hp_explore.capture.record import is_operator
from hp_explore.errors import LayoutError
from hp_explore.graph.op_names import is_users_operator, op_name
from hp_explore.rules.registry import set_rule
from hp_explore.rules.signature import read_signature


def register_rule(op: Callable[..., Any], signature: str | None) -> None:
    """Tell inference how your own operator may be split: `register_rule(op, "i k, k j -> i j")`.

    `op` is a `torch.library` operator, an `autograd.Function`, one of torch's operators, or a
    plain function, which later traces then record as one call. A later rule replaces an earlier
    one, and None removes yours. Check a rule with `Sharded.run`.
    """
    rule = None if signature is None else read_signature(signature)
    if inspect.isfunction(op) and is_users_operator(op_name(op)):
        set_leaf_function(op, rule is not None)
        set_rule(op, rule)
    elif is_operator(op):
        set_rule(op_name(op), rule)
    else:
        raise LayoutError(
            f"A rule belongs to a function, a torch.library operator or an autograd.Function, not "
            f"to {op!r:.80}. For a module or a method, give the rule to a function that it calls."
        )
