"""`search`: presets first, then an integer program on the likeliest meshes."""

from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

from hp_explore.cost.hardware import HardwareSpec, is_number
from hp_explore.cost.settings import settings_for
from hp_explore.errors import PlanError
from hp_explore.graph.program import Program
from hp_explore.layout import Mesh
from hp_explore.plan import Pins, Plan
from hp_explore.plan.plan import sharding_axes
from hp_explore.planning.search.assignments import ProgramTotals, factorisations
from hp_explore.planning.search.candidates import Candidate, Candidates, Progress
from hp_explore.planning.search.optimise import FEW_CALLS, Optimiser
from hp_explore.planning.search.preset_candidates import SMALL_PROGRAM, try_presets
from hp_explore.planning.search.problem import AutogradNeeds
from hp_explore.planning.search.results import Plans, chosen, nothing_fits
from hp_explore.rules.from_plans import as_planned

_PRESETS_ON_A_MESH, _PRESETS_ON_DEVICES = 3, 12
_MESHES_OPTIMISED = 2
_MOST_AXES = 6
_TOO_SLOW = 1.25  # A pipeline whose preset is this much slower than the best is not optimised.


def search(
    program: Program,
    mesh: Mesh | int,
    hardware: HardwareSpec = "h100",
    memory: float | None = None,
    *,
    pins: Plan | None = None,
    training: bool = True,
    recompute: bool | str | Sequence[str] | None = None,
    optimizer: str = "adam",
    trainer: str = "torch",
    time_limit: float = 30,
    progress: Progress | None = None,
) -> Plans:
    """Find the plans with the least estimated time that fit in `memory` bytes a device.

    Given a number of devices for `mesh`, it chooses the mesh too. Every plan keeps the `pins`,
    with their step.
    `hardware`, `training`, `recompute`, `optimizer` and `trainer` are as for `Sharded.cost`.
    `progress(fraction, text)` is called often, and cancels the search by raising. If nothing fits,
    a `PlanError` says by how much, and what would.
    """
    _check(program, mesh, memory, pins, time_limit)
    rules = pins.rules if pins else Pins()
    program, pins = (
        as_planned(program, pins) if pins else program,
        pins and pins.replace(rules=None),
    )
    settings = settings_for(program, hardware, training, recompute, optimizer, trainer)
    settings = settings.under(program, pins) if pins else settings
    limit = memory or settings.hardware.memory
    candidates = Candidates(program, settings, limit, time_limit, progress)
    candidates.report(0, "Trying presets")
    if pins:
        candidates.add(pins, "as pinned")
    totals = ProgramTotals(program, settings)
    if isinstance(mesh, Mesh):
        bases = _on_mesh(candidates, totals, pins or Plan(mesh))
    else:
        bases = _on_devices(candidates, totals, int(mesh))

    needs, optimisers = AutogradNeeds(program, settings, pins.recompute if pins else ()), {}
    for done, base in enumerate(bases):
        candidates.report(0.4 + 0.4 * min(1, done / _MESHES_OPTIMISED), f"Solving on {base.mesh}")
        if not candidates or len(program.calls) <= FEW_CALLS:
            candidates.add(base, "as pinned" if pins else "replicated")
        if candidates.has_time():
            optimisers[base.mesh, base.pipeline] = optimiser = Optimiser(candidates, base, needs)
            optimiser.run()
    if not candidates.fits(candidates.best):
        raise nothing_fits(candidates, pinned=pins is not None and pins != Plan(pins.mesh))

    gap = None
    if winner := optimisers.get((candidates.best.plan.mesh, candidates.best.plan.pipeline)):
        candidates.report(0.8, "Looking for plans that need less memory")
        winner.trade_time_for_memory()
        if winner.bound is not None:
            gap = max(0.0, round(1 - winner.bound / (candidates.best.cost.seconds or 1), 5))
    candidates.report(1, "Done")
    plans = Plans(chosen(candidates), gap, candidates.timed_out)
    plans[:] = [plan.replace(rules=rules) for plan in plans]
    return plans


