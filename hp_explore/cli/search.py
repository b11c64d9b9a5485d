"""`hp-explore search`: the fastest plans that fit, or how many devices they need."""

import argparse
from typing import Any

from hp_explore.cli import loading
from hp_explore.cli.output import NO, NO_ANSWER, columns, progress, show
from hp_explore.cli.step import recompute_flag
from hp_explore.cost import Cost
from hp_explore.display import bytes_text, seconds_text
from hp_explore.graph import Program
from hp_explore.plan import ModelRecord, Plan
from hp_explore.plan.files import plan_data
from hp_explore.planning import search as searching
from hp_explore.planning.search.results import TIES, beside


def search(options: argparse.Namespace) -> int:
    loading.setting(options)  # A typing mistake shows before the slow part.
    if options.output:
        loading.protect_model_file(options, options.output)
    own = loading.planned(options, options.beat) if options.beat else None
    source = loading.plan_or_job(options.pins, options) if options.pins else None
    program = own.program if own else loading.traced(options, source)
    pins = loading.plan_for(program, source, options) if source else None
    step = own.plan if own else options
    given: dict[str, Any] = {
        **loading.setting(options),
        "memory": options.memory,
        "training": not options.inference,
        "recompute": None if own else recompute_flag(options),
        "precision": step.precision,
        "loss_chunks": step.loss_chunks,
    }
    given |= {"time_limit": options.time_limit} if options.time_limit is not None else {}
    try:
        with progress("Searching") as say:
            given["progress"] = lambda fraction, text: say(f"{fraction:.0%}, {text}")
            if options.fewest:
                rows = searching.scaling(program, token_budget=options.token_budget, **given)
            else:
                where = (
                    pins.mesh if pins else own.mesh.size if own else options.mesh or options.devices
                )
                found = searching.search(program, where, pins=pins, **given)
    except searching.NothingFits as reason:
        data = {"ok": False, "error": str(reason), "timed_out": reason.timed_out, "plans": []}
        show(options, data, str(reason))
        return NO_ANSWER if reason.timed_out else NO
    if options.fewest:
        _show_scaling(options, program, rows)
    else:
        _show_plans(options, program, found, loading.estimated(own, options) if own else None)
    return 0


def _show_plans(
    options: argparse.Namespace, program: Program, found: searching.Plans, own: Cost | None
) -> None:
    record, first = ModelRecord.of(program), found.costs[0]
    plans = [found[index].replace(model=record) for index in found.order]
    costs = [found.costs[index] for index in found.order]
    rows, reasons, listed = [], [], {}
    for number, (index, plan, cost) in enumerate(zip(found.order, plans, costs, strict=True), 1):
        label, is_tied = found.labels[index], index in found.tied
        rows.append((f"{number}{' =' * is_tied}", *_figures(cost), _axes(plan), label))
        reasons.append(f"{number}: {found.reasons[index]}")
        listed[index] = _entry(plan, label, cost) | {
            "tied": is_tied,
            "reason": found.reasons[index],
        }
    lines = [
        *found.notes,
        f"Estimates for {program.name} on {plans[0].mesh.size:,} × {first.hardware.name}, "
        f"with the trainer {first.trainer}",
        columns([("", "step", "MFU", "tokens/s", "memory", "mesh", "plan"), *rows]),
        *[TIES] * bool(found.tied),
        *(reasons if reasons[1:] else []),
        *([beside(options.beat, own, first)] if own else []),
        *loading.caveats({str(number): cost for number, cost in enumerate(costs, 1)}),
    ]
    data: dict[str, Any] = {"ok": True, "timed_out": found.timed_out, "gap": found.gap}
    data |= {"notes": found.notes, "plans": [listed[index] for index in sorted(listed)]}
    data |= {"beaten": loading.cost_data(own)} if own else {}
    fastest = found.order.index(0)
    which = f"the fastest, number {fastest + 1}," if fastest else "the first"
    show(options, data, "\n".join([*lines, *_saved(options, plans[fastest], which)]))


def _show_scaling(options: argparse.Namespace, program: Program, rows: searching.Scaling) -> None:
    plans = [row.plan.replace(model=ModelRecord.of(program)) for row in rows]
    listed = [
        _entry(plan, row.label, row.cost)
        | {"devices": row.devices, "days": row.days, "gpu_hours": row.gpu_hours}
        for plan, row in zip(plans, rows, strict=True)
    ]
    caveats = loading.caveats({f"{row.devices:,}": row.cost for row in rows})
    lines = [
        *rows.notes,
        rows.headline,
        columns(rows.table()),
        *caveats,
        *_saved(options, plans[0]),
    ]
    data = {"ok": True, "fewest": rows.fewest, "notes": rows.notes, "plans": listed}
    show(options, data, "\n".join(lines))


def _entry(plan: Plan, label: str, cost: Cost) -> dict[str, Any]:
    # Scripts read these plans as format 1 has them, in mappings.
    data = {"format": 1} | plan_data(plan)
    return {"label": label, "estimate": loading.cost_data(cost), "plan": data}


def _saved(options: argparse.Namespace, plan: Plan, which: str = "the first") -> list[str]:
    if not options.output:
        return []
    plan.save(options.output)
    return [f"Saved {which} as {options.output}."]


def _figures(cost: Cost) -> tuple[str, ...]:
    speed = seconds_text(cost.seconds), f"{cost.mfu:.0%}", loading.tokens_text(cost)
    return *speed, bytes_text(cost.total_memory)


def _axes(plan: Plan) -> str:
    return ",".join(f"{name}={size}" for name, size in plan.mesh.shape.items())
