"""`hp-explore search`: the fastest plans that fit."""

import argparse
import contextlib
from collections.abc import Sequence
from typing import Any

from hp_explore.cli import loading
from hp_explore.cli.output import NO, columns, progress, show
from hp_explore.cli.step import recompute_flag
from hp_explore.cost import Cost
from hp_explore.display import bytes_text, seconds_text
from hp_explore.errors import LayoutError
from hp_explore.graph import Program
from hp_explore.inference import partition
from hp_explore.plan import ModelRecord, Plan
from hp_explore.plan.files import file_data
from hp_explore.planning import search as searching


def search(options: argparse.Namespace) -> int:
    hardware = loading.setting(options)["hardware"]
    pins = loading.plan_with_flags(options.pins, options) if options.pins else None
    recompute = pins.recompute if pins else recompute_flag(options) or ()
    if options.output:
        loading.protect_model_file(options, options.output)
    program = loading.traced(options, pins)
    try:
        with progress("Searching") as say:
            found = searching.search(
                program,
                pins.mesh if pins else options.mesh or options.devices,
                hardware,
                pins=pins,
                time_limit=options.time_limit,
                progress=lambda fraction, text: say(f"{fraction:.0%}, {text}"),
                training=not options.inference,
                recompute=recompute,
            )
        results = _results(found, program, pins, recompute, options)
    except searching.NothingFits as reason:
        show(options, {"ok": False, "error": str(reason), "plans": []}, str(reason))
        return NO
    plans = [plan for plan, _, _ in results]
    rows = [
        (str(n), *_figures(cost), _axes(plan), label)
        for n, (plan, label, cost) in enumerate(results, 1)
    ]
    trainer = results[0][2].trainer
    lines = [
        f"Estimates for {program.name} on {plans[0].mesh.size:,} × {hardware.name}, "
        f"with the trainer {trainer}",
        columns([("", "step", "MFU", "tokens/s", "memory", "mesh", "plan"), *rows]),
        *loading.caveats({str(n): cost for n, (_, _, cost) in enumerate(results, 1)}),
    ]
    if trainer != "torch":
        lines.append(f"The plans were found for the trainer torch; {trainer} may not run them all.")
    if found.timed_out:
        lines.append("The time limit ended the search; a longer --time-limit may find better.")
        if found.gap:
            lines.append(f"The solver's remaining gap is {found.gap:.2%}.")
    listed = [
        {"label": label, "estimate": loading.cost_data(cost), "plan": file_data(plan)}
        for plan, label, cost in results
    ]
    if options.output:
        plans[0].save(options.output)
        lines.append(f"Saved the first as {options.output}.")
    data = {"ok": True, "timed_out": found.timed_out, "gap": found.gap, "plans": listed}
    show(options, data, "\n".join(lines))
    return 0


def _results(
    found: searching.Plans,
    program: Program,
    pins: Plan | None,
    recompute: Sequence[str],
    options: argparse.Namespace,
) -> list[tuple[Plan, str, Cost]]:
    """Give the plans that fit with their whole step, estimated as `check` would, fastest first."""
    step: dict[str, Any] = {"recompute": recompute, "model": ModelRecord.of(program)}
    if pins:
        step |= {"precision": pins.precision, "loss_chunks": pins.loss_chunks}
        step |= {"microbatches": pins.microbatches} if pins.microbatches > 1 else {}
    results, trainer = [], loading.setting(options)["trainer"]
    for plain, label, cost in zip(found, found.labels, found.costs, strict=True):
        plan = plain.replace(**step)
        with contextlib.suppress(LayoutError):  # It leaves too small a batch for the microbatches.
            if cost.trainer != trainer or plan != plain.replace(recompute=recompute):
                cost = loading.estimated(partition(program, plan), options)
            if cost.fits:
                results.append((plan, label, cost))
    if not results:
        raise searching.NothingFits(
            f"None of the {len(found)} plans that were found fits with this step and the trainer "
            f"{trainer}. Try --recompute, or more devices."
        )
    return sorted(results, key=lambda result: result[2].seconds)


def _figures(cost: Cost) -> tuple[str, ...]:
    speed = seconds_text(cost.seconds), f"{cost.mfu:.0%}", loading.tokens_text(cost)
    return *speed, bytes_text(cost.total_memory)


def _axes(plan: Plan) -> str:
    return ",".join(f"{name}={size}" for name, size in plan.mesh.shape.items())
