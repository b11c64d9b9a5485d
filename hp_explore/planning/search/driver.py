"""`search`: the standard plans first, and then an integer program for other layouts."""

from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

from hp_explore.cost.calibration import MEMORY_ROOM
from hp_explore.cost.hardware import HardwareSpec, is_number
from hp_explore.display import bytes_text
from hp_explore.errors import PlanError
from hp_explore.graph.program import Program
from hp_explore.layout import Mesh
from hp_explore.plan import Plan
from hp_explore.plan.fields import bulleted
from hp_explore.plan.plan import sharding_axes
from hp_explore.planning.search.assignments import factorisations
from hp_explore.planning.search.candidates import Candidates, Progress
from hp_explore.planning.search.job import Job
from hp_explore.planning.search.optimise import FEW_CALLS, Optimiser, step_of
from hp_explore.planning.search.results import Plans, chosen, nothing_fits
from hp_explore.planning.standard.limits import LIMITS

_MOST_AXES = 6
_ADVICE_SECONDS = 60
_SHARE_OF_STANDARD = 0.6  # Of the time limit, where an integer program may follow.
_LARGE_PROGRAM = 2500  # Calls.
_WORTH_SOLVING = 0.1  # Of the step, in exposed communication.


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
    precision: str | Mapping[str, Any] | None = None,
    loss_chunks: int | None = None,
    time_limit: float = 30,
    progress: Progress | None = None,
) -> Plans:
    """Find the plans with the least estimated time that fit, and that `trainer` can run.

    It chooses the layouts, the ZeRO stage, the microbatches, the schedule, the stages and the
    recomputation; given a number of devices for `mesh`, the mesh too. Every plan keeps the `pins`,
    what they say of the step, and any `recompute`, `precision` and `loss_chunks`. `memory` is in
    bytes a device: by default the hardware's, less some room for the estimate's error.
    `hardware`, `training` and `optimizer` are as for `Sharded.cost`. `progress(fraction, text)` is
    called often, and cancels the search by raising. If no plan is found that fits, a `PlanError`
    says by how much, and what would.
    """
    check_arguments(program, mesh, memory, pins, time_limit)
    where = mesh if isinstance(mesh, Mesh) else int(mesh)
    step: dict[str, Any] = {"recompute": recompute, "precision": precision}
    options: dict[str, Any] = {"training": training, "optimizer": optimizer, "trainer": trainer}
    job = Job(program, hardware, pins, loss_chunks=loss_chunks, **step, **options)
    return _search(job, where, memory, time_limit, progress)


def fitting_plan(
    program: Program, plan: Plan, progress: Progress | None = None, **options: Any
) -> tuple[Plan | None, str]:
    """Find a plan that fits on the mesh of `plan`. The text describes it, or says why none does."""
    job = Job(program, precision=plan.precision, loss_chunks=plan.loss_chunks, **options)
    own, said = job.limits, ""
    for job.limits in dict.fromkeys((own, LIMITS["torch"])):
        try:
            plans = _search(job, plan.mesh, None, _ADVICE_SECONDS, progress)
        except PlanError as error:
            said = str(error).partition("\n")[0]
            continue
        first, other = plans.order[0], f" {own.title} cannot run it." * (job.limits is not own)
        return plans[first], f"Use the plan that Search finds: {plans.labels[first]}.{other}"
    return None, said


