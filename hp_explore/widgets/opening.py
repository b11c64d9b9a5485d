"""`explore`, the way into the explorer."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from IPython.display import DisplayHandle, display

from hp_explore.errors import LayoutError, PlanError, TraceError
from hp_explore.graph import Program, trace
from hp_explore.layout import Mesh
from hp_explore.plan import Plan
from hp_explore.sharded import Sharded
from hp_explore.widgets import gallery, kernel
from hp_explore.widgets.edits import on_mesh
from hp_explore.widgets.explorer import Explorer
from hp_explore.widgets.session import Session

_SECONDS_BETWEEN_REPORTS = 0.5


def explore(
    fn_or_module: Any = None,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    mesh: Mesh | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    **options: Any,
) -> Explorer:
    """Open the explorer on a function, a module, a model's id, a `Program` or a `Sharded`.

    With none, it opens a gallery of operators. `args`, `kwargs` and `options` go to `trace`.
    `plan` may be the path of a plan file; with `mesh` too, its pins move to that mesh.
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
    if plan and mesh and mesh != plan.mesh:
        plan = on_mesh(plan, mesh)
    mesh = mesh or gallery.MESH

    origin = None
    if fn_or_module is None:
        origin = gallery.made_for(plan) or gallery.FEATURED[0].call()
        if plan and plan.model and plan.model.name not in (None, origin.text):
            raise PlanError(
                f"The plan was made for {plan.model.name}, and opening a plan runs nothing in it. "
                "Pass that function or model too, as in explore(model, args, plan=plan)."
            )
        program, plan = origin.trace(), plan or gallery.FEATURED[0].plan(mesh)
    elif isinstance(fn_or_module, Program):
        program = fn_or_module
    else:
        with _counting_calls() as progress:
            program = trace(fn_or_module, args, kwargs, progress=progress, **options)
    return Explorer(Session(program, plan or Plan(mesh), origin))


@contextlib.contextmanager
def _counting_calls() -> Iterator[Callable[[int], None]]:
    """A line under the cell while a long trace lasts."""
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
