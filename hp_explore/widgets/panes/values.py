"""The numbers that each rank holds, from the last run."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from markupsafe import Markup

from hp_explore.errors import RunError
from hp_explore.graph import interpret
from hp_explore.graph.program import Program, Value
from hp_explore.views.html.markup import Child, button, do, join, note, tag, waiting
from hp_explore.views.layout.layout_summary import layout_html
from hp_explore.views.program.tensors import ShownTensor
from hp_explore.widgets.panes.running import last_run
from hp_explore.widgets.panes.tensors import with_cards
from hp_explore.widgets.registry import tab
from hp_explore.widgets.session import Session

if TYPE_CHECKING:
    from hp_explore.targets import Run

_MOST_TENSORS = 8
_MOST_ELEMENTS = 1 << 20


@tab("Values", order=20)
def values(session: Session) -> Child:
    run, backward = last_run(session), session.phase == "backward"
    if run is None or (backward and not run.backward):
        if "run" in session.jobs.running:
            return waiting()
        return tag(
            "div",
            note("The numbers on each rank come from a run."),
            button("Run now", do("run_plan")),
            cls="hpx-row",
        )
    tensors = [tensor for side in with_cards(session) for tensor in side[:_MOST_TENSORS]]
    program = session.program
    html = session.derived(
        f"values {session.edition} {id(run)} {[tensor.name for tensor in tensors]}",
        lambda progress: _tensors(program, run, tensors),
        now=not run.mismatch
        and session.is_small
        and all(tensor.value.type.numel <= 4096 for tensor in tensors),
    )
    return waiting() if html is None else tag("div", html, cls="hpx-values")


def _tensors(program: Program, run: Run, tensors: list[ShownTensor]) -> Markup:
    if run.is_twin:
        return note("The run was of a scaled-down model, whose tensors have other shapes.")
    truth = _unsharded(program) if run.mismatch else {}
    return join(
        tag(
            "section",
            tag("header", tag("b", tensor.name), layout_html(tensor.layout), cls="hpx-row"),
            _numbers(run, tensor, truth.get(tensor.value)),
        )
        for tensor in tensors
    )


def _unsharded(program: Program) -> dict[Value, torch.Tensor]:
    """Every unsharded value, or none if the run drew random numbers or filled in meta tensors."""
    is_real = all(value.data is not None and value.data.is_cpu for value in program.sources)
    if not is_real or any(call.op.random or call.bodies for call in program.calls):
        return {}
    with torch.no_grad():
        return interpret(program)


def _numbers(run: Run, tensor: ShownTensor, truth: torch.Tensor | None) -> Child:
    from hp_explore.views.layout.shards import values_html

    if tensor.value.type.numel > _MOST_ELEMENTS:
        return note("Too large to show. In a cell, explorer.sharded.run().fetch(name) gives it.")
    is_gradient = tensor.role == "gradient"
    if is_gradient and tensor.value.producer:
        return note("A run keeps the gradients of inputs and parameters only.")
    try:
        layout = run.grad_layout(tensor.value) if is_gradient else run.layout(tensor.local)
        shards = run.fetch_grad(tensor.value) if is_gradient else run.fetch(tensor.local)
    except RunError as error:
        return note(str(error))
    other = layout != tensor.layout and note("After its reduction: ", layout_html(layout))
    return other, values_html(layout, tensor.shape, shards, None if is_gradient else truth)
