"""A notebook that rebuilds the model, the plan, the pictures and the check."""

from collections.abc import Mapping
from typing import Any

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from hp_explore.cost.hardware.files import hardware_data
from hp_explore.cost.settings import settings_for
from hp_explore.exporters.multiline import block
from hp_explore.exporters.notebook.reproduce import IMPORTS, rebuilding_code
from hp_explore.graph.program import Program
from hp_explore.inference import RankProgram
from hp_explore.plan import SECTIONS, Plan
from hp_explore.plan.files import plan_data
from hp_explore.rules.from_plans import as_traced
from hp_explore.rules.registry import users_rule

_CHECK = """\
try:
    run = sharded.run({options})
except hp.RunError as reason:
    print("Not checked:", reason)
else:
    display(run)
    assert run.ok, run.summary"""


def notebook_text(rank_program: RankProgram, source: str | None, cost: Mapping[str, Any]) -> str:
    program, plan = as_traced(rank_program.program), rank_program.plan
    trains = cost.get("training", True) and any(each.grad for each in rank_program.sources.values())
    options = f"backward={trains}" + ", allow_imports=False" * bool(plan.source_rules)
    check = "Each rank computes on its shards, and the results are compared with unsharded torch."
    if plan.source_rules:
        check += " The plan's source rules import code: set `allow_imports=True` if you trust it."
    layouts = "What the plan leaves open is inferred."
    ruled = dict.fromkeys(call.op.name for call in program.calls if users_rule(call.op))
    if own := [name for name in ruled if name not in plan.rules]:
        layouts += (
            f" The plan was made with rules of your own for {_text(', '.join(own))}. Call "
            "`hp.register_rule` for them first, or their operands will be gathered."
        )
    cells = [
        new_markdown_cell(f"# {_text(program.name)} on {_text(str(plan.mesh))}"),
        new_code_cell(IMPORTS),
        new_markdown_cell("## The model"),
        new_code_cell(rebuilding_code(program, source)),
        new_markdown_cell("## The plan"),
        new_code_cell(f"{_plan_code(plan)}\nplan"),
        new_markdown_cell(f"## Layouts and collectives\n\n{layouts}"),
        new_code_cell("sharded = hp.infer(program, plan)\nsharded"),
        new_markdown_cell("## Estimated time and memory"),
        new_code_cell(f"setting = {block(_setting(program, cost))}\nsharded.cost(**setting)"),
        new_markdown_cell(f"## The check\n\n{check}"),
        new_code_cell(_CHECK.format(options=options)),
        new_markdown_cell("## Explore further"),
        new_code_cell("hp.explore(program, plan=plan, cost=setting)"),
    ]
    for number, cell in enumerate(cells):
        cell["id"] = f"cell-{number}"  # The same plan gives the same file.
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return nbformat.writes(new_notebook(cells=cells, metadata={"kernelspec": kernel})) + "\n"


def _text(words: str) -> str:
    """Markdown that shows as `words`, whatever tags, links or formulas they contain."""
    return "".join(c if c.isalnum() or c in " ,=" else f"&#{ord(c)};" for c in words)


def _plan_code(plan: Plan) -> str:
    data = plan_data(plan)
    sections = "".join(f"    {k}={block(data[k], '    ')},\n" for k in SECTIONS if k in data)
    return f"plan = hp.Plan(\n    hp.{plan.mesh},\n{sections})"


def _setting(program: Program, cost: Mapping[str, Any]) -> dict[str, Any]:
    """The estimate's arguments as plain data, once they are known to be valid."""
    hardware = settings_for(program, **cost).hardware
    return {**cost, "hardware": hardware_data(hardware)}
