"""`hp.explore`: checks its arguments, traces if need be, and opens the explorer."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from IPython.display import DisplayHandle, display

from hp_explore.capture import trace
from hp_explore.errors import LayoutError, PlanError, TraceError
from hp_explore.graph import Program
from hp_explore.layout import Mesh
from hp_explore.plan import Plan
from hp_explore.plan.plan import pinned_layouts
from hp_explore.sharded import Sharded
from hp_explore.widgets import kernel
from hp_explore.widgets.explorer import Explorer
from hp_explore.widgets.gallery import examples
from hp_explore.widgets.gallery.models import well_known
from hp_explore.widgets.gallery.saved_calls import harmless_call
from hp_explore.widgets.plan_edits import on_mesh
from hp_explore.widgets.session import Session
from hp_explore.widgets.step_edits import with_dividing_microbatches

_SECONDS_BETWEEN_REPORTS = 0.5
_COST_OPTIONS = ("hardware", "training", "recompute", "optimizer", "trainer")


def explore(
    fn_or_module: Any = None,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    mesh: Mesh | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    cost: Mapping[str, Any] | None = None,
    **options: Any,
) -> Explorer:
    """Open the explorer on a function, a module, a model's id, a `Program` or a `Sharded`.

    With none, it opens a gallery of operators and models; a title from there, such as
    "Llama 3 8B", opens that model. `args`, `kwargs` and `options` go to `trace`.
    `plan` may be the path of a plan file; with `mesh` too, its pins are applied to that mesh.
    `cost` has the arguments of `Sharded.cost` that estimates start with, such as `hardware`.
    """
    if mesh is not None and not isinstance(mesh, Mesh):
        raise LayoutError(f"mesh= takes a Mesh such as Mesh(dp=2, tp=4), not {mesh!r:.60}.")
    if isinstance(plan, str | os.PathLike):
        plan = Plan.load(plan)
    elif plan is not None and not isinstance(plan, Plan):
        raise PlanError(f"plan= takes a Plan or a plan file's path, not {plan!r:.60}.")
    is_traced = fn_or_module is None or isinstance(fn_or_module, Program | Sharded)
    if is_traced and (not isinstance(args, tuple | list) or args or kwargs or options):
        raise TraceError(
            "Arguments and options are for a function, a module or a model's id that is still to "
            "be traced. Give the mesh and the plan by name: mesh=, plan=."
        )
    if isinstance(fn_or_module, Sharded):
        fn_or_module, plan = fn_or_module.program, plan or fn_or_module.plan
    if cost is not None and not (isinstance(cost, Mapping) and set(cost) <= set(_COST_OPTIONS)):
        raise PlanError(f"cost= takes a dict of {', '.join(_COST_OPTIONS)}; not {cost!r:.60}.")
    given = plan
    if plan and mesh and mesh != plan.mesh:
        plan = on_mesh(plan, mesh)
    has_mesh, mesh = mesh is not None, mesh or examples.MESH

    call = None
    if fn_or_module is None:
        call = harmless_call(plan) or examples.FEATURED[0].call()
        if plan and plan.model and plan.model.name not in (None, call.text):
            raise PlanError(
                f"The plan was made for {plan.model.name}, and opening a plan runs nothing in it. "
                "Pass that function or model too, as in explore(model, args, plan=plan). For a "
                "call that was typed in the gallery, use Load there, which shows it and asks."
            )
        if plan and plan.model and plan.model.inputs:
            call = call.edited(call.text, plan.model.inputs)
        (call, program), plan = call.traced(), plan or examples.FEATURED[0].plan(mesh)
    elif (known := well_known(fn_or_module)) and not os.path.exists(fn_or_module):
        if args or kwargs or options:
            raise TraceError(f"{known.title} comes with its batch. Change that in the Step menu.")
        with _counting_calls() as progress:
            program = known.traced(progress)
        plan = plan or (Plan(mesh) if has_mesh else known.plan_for(program))
    elif isinstance(fn_or_module, Program):
        program = fn_or_module
    else:
        with _counting_calls() as progress:
            program = trace(fn_or_module, args, kwargs, progress=progress, **options)
    if plan and given and given.mesh != plan.mesh:
        plan = with_dividing_microbatches(plan, program)
    session = Session(
        program,
        plan or Plan(mesh),
        call,
        cost_options=_checked_cost_options(program, cost) if cost else None,
        is_ready_made=given is None,
    )
    if given and given.mesh != session.plan.mesh:
        session.notice = _losses_on_mesh(given, session.plan.mesh)
        if (count := session.plan.microbatches) != given.microbatches:
            session.notice.append(f"Changed the microbatches from {given.microbatches} to {count}.")
    return Explorer(session)


def _losses_on_mesh(plan: Plan, mesh: Mesh) -> list[str]:
    """Sentences on what a plan loses when it is applied to another mesh."""
    used = {axis.name for _, layout in pinned_layouts(plan) for axis in layout.axes}
    used |= {plan.pipeline.axis} if plan.pipeline else set()
    lost = [
        f"This mesh has no {name}, so what the plan split over {name} is no longer split."
        for name in plan.mesh.shape
        if name in used and name not in mesh.shape
    ]
    if not isinstance(plan.mesh.ranks, range) and plan.mesh.ranks != mesh.ranks:
        lost.append("The ranks are those of this mesh, and not those that the plan lists.")
    return lost


def _checked_cost_options(program: Program, cost: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `cost=`, validated and in the forms that the screen's menus use."""
    from hp_explore.cost.settings import settings_for

    settings = settings_for(program, **cost)
    trainer = settings.trainer.name if isinstance(cost.get("trainer"), str) else None
    read = {"hardware": settings.hardware, "recompute": settings.recompute}
    return {**cost, **read} | ({"trainer": trainer} if trainer else {})


@contextlib.contextmanager
def _counting_calls() -> Iterator[Callable[[int], None]]:
    """Give a callback that shows the progress of a long trace under the cell."""
    line: DisplayHandle | None = None
    reported = time.monotonic()

    def progress(calls: int) -> None:
        nonlocal line, reported
        if kernel.cell_is_running() and time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
            text = {"text/plain": f"Tracing: {calls:,} calls so far. Interrupt the kernel to stop."}
            if line:
                line.update(text, raw=True)
            else:
                line = display(text, raw=True, display_id=True)
            reported = time.monotonic()

    try:
        yield progress
    finally:
        if line:
            line.update({"text/plain": ""}, raw=True)
