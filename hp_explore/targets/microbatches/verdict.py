"""Whether a step in microbatches gives what the unsharded model gives on the entire batch."""

import dataclasses
from pathlib import Path

from hp_explore.display import listed
from hp_explore.errors import ExploreError
from hp_explore.graph.program import Program
from hp_explore.graph.wording import module_words
from hp_explore.inference import partition
from hp_explore.inference.analysis.input_dims import microbatch_dims
from hp_explore.inference.steps import Reshard, steps_of_kind
from hp_explore.layout import Mesh
from hp_explore.plan import Plan
from hp_explore.targets.check.setup import RunSetup
from hp_explore.targets.check.verdict import Verdict, judge
from hp_explore.targets.common.compare import magnitudes, widened
from hp_explore.targets.common.shards import assemble
from hp_explore.targets.job import Draw, Fault, Outcome
from hp_explore.targets.microbatches.split import microbatches_of
from hp_explore.targets.microbatches.step import StepSetup


def check_microbatches(setup: RunSetup, verdict: Verdict) -> None:
    """Run the plan's microbatches, and add what they show to the verdict on the entire batch."""
    program, count = setup.rank_program.program, setup.rank_program.plan.microbatches
    try:
        microbatches = microbatches_of(setup.rank_program, setup.job.tensors)
    except ExploreError as error:
        why = f"the model cannot be run on one of {count} microbatches. {str(error).rstrip('.')}"
        verdict.unchecked[why] = ["the step"]
        return
    step = StepSetup(setup.rank_program, setup.job, setup.reference, microbatches)
    try:
        outcome, draws = step.run_locally()
        if summed := _summed_outputs(step, outcome, draws):
            step = dataclasses.replace(step, summed=summed)
            outcome, draws = step.run_locally()
        found = judge(step, outcome, draws, is_local=True)
    except Fault as fault:
        found = Verdict(mismatch=fault.mismatch)
    if found.mismatch:
        _changed(verdict, found.mismatch.what, _cause(program, count))
        verdict.notes.append(f"In {count} microbatches: {found.mismatch}")
    elif written := [value for value in program.updates if value.is_stored]:
        where = module_words(written[0].name.rpartition(".")[0])
        cause = f"{where} writes to {written[0].name} once for each"
        _changed(verdict, f"the updated {written[0].name}", cause)
    else:
        for why, names in found.unchecked.items():
            verdict.unchecked.setdefault(why, names)
        verdict.max_error, verdict.microbatches = max(verdict.max_error, found.max_error), count
        if means := [value.name for value in microbatches[0].factors]:
            verdict.notes.append(
                f"The microbatches have unequal counts in the mean {listed(means)}, so each was "
                "weighed by its share of the entire batch's count. A trainer must do so too."
            )


def _changed(verdict: Verdict, what: str, cause: str) -> None:
    why = f"microbatches change the result, since {cause}"
    verdict.unchecked[f"{why}. On the entire batch at once, the shards agree"] = [what]
    verdict.matching = 0
    verdict.notes.append(f"The plan's {why}.")


def _summed_outputs(step: StepSetup, outcome: Outcome, draws: list[Draw]) -> frozenset[int]:
    """The outputs for which the microbatches' sum is nearer the answer than their mean is."""
    summed, count = set(), len(step.microbatches)
    for index, local in enumerate(step.rank_program.outputs):
        if step.output_dims[index] is None:
            want = widened(step.reference.answer(draws).tensors["output", index]).cpu()
            mean = widened(assemble(outcome.outputs[index], local.layout, tuple(want.shape)))
            if magnitudes(mean * count - want).sum() < magnitudes(mean - want).sum():
                summed.add(index)
    return frozenset(summed)


def _cause(program: Program, count: int) -> str:
    """Name the module that would have to communicate if the microbatches were ranks."""
    dims = microbatch_dims(program)
    inputs = [
        ["batch" if dim == dims.get(value) else None for dim in range(value.type.ndim)]
        for value in program.inputs.values()
    ]
    ranks = partition(program, Plan(Mesh(batch=count), inputs))
    mixing = [
        step
        for step in steps_of_kind(Reshard, ranks.steps)
        if step.communicates and step.source.value.type.dtype.is_floating_point
    ]
    if not mixing:
        return f"what {program.name} computes depends on the size of its batch"
    first = max(mixing, key=lambda step: step.source.value.type.requires_grad)
    call = first.cause.call or first.source.value.producer
    region = call.region if call else first.region
    where = module_words(region.name) if region.name else program.name
    if call and call.spans:
        span = call.spans[-1]
        where += f" ({Path(span.file).name}:{span.line})"
    return f"{where} combines the samples of its batch"
