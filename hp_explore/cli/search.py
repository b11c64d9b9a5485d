"""`hp-explore search`: the fastest plans that fit."""

import argparse

from hp_explore.cli import loading
from hp_explore.cli.output import NO, columns, progress, show
from hp_explore.display import bytes_text, seconds_text
from hp_explore.plan import ModelRecord, Plan
from hp_explore.plan.files import file_data
from hp_explore.planning import search as searching


def search(options: argparse.Namespace) -> int:
    hardware, pins = loading.hardware(options), options.pins and Plan.load(options.pins)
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
                **loading.step_options(options),
            )
    except searching.NothingFits as reason:
        show(options, {"ok": False, "error": str(reason), "plans": []}, str(reason))
        return NO
    plans = [plan.replace(model=ModelRecord.of(program)) for plan in found]
    results = list(zip(plans, found.labels, found.costs, strict=True))
    rows = [
        (str(n), seconds_text(cost.seconds), bytes_text(cost.total_memory), _axes(plan), label)
        for n, (plan, label, cost) in enumerate(results, 1)
    ]
    lines = [
        f"Estimates for {program.name} on {plans[0].mesh.size:,} × {hardware.name}",
        columns([("", "step", "memory", "mesh", "plan"), *rows]),
    ]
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


def _axes(plan: Plan) -> str:
    return ",".join(f"{name}={size}" for name, size in plan.mesh.shape.items())
