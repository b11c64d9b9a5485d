"""The calls that a real loader makes of a transformers model, beside the one that was traced.

A batch may come with a padding mask, with the positions of packed documents, or with neither. The
model makes other calls for each, so each is traced and inferred under the same plan.
"""

import contextlib
import inspect
from typing import Any

import torch

from hp_explore.capture.example_inputs import with_example
from hp_explore.capture.retrace import retrace
from hp_explore.codegen.file.loss import loss_of
from hp_explore.errors import ExploreError
from hp_explore.graph.mask_shortcuts import MASKS, is_mask_shortcut
from hp_explore.graph.program import Program, Value
from hp_explore.inference import partition
from hp_explore.inference.analysis.input_dims import microbatch_dims
from hp_explore.inference.analysis.program_facts import facts_of
from hp_explore.inference.steps import RankProgram
from hp_explore.layout import Layout
from hp_explore.plan.patterns import escape, resolve
from hp_explore.schedule.on_torch import boundary_pins


def text_arguments(program: Program) -> dict[str, Any] | None:
    """The traced arguments by name, if this is a transformers model that was given tokens."""
    model = program.root.callee
    inside = model.modules() if isinstance(model, torch.nn.Module) else ()
    if not any(hasattr(type(module), "_init_weights") for module in inside):
        return None
    args, kwargs = program.example
    given = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
    given = {name: value for name, value in given.items() if value is not None}
    ids = given.get("input_ids")
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or len(given) < len(args):
        return None
    is_plain = all(getattr(given.get(name, ids), "shape", 0) == ids.shape for name in MASKS)
    return given if is_plain else None


def takes_labels(program: Program) -> bool:
    """Whether it is a causal language model, whose loss needs nothing but labels."""
    model = program.root.callee
    if not hasattr(model, "generate") or not hasattr(model, "loss_type"):
        return False
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    # transformers reads `loss_type` off the class's name, which GPT-2's does not give away.
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model.config.model_type)
    is_listed = any(type(module).__name__ == causal for module in model.modules())
    return model.loss_type == "ForCausalLM" or is_listed


def traced_with(program: Program, given: dict[str, Any], *added: str) -> Program:
    """Traces the model on `given` and more. Masks have no values, so it takes no shortcut."""
    blank = torch.empty(given["input_ids"].shape, dtype=torch.long, device="meta")
    masks = {name: given[name].to("meta") for name in MASKS if name in given}
    return retrace(program, (), given | masks | dict.fromkeys(added, blank))


def under_the_same_plan(ranks: RankProgram, program: Program, **sections: Any) -> RankProgram:
    pins, mesh = boundary_pins(ranks), ranks.mesh
    rows = ranks.sources[ranks.program.inputs["input_ids"]].local.layout
    inputs = {name: pins["inputs"].get(name, rows) for name in map(escape, program.inputs)}
    known = pins["outputs"] | {"loss": Layout.replicated(mesh, 0)}
    outputs = {x: known[x] for x in map(escape, program.outputs) if x in known and not x.isdigit()}
    values = {}
    for pattern, layout in ranks.plan.values.items():
        with contextlib.suppress(ExploreError):  # It pins a call that is no longer made.
            names = resolve([pattern], facts_of(program).values, "values")
            if all(facts_of(program).values[name].type.ndim == layout.ndim for name in names):
                values[pattern] = layout
    plan = ranks.plan.replace(inputs=inputs, outputs=outputs, values=values, model=None)
    return partition(program, plan.replace(**sections))


def calls_to_export(ranks: RankProgram) -> list[RankProgram]:
    """The traced call, made right for any padding, and then the others that the plan can run."""
    program = ranks.program
    if ranks.plan.source_rules or (given := text_arguments(program)) is None:
        return [ranks]
    found, is_causal = [ranks], takes_labels(program)
    skips_mask = any(x.observed and is_mask_shortcut(x.spans) for x in program.calls)
    has_count = "num_items_in_batch" in given and loss_of(program).is_of_causal_lm
    if has_count:  # The file scales the mean, for any count or none.
        del given["num_items_in_batch"]
    if skips_mask or has_count:
        with contextlib.suppress(ExploreError):
            found = [under_the_same_plan(ranks, traced_with(program, given))]
    plain = {name: value for name, value in given.items() if name not in MASKS}
    labels = ("labels",) * (program.from_config and is_causal and "labels" not in given)
    accepted = inspect.signature(program.root.callee.forward).parameters
    masks = [("attention_mask",)] * ("attention_mask" in accepted)
    for added in [(), *masks, *[("position_ids",)] * is_causal]:
        if {*plain, *labels, *added} != {*given}:
            with contextlib.suppress(ExploreError):
                again = traced_with(program, plain, *labels, *added)
                found.append(under_the_same_plan(ranks, again))
    return found


def on_one_microbatch(ranks: RankProgram) -> RankProgram:
    """For a model whose code is right for one batch size only."""
    program, dims = ranks.program, microbatch_dims(ranks.program)

    def first(value: Value, tensor: torch.Tensor) -> torch.Tensor:
        part = tensor.chunk(ranks.plan.microbatches, dims[value])[0] if value in dims else tensor
        return part.detach().contiguous().requires_grad_(tensor.requires_grad)

    again = retrace(program, *with_example(program, first))
    return partition(again, ranks.plan.replace(**boundary_pins(ranks), microbatches=1, model=None))
