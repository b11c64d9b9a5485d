"""The formats that other parts of the package write."""

import functools
from collections.abc import Mapping
from typing import Any

from hp_explore.exporters.refusal import refuse
from hp_explore.inference import RankProgram
from hp_explore.plan import ModelRecord
from hp_explore.plan.files import plan_to_text
from hp_explore.rules.from_plans import as_traced


def plan_file(rank_program: RankProgram, filename: str) -> str:
    """The plan, with a note of the model and inputs that it was applied to."""
    plan = rank_program.plan.replace(model=ModelRecord.of(as_traced(rank_program.program)))
    return plan_to_text(plan, filename)


yaml_plan = functools.partial(plan_file, filename="plan.yaml")
json_plan = functools.partial(plan_file, filename="plan.json")


def generated_code(rank_program: RankProgram) -> str:
    from hp_explore.codegen import generate
    from hp_explore.codegen.file.step_notes import no_file_can

    refuse("The standalone Python file", no_file_can(rank_program), python_can=False)
    return generate(rank_program).text


def report(rank_program: RankProgram, cost: Mapping[str, Any]) -> str:
    from hp_explore.views.report import report_html

    return report_html(rank_program, **cost)