def _search(
    job: Job, where: Mesh | int, memory: float | None, time_limit: float, progress: Progress | None
) -> Plans:
    capacity = job.settings.hardware.memory
    limit = job.memory_limit(memory)
    candidates = Candidates(job.program, job.settings, limit, time_limit, progress)
    candidates.report(0, "Pricing the layers")
    refusal = _add_pinned(job, candidates) if job.has_pins else []
    is_solved = job.limits.any_layouts and len(job.program.calls) <= _LARGE_PROGRAM
    share = _SHARE_OF_STANDARD if is_solved else 1
    job.add_standard(candidates, where, share)
    optimisers = _optimise(job, candidates, where) if job.limits.any_layouts else []

    notes = []
    if candidates and not memory and limit < candidates.best.cost.total_memory <= capacity:
        candidates.limit = capacity
        job.add_standard(candidates, where, alternatives=False)
        notes.append(
            f"No plan was found that leaves {MEMORY_ROOM:.0%} of the {bytes_text(capacity)} free "
            "for the estimate's error, so these may run out of memory."
        )
    if not candidates and not candidates.timed_out:
        on = f"on {where}" if isinstance(where, Mesh) else f"on {where:,} devices"
        raise PlanError(
            f"No plan {on}{' with these pins' * job.pins_layouts} was found that "
            f"{job.limits.title} can run.\n{bulleted(refusal or job.why_none(where))}\n"
            "Change the devices or the batch, or use the trainer torch, which runs any plan."
        )
    if not candidates or not candidates.fits(candidates.best):
        candidates.limit = memory or capacity
        raise nothing_fits(candidates, job)

    gap, best = None, candidates.best
    for winner in (each for each in optimisers if step_of(each.base) == step_of(best.plan)):
        candidates.report(0.9, "Looking for plans that need less memory")
        winner.trade_time_for_memory()
        if winner.bound is not None:
            gap = max(0.0, round(1 - winner.bound / (candidates.best.cost.seconds or 1), 5))
    candidates.report(1, "Done")
    plans = Plans(chosen(candidates), candidates, gap, notes)
    plans[:] = [plan.replace(rules=job.rules) for plan in plans]
    return plans


def _add_pinned(job: Job, candidates: Candidates) -> list[str]:
    """Add the pins as they are, or say why the trainer cannot run them."""
    candidate = candidates.estimate(job.step, "as pinned")
    if not (refusal := job.refusal(candidate.ranks)):
        candidates.append(candidate)
    return refusal if job.pins_layouts or job.step.pipeline else []


def _optimise(job: Job, candidates: Candidates, where: Mesh | int) -> list[Optimiser]:
    optimisers: list[Optimiser] = []
    for base in _bases(job, candidates, where):
        if any(each.base == base for each in optimisers):
            continue
        candidates.report(
            _SHARE_OF_STANDARD + 0.1 * min(3, len(optimisers)), f"Solving on {base.mesh}"
        )
        if not candidates or len(job.program.calls) <= FEW_CALLS:
            candidates.add(base, "as pinned" if job.has_pins else "replicated")
        if candidates.has_time():
            optimisers.append(Optimiser(candidates, base, job.presets(base)))
            optimisers[-1].run()
    return optimisers


def _bases(job: Job, candidates: Candidates, where: Mesh | int) -> Iterator[Plan]:
    """Yield the meshes and steps on which other layouts than the standard ones could win."""
    best, calls = candidates.best if candidates else None, len(job.program.calls)
    if best is None or job.is_small:
        if isinstance(where, Mesh):
            yield job.step.replace(mesh=where)
        elif best is None or calls <= FEW_CALLS:
            node = job.settings.hardware.node_size
            grids = [
                Mesh(dp=dp, tp=tp) for dp, tp in factorisations(where, 2) if dp > 1 < tp <= node
            ]
            yield from (job.step.replace(mesh=mesh) for mesh in (Mesh(dp=where), *grids))
    if best is None:
        return
    # Other layouts save communication. In a large program, each try of them takes seconds.
    is_tight = (
        candidates.fits(best) and best.cost.communication < _WORTH_SOLVING * best.cost.seconds
    )
    if job.is_small or job.pins_layouts or (calls <= _LARGE_PROGRAM and not is_tight):
        yield job.step.replace(**step_of(best.plan))


def check_arguments(program: Any, mesh: Any, memory: Any, pins: Any, time_limit: Any) -> None:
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