def _on_mesh(candidates: Candidates, totals: ProgramTotals, pins: Plan) -> Iterator[Plan]:
    """Yield the base plans to optimise. The integer program makes no pipelines; presets do."""
    assignments = totals.on_mesh(pins.mesh, pinned=pins != Plan(pins.mesh))
    stages = pins.pipeline and pins.pipeline.axis
    own = [each for each in assignments if each.roles.get("pipeline") == stages]
    if len(candidates.program.calls) <= SMALL_PROGRAM and not stages:
        own = assignments
    # With more axes than it can decide at once, the optimiser needs a good starting plan.
    try_presets(candidates, own, pins, most=_PRESETS_ON_A_MESH * (len(sharding_axes(pins)) > 2))
    yield pins
    if pins.pipeline:
        return
    others = [each for each in assignments if each not in own]
    try_presets(candidates, others, pins, _PRESETS_ON_A_MESH)
    staged = [each for each in candidates if each.plan.pipeline]
    best = min(staged, key=candidates.rank, default=None)
    if best and best.cost.seconds < _TOO_SLOW * candidates.seconds_to_beat:
        yield pins.replace(pipeline=best.plan.pipeline)


def _on_devices(candidates: Candidates, totals: ProgramTotals, count: int) -> Iterator[Plan]:
    """Yield the meshes of the best presets, and for a tiny program plain grids too."""

    def promise(candidate: Candidate) -> tuple[float, float]:
        # The integer program can often make a plan fit that is not far over.
        cost = candidate.cost
        return max(2.0, cost.total_memory / candidates.limit), cost.seconds

    try_presets(candidates, totals.on_devices(count), None, _PRESETS_ON_DEVICES)
    ordered = [candidates.best, *sorted(candidates, key=promise)] if candidates else []
    meshes = dict.fromkeys(Plan(each.plan.mesh, pipeline=each.plan.pipeline) for each in ordered)
    bases = list(meshes)[:_MESHES_OPTIMISED]
    if not bases or len(candidates.program.calls) <= FEW_CALLS:
        node = candidates.settings.hardware.node_size
        grids = [(dp, tp) for dp, tp in factorisations(count, 2) if dp > 1 < tp <= node]
        bases += [Plan(Mesh(dp=count)), *(Plan(Mesh(dp=dp, tp=tp)) for dp, tp in grids)]
    yield from dict.fromkeys(bases)


def _check(program: Any, mesh: Any, memory: Any, pins: Any, time_limit: Any) -> None:
    if not isinstance(program, Program):
        raise TypeError("search takes a Program from hp.trace, and an hp.Mesh or a device count.")
    if not isinstance(mesh, Mesh):
        if not isinstance(mesh, Integral) or isinstance(mesh, bool) or int(mesh) < 1:
            raise PlanError(
                f"Search on a mesh such as Mesh(dp=2, tp=4), or on a number of devices; got "
                f"{mesh!r:.60}." + " Pass a plan as pins=." * isinstance(mesh, Plan)
            )
        Mesh(dp=int(mesh))  # It refuses more devices than the limit.
    elif (axes := len(sharding_axes(Plan(mesh)))) > _MOST_AXES:
        raise PlanError(
            f"The mesh has {axes} axes larger than 1; a search takes {_MOST_AXES} at most."
        )
    if memory is not None and not (is_number(memory) and memory > 0):
        raise PlanError(f"memory is a number of bytes a device, as in 40e9; got {memory!r:.60}.")
    if not (is_number(time_limit) and time_limit > 0):
        raise PlanError(f"time_limit is a number of seconds above 0; got {time_limit!r:.60}.")
    if pins is not None and not isinstance(pins, Plan):
        raise PlanError(f"pins is an hp.Plan with the layouts to keep; got {pins!r:.60}.")
    if pins is not None and pins.mesh != mesh:
        raise PlanError(
            f"The pins are for {pins.mesh}, so they cannot hold in a search on "
            f"{mesh if isinstance(mesh, Mesh) else f'any mesh of {mesh} devices'}. "
            "Search on pins.mesh, or leave the pins out."
        )
