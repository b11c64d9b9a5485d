"""One training step of a pipeline, on a schedule of `torch.distributed.pipelining`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed.pipelining as pipelining

from hp_explore.codegen.runtime.current_call import in_call
from hp_explore.codegen.runtime.mesh import MESH
from hp_explore.codegen.runtime.pipeline import Anchored, scheduled, stage_process_group
from hp_explore.codegen.runtime.training.engine import engine_of, reduced
from hp_explore.codegen.runtime.training.settings import MICROBATCHES, PIPELINE_AXIS, SCHEDULE
from hp_explore.codegen.runtime.training.step import TrainingStep


class ScheduledStage(torch.nn.Module):
    """One stage of the model. The schedule tells it which microbatch to run."""

    step: TrainingStep
    on_backward: Callable[..., None]

    def __init__(self, model: Any, number: int, is_last: bool) -> None:
        super().__init__()
        self.model, self.number, self.is_last = model, number, is_last

    def forward(self, *received: torch.Tensor, index: torch.Tensor, anchor: torch.Tensor) -> Any:
        with scheduled(self.number, received), in_call(sizes_agree=True):
            made = self.model(**self.step.inputs[int(index)])
        made = [self.step.loss(made, int(index))[None]] if self.is_last else made
        # A split backward pass finds only the weights on a path from the stage's inputs.
        made = [Anchored.apply(x, anchor) if x.requires_grad else x for x in made]
        if tracked := [x for x in made if x.requires_grad]:
            torch.autograd.graph.register_multi_grad_hook(tracked, self.on_backward, mode="any")
        return tuple(x.contiguous() for x in made)


def make_schedule(model: Any, borders: list[Any]) -> tuple[list[ScheduledStage], Any]:
    def example(metas: Any) -> tuple[torch.Tensor, ...]:
        return tuple(torch.empty(s, dtype=t, device="meta", requires_grad=g) for s, t, g in metas)

    ends, count = [(), *borders, [((1,), torch.float32, True)]], len(borders) + 1
    numbers = range(MESH.here[PIPELINE_AXIS], count, MESH.shape[PIPELINE_AXIS])
    modules = [ScheduledStage(model, number, number == count - 1) for number in numbers]
    stages = [
        pipelining.PipelineStage(
            *(module, number, count, MESH.device),
            input_args=example(ends[number]),
            output_args=example(ends[number + 1]),
            group=stage_process_group(PIPELINE_AXIS),
        )
        for module, number in zip(modules, numbers, strict=True)
    ]
    kind = getattr(pipelining, SCHEDULE)
    own = stages[0] if SCHEDULE in ("ScheduleGPipe", "Schedule1F1B") else stages
    return modules, kind(own, MICROBATCHES, lambda loss, _: loss[0].sum(), scale_grads=False)


def run_schedule(model: Any, step: TrainingStep) -> torch.Tensor:
    if not step.is_even:
        raise ValueError(
            f"A pipeline needs equal microbatches, so give each rank the same multiple of "
            f"{MICROBATCHES} rows. Pad the batch, or drop an uneven last one."
        )
    engine, splits_backward = engine_of(model), SCHEDULE.endswith("ZeroBubble")
    with scheduled(None), torch.no_grad():
        borders = model.forward(**step.inputs[0])[0]
    if vars(engine).get("borders") != borders:  # A schedule owns buffers of these shapes.
        engine.borders, engine.schedule = borders, None
        engine.schedule = make_schedule(model, borders)
    modules, schedule = engine.schedule
    passes = MICROBATCHES * len(modules)
    with engine.microbatches(model, splits_backward) as before_last:

        def on_backward(*_: Any) -> None:
            nonlocal passes
            if not splits_backward and (passes := passes - 1) == 0:
                before_last()

        for module in modules:
            module.step, module.on_backward = step, on_backward
        anchor = torch.zeros(MICROBATCHES, device=MESH.device, requires_grad=True)
        index = torch.arange(MICROBATCHES, device="cpu")
        schedule.step(index=index, anchor=anchor, target=index, return_outputs=False)
        if passes:  # No pass was known to be the last, so an empty one sets off the reductions.
            before_last()
            with scheduled(None), in_call(sizes_agree=True):
                model(**step.inputs[0])[1].backward()
    return reduced(step.result().double(), [PIPELINE_AXIS]).float()
