"""`hp-explore diff`: the pins in which two plans differ and, given a model, what that costs."""

import argparse
import functools
from typing import Any

from hp_explore.cli.output import columns, show
from hp_explore.display import bytes_text, seconds_text
from hp_explore.plan import Plan
from hp_explore.plan.difference import differences


def diff(options: argparse.Namespace) -> int:
    files = options.before, options.after
    before, after = map(Plan.load, files)
    changes = differences(before, after)
    data: dict[str, Any] = {"changes": [change._asdict() for change in changes]}
    rows = [(f"{section} {key}", old or "-", new or "-") for section, key, old, new in changes]
    if options.model:
        from hp_explore.cli import loading  # Plans alone need no torch.

        program = loading.traced(options, before)
        applied = map(functools.partial(loading.applied, program), (before, after), files)
        costs = [loading.cost_data(loading.estimated(each, options)) for each in applied]
        data["estimates"] = dict(zip(("before", "after"), costs, strict=True))
        rows += _estimate_rows(*costs)
    table = [columns([("", *files), *rows])] if rows else []
    show(options, data, "\n".join([*table, *([] if changes else ["The plans are the same."])]))
    return int(bool(changes))


def _estimate_rows(old: dict[str, Any], new: dict[str, Any]) -> list[tuple[str, str, str]]:
    rows = [
        ("estimated step", seconds_text(old["seconds"]), seconds_text(new["seconds"])),
        ("estimated memory", bytes_text(old["total_memory"]), bytes_text(new["total_memory"])),
        ("fits", "yes" if old["fits"] else "no", "yes" if new["fits"] else "no"),
    ]
    before, after = old["bytes_by_axis"], new["bytes_by_axis"]
    return rows + [
        (f"sent over {axes}", bytes_text(before.get(axes, 0)), bytes_text(after.get(axes, 0)))
        for axes in before | after
    ]
