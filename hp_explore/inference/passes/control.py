"""Branches and loops: a condition is the same on all ranks, and every way ends in one layout."""

from collections.abc import Callable, Sequence

from hp_explore.graph.program import Body, Call, Region
from hp_explore.inference.passes.insert_reshards import ValueLayouts
from hp_explore.inference.steps import Block, Control, Send
from hp_explore.layout import Layout, Mesh

_WHOLE = "a condition must be the same on all ranks"


def add_control(
    call: Call, held: ValueLayouts, mesh: Mesh, walk: Callable[[Sequence[Call | Region]], None]
) -> None:
    """Append the step of a `cond` or `while_loop`. `walk` appends those of a body's nodes."""
    region, is_cond = call.region, call.op.name == "cond"

    def block(body: Body, given: list[Layout], wanted: list[Layout] | None, because: str) -> Block:
        with held.block() as steps:
            arguments = tuple(
                held.add(v, at, held.stage) for v, at in zip(body.arguments, given, strict=True)
            )
            walk(body.nodes)
            wanted = wanted or [held.home[value].layout for value in body.results]
            results = tuple(
                held.required(value, layout, region, because)
                for value, layout in zip(body.results, wanted, strict=True)
            )
        # Stages exchange values whichever way a condition goes.
        held.steps += [step for step in steps if isinstance(step, Send)]
        return Block(arguments, [step for step in steps if not isinstance(step, Send)], results)

    layouts = [held.home[value].layout for value in call.operands]
    if is_cond:
        layouts[0] = Layout.replicated(mesh, layouts[0].ndim)
    else:
        layouts = [layout.with_partials() for layout in layouts]
    operands = tuple(
        held.required(value, layout, region, _WHOLE if is_cond else "a loop carries it")
        for value, layout in zip(call.operands, layouts, strict=True)
    )
    first, second = call.bodies
    if is_cond:
        agree = "both branches must give the same layout"
        one = block(first, layouts[1:], None, agree)
        made = [local.layout for local in one.results]
        other = block(second, layouts[1:], made, agree)
    else:
        one = block(first, layouts, [Layout.replicated(mesh, first.results[0].type.ndim)], _WHOLE)
        made = layouts
        other = block(second, layouts, made, "each iteration starts from one layout")
    results = tuple(held.add(v, at, held.stage) for v, at in zip(call.results, made, strict=True))
    held.steps.append(Control(call, operands, results, (one, other), region, held.stage))
