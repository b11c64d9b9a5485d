"""The part of `propagate` for branches, loops and guards, where all ranks must take one path."""

from collections.abc import Callable, Sequence

from hp_explore.graph.program import Body, Call, Region
from hp_explore.inference.passes.value_layouts import ValueLayouts
from hp_explore.inference.steps import Block, Compute, Control, Send
from hp_explore.layout import Layout, Mesh
from hp_explore.rules.per_rank import LocalCall

_SAME = "a condition must be the same on all ranks"


def add_control(
    call: Call, held: ValueLayouts, mesh: Mesh, walk: Callable[[Sequence[Call | Region]], None]
) -> None:
    """Appends the step of a `cond` or `while_loop`. `walk` appends those of a body's nodes."""
    region, is_cond = call.region, call.op.name == "cond"

    def block(body: Body, given: list[Layout], wanted: list[Layout] | None, because: str) -> Block:
        with held.block() as steps:
            arguments = tuple(map(held.add, body.arguments, given))
            walk(body.nodes)
            wanted = wanted or [held.current[value].layout for value in body.results]
            results = tuple(
                held.required(value, layout, region, because)
                for value, layout in zip(body.results, wanted, strict=True)
            )
        # Stages exchange values whichever way a condition goes.
        held.steps += [step for step in steps if isinstance(step, Send)]
        return Block(arguments, [step for step in steps if not isinstance(step, Send)], results)

    layouts = [held.current[value].layout for value in call.operands]
    if is_cond:
        layouts[0] = Layout.replicated(mesh, layouts[0].ndim)
    else:
        layouts = [layout.with_partials() for layout in layouts]
    operands = tuple(
        held.required(value, layout, region, _SAME if is_cond else "a loop carries it")
        for value, layout in zip(call.operands, layouts, strict=True)
    )
    first, second = call.bodies
    if is_cond:
        agree = "both branches must give the same layout"
        one = block(first, layouts[1:], None, agree)
        made = [local.layout for local in one.results]
        other = block(second, layouts[1:], made, agree)
    else:
        one = block(first, layouts, [Layout.replicated(mesh, first.results[0].type.ndim)], _SAME)
        made = layouts
        other = block(second, layouts, made, "each iteration starts from one layout")
    results = tuple(map(held.add, call.results, made))
    held.steps.append(Control(call, operands, results, (one, other), region, held.stage))


def add_guard(call: Call, held: ValueLayouts, mesh: Mesh) -> None:
    """Appends the step in which each rank checks a value that Python read in the trace."""
    layouts = [held.current[value].layout for value in call.operands]
    # That all elements are true, or that none is, each rank can check on its partial result.
    enough = {"min" if call.observed else "max"} if isinstance(call.observed, bool) else None
    if len(layouts) != 1 or set(layouts[0].partial.values()) != enough or layouts[0].split_axes:
        layouts = [Layout.replicated(mesh, layout.ndim) for layout in layouts]
    because = "Python reads its value, and all ranks must take the same path"
    operands = tuple(
        held.required(value, layout, call.region, because)
        for value, layout in zip(call.operands, layouts, strict=True)
    )
    local = LocalCall(call.op.fn, call.op.args, call.op.kwargs)
    why = "Each rank checks that Python reads what it did in the trace."
    held.steps.append(Compute(call, local, operands, (), call.region, why, stage=held.stage))
