"""The flags that change a plan's training step, and the step as the commands print it."""

import argparse
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from hp_explore.errors import PlanError
from hp_explore.plan import Plan
from hp_explore.plan.patterns import checked
from hp_explore.plan.pipeline import SCHEDULES, read_schedule
from hp_explore.plan.precision import precision_text, read_precision
from hp_explore.plan.step import read_count

# The flags that only a plan can take. Without one, `--recompute` still means something.
PLAN_FLAGS = ("microbatches", "schedule", "precision", "loss_chunks")


def add_step_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the step, in place of the plan's own").add_argument
    count = _argument(read_count)
    add("--microbatches", type=count, metavar="N", help="of each replica's batch")
    add("--schedule", type=_argument(read_schedule), metavar="NAME", help=", ".join(SCHEDULES))
    add(
        "--recompute",
        type=_argument(checked),
        action="append",
        nargs="?",
        const="layers",
        metavar="WHAT",
        help="layers (if bare), attention, pointwise, none, or a pattern; may be repeated",
    )
    add("--precision", type=_argument(read_precision), metavar="NAME", help="bf16, fp16, fp32, fp8")
    add("--loss-chunks", type=count, metavar="N", help="compute the loss in this many parts")


def parse_with_recompute(
    parser: argparse.ArgumentParser, arguments: Sequence[str]
) -> tuple[argparse.Namespace, list[str]]:
    """Parse, giving `--recompute` the next word only if no positional argument needs that."""
    bare = ["--recompute=layers" if each == "--recompute" else each for each in arguments]
    options, rest = parser.parse_known_args(bare)
    if rest and not any(each.startswith("-") for each in rest):
        return parser.parse_known_args(arguments)
    return options, rest


def _argument(read: Callable[[str], Any]) -> Callable[[str], Any]:
    def parsed(text: str) -> Any:
        try:
            return read(text)
        except PlanError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parsed


def recompute_flag(options: argparse.Namespace) -> list[str] | None:
    """Give what `--recompute` names, or None without the flag. A `none` drops what is before it."""
    names = options.recompute
    while names and "none" in names:
        names = names[names.index("none") + 1 :]
    return names


def with_step_flags(plan: Plan, options: argparse.Namespace) -> Plan:
    given = {name: getattr(options, name) for name in PLAN_FLAGS}
    given["recompute"] = recompute_flag(options)
    sections = {name: value for name, value in given.items() if value is not None}
    if schedule := sections.pop("schedule", None):
        if plan.pipeline is None:
            raise PlanError(f"--schedule {schedule} is for a pipeline, and this plan has none.")
        ranks = plan.mesh.shape[plan.pipeline.axis]
        if schedule == "interleaved" and len(plan.pipeline.starts) < ranks:
            raise PlanError(
                f"--schedule interleaved needs several stages on each rank, and this plan has "
                f"{ranks} on {plan.pipeline.axis}={ranks}. List {2 * ranks - 1} modules in its "
                "pipeline's starts, or make it with hp.preset(..., schedule='interleaved')."
            )
        count = sections.pop("microbatches", plan.microbatches)
        sections["pipeline"] = dataclasses.replace(
            plan.pipeline, schedule=schedule, microbatches=count
        )
    return plan.replace(**sections)


def step_text(plan: Plan) -> str:
    """Describe what the plan's step has beyond one plain pass. It is empty if there is nothing."""
    parts = [
        plan.microbatches > 1 and f"{plan.microbatches:,} microbatches",
        plan.pipeline and f"{plan.pipeline.schedule} on {len(plan.pipeline.starts) + 1:,} stages",
        plan.recompute and f"recompute {', '.join(plan.recompute)}",
        plan.precision and precision_text(plan.precision),
        plan.loss_chunks > 1 and f"the loss in {plan.loss_chunks:,} chunks",
    ]
    return "; ".join(str(part) for part in parts if part)
