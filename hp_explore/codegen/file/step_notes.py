"""What a format cannot do of a plan's training step, and what it leaves to its user."""

from collections.abc import Iterator

from torch import nn

from hp_explore.codegen.emit.expressions import comment_lines
from hp_explore.display import listed
from hp_explore.inference.steps import RankProgram
from hp_explore.plan import Plan
from hp_explore.schedule.orders import schedule_of


def not_expressed(ranks: RankProgram) -> Iterator[str]:
    """The reasons why another tool's file would compute something other than the plan does."""
    program = ranks.program
    if (count := schedule_of(ranks.plan).virtual_stages) > 1:
        yield f"It runs one pipeline stage on a rank, and the plan has {count} virtual stages."
    if program.compute_dtype:
        yield (
            f"It computes in the model's own dtypes, and the plan's precision casts to "
            f"{program.compute_dtype}. Cast the model and trace it again, or leave precision out."
        )
    yield from no_file_can(ranks)


def no_file_can(ranks: RankProgram) -> Iterator[str]:
    """Those of them that hold for our own files too."""
    program = ranks.program
    if program.root.has_autocast and ranks.plan.source_rules:
        yield "The code that source rules name would run without the traced torch.autocast."
    needs_module = schedule_of(ranks.plan).virtual_stages > 1 or program.compute_dtype
    if needs_module and not isinstance(program.root.callee, nn.Module):
        yield f"Virtual stages and a precision need a module, and {program.name} is a function."


def left_to_the_user(plan: Plan) -> Iterator[str]:
    """The parts of the step that are not exported, each with what the user must do for it."""
    if (count := plan.microbatches) > 1:
        yield (
            f"Microbatches: split each rank's batch into {count}, and add up their gradients. "
            "Weigh a mean loss by each one's share of the samples, or of the labels that count."
        )
    if plan.pipeline:
        yield f"Schedule: run the stages under {plan.pipeline.schedule}."
    if plan.recompute:
        yield f"Recomputation: wrap {listed(plan.recompute)} in torch.utils.checkpoint."
    if plan.loss_chunks > 1:
        yield f"Loss: compute the logits and the loss in {plan.loss_chunks} chunks."
    if (precision := plan.precision) is None:
        return
    yield f"Precision: keep the model and its inputs in {precision.compute}."
    if precision.stored != precision.compute:
        yield f"Master weights: use an optimizer that keeps and updates {precision.stored} copies."
    if precision.reduce != precision.compute:
        yield (
            f"Gradients: they are added up and sent in the weights' dtype unless your trainer "
            f"casts them to {precision.reduce}, as the plan does."
        )
    if precision.fp8:
        yield "fp8: convert the linear layers, as torchao.float8 does."


def step_notes(plan: Plan) -> list[str]:
    """What `left_to_the_user` gives, under a sentence that introduces it; or nothing."""
    if not (left := list(left_to_the_user(plan))):
        return []
    start = "These parts of the plan are not exported. Without them, its estimates do not hold:"
    return [start, *(f"- {each}" for each in left)]


def step_comment(plan: Plan) -> str:
    """`step_notes` as comment lines for a Python or YAML file."""
    return "".join(f"{line}\n" for note in step_notes(plan) for line in comment_lines(note))
