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
    caveats = []
    if options.model:
        from hp_explore.cli import loading  # Plans alone need no torch.

        loading.setting(options)  # A typing mistake shows before the slow part.
        sources = [loading.plan_or_job(file, options) for file in files]
        program = loading.traced(options, before)
        plans = [loading.plan_for(program, source, options) for source in sources]
        applied = map(functools.partial(loading.applied, program), plans, files)
        old, new = (loading.estimated(each, options) for each in applied)
        data["estimates"] = {"before": loading.cost_data(old), "after": loading.cost_data(new)}
        rows += _estimate_rows(*data["estimates"].values())
        if old.tokens_per_second:
            rows.append(("tokens a second", loading.tokens_text(old), loading.tokens_text(new)))
        caveats = loading.caveats(dict(zip(files, (old, new), strict=True)))
    table = [columns([("", *files), *rows])] if rows else []
    same = [] if changes else ["The plans are the same."]
    show(options, data, "\n".join([*table, *caveats, *same]))
    return int(bool(changes))


def _estimate_rows(old: dict[str, Any], new: dict[str, Any]) -> list[tuple[str, str, str]]:
    rows = [
        ("estimated step", seconds_text(old["seconds"]), seconds_text(new["seconds"])),
        ("estimated memory", bytes_text(old["total_memory"]), bytes_text(new["total_memory"])),
        ("fits", "yes" if old["fits"] else "no", "yes" if new["fits"] else "no"),
        ("MFU", f"{old['mfu']:.0%}", f"{new['mfu']:.0%}"),
    ]
    before, after = old["bytes_by_axis"], new["bytes_by_axis"]
    return rows + [
        (f"sent over {axes}", bytes_text(before.get(axes, 0)), bytes_text(after.get(axes, 0)))
        for axes in before | after
    ]
