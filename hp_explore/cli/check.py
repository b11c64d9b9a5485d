"""`hp-explore check`: is this plan right for this model, and does it fit?"""

import argparse
import math
import re
from collections import Counter
from typing import Any

from hp_explore.cli import loading
from hp_explore.cli.output import NO, NO_ANSWER, progress, show
from hp_explore.cli.step import step_text
from hp_explore.errors import RunError
from hp_explore.inference import RankProgram, list_collectives
from hp_explore.targets import Run, run
from hp_explore.targets.distributed.torchrun import is_in_job


def check(options: argparse.Namespace) -> int:
    loading.setting(options)  # A typing mistake shows before the slow part.
    rank_program = loading.planned(options)
    cost = loading.estimated(rank_program, options)
    result = None if options.no_run else _run(rank_program, options, backward=cost.training)
    phases = ("forward", "backward")[: 1 + cost.training]
    counts = Counter(each.phase for each in list_collectives(rank_program))
    failures = [
        *(["it is wrong"] if result and result.mismatch else []),
        *([] if cost.fits else ["it does not fit"]),
    ]
    status, verdict = 0, "OK: it is right and fits." if result else "OK: it fits, and was not run."
    if failures:
        status, verdict = NO, f"FAILED: {' and '.join(failures)}."
    elif result and not result.ok:
        status, verdict = NO_ANSWER, "NOT CHECKED: it fits, but the run could not show it right."
    lines = [
        f"{rank_program.program.name} on {rank_program.mesh}",
        *([f"Step: {step}"] if (step := step_text(rank_program.plan)) else []),
        "Collectives: " + ", ".join(f"{counts[phase]:,} {phase}" for phase in phases),
        str(cost),
        *([f"Tokens a second: {loading.tokens_text(cost)}"] if cost.tokens_per_second else []),
        *((result.summary, *result.notes) if result else ()),
        verdict,
    ]
    data = {
        "ok": not status,
        "model": rank_program.program.name,
        "mesh": dict(rank_program.mesh.shape),
        "collectives": {phase: counts[phase] for phase in phases},
        "estimate": loading.cost_data(cost),
        "run": result and _run_data(result),
    }
    show(options, data, "\n".join(lines))
    return status


def _run(rank_program: RankProgram, options: argparse.Namespace, backward: bool) -> Run:
    rules = rank_program.plan.source_rules
    if rules and not options.allow_imports:
        paths = dict.fromkeys(path for rule in rules for path in rule.targets.values())
        raise RunError(
            f"Running this plan imports and calls {', '.join(paths)}. If you trust that code, add "
            "--allow-imports. With --no-run, the plan is only inferred and estimated."
        )
    try:
        with progress("Running") as say:
            return run(
                rank_program,
                target=options.target or ("distributed" if is_in_job() else "local"),
                backward=backward,
                device=options.device,
                allow_imports=options.allow_imports,
                progress=lambda fraction, text: say(f"{fraction:.0%}, {text}"),
            )
    except RunError as error:
        text = re.sub(r"device='([\w:]+)'", r"--device \1", str(error))
        raise RunError(f"{text}\nWith --no-run, the plan is only inferred and estimated.") from None


def _run_data(result: Run) -> dict[str, Any]:
    return {
        "ok": result.ok,
        "outcome": result.outcome,
        "target": result.target,
        "device": result.device,
        "max_error": result.max_error if math.isfinite(result.max_error) else None,
        "summary": result.summary,
        "notes": list(result.notes),
    }
