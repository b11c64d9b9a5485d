"""A `DistributedConfig` with a `tp_plan`, as the JSON that `from_pretrained` takes as a dict."""

import json
import math
import warnings
from collections.abc import Iterator
from typing import Any

from hp_explore.codegen.file.step_notes import step_notes
from hp_explore.errors import PlanError
from hp_explore.exporters.hooks.check import HookedModel, hooked, one_tensor_axis
from hp_explore.exporters.hooks.extract import Hook
from hp_explore.exporters.hooks.fsdp import data_parallel
from hp_explore.exporters.hooks.parallel_modules import ModuleKind, own_parameters, stored
from hp_explore.exporters.refusal import ExportError, refuse
from hp_explore.graph.program import Region
from hp_explore.graph.repeats import repeats_of
from hp_explore.importers.placements import live_axes
from hp_explore.importers.styles import (
    STYLES,
    heads_in,
    installed_styles,
    placed,
    rule_key,
    transformers_model,
)
from hp_explore.inference import RankProgram
from hp_explore.layout import Blocks

TITLE = "A transformers tp_plan"
_SUMS_GRADIENT = "replicated_with_grad_allreduce"
_CANDIDATES = {
    ModuleKind.COLUMNS: ("colwise", "colwise_gather_output", "unit_colwise", "packed_colwise"),
    ModuleKind.ROWS: ("rowwise", "rowwise_split_input"),
    ModuleKind.VOCABULARY: ("embedding_rowwise",),
    ModuleKind.FEATURES: ("embedding_colwise",),
}


def distributed_config(rank_program: RankProgram) -> str:
    try:
        model = transformers_model(rank_program.program)
    except PlanError as error:
        raise ExportError(TITLE, [str(error)]) from None
    mesh = rank_program.mesh
    found = hooked(rank_program, one_tensor_axis(rank_program, TITLE), TITLE)
    shards = data_parallel(found).shards
    replicas = [name for name in live_axes(mesh) if name not in (*shards, *found.axes)]
    styles, reasons = _styles(found, model)
    order = [*replicas, *shards, *found.axes]
    if order != live_axes(mesh) or not isinstance(mesh.ranks, range):
        reasons.append(
            f"transformers makes its own mesh, with plain ranks and the axes in the order "
            f"{', '.join(order)}."
        )
    wrong = _wrong_under_accumulation(styles)
    refuse(TITLE, reasons + wrong * (rank_program.plan.microbatches > 1))
    found.validate()

    sizes = {"tp_size": found.axes, "fsdp_size": shards, "dp_replicate_size": replicas}
    config: dict[str, Any] = {
        key: math.prod(mesh.shape[name] for name in axes)
        for key, axes in sizes.items()
        if axes or key == "tp_size"
    }
    if found.axes:
        # It is merged over the stock plan, so each stock rule that is not wanted is turned off.
        config["tp_plan"] = dict.fromkeys(model.tp_plan or (), "replicate") | styles
    if (shards or replicas) and not model.fsdp_plan:
        layers = [each.regions[0].name for each in repeats_of(rank_program.program)]
        config["fsdp_plan"] = dict.fromkeys(map(rule_key, layers[:1]), "free_full_weight")
        if not layers:
            raise ExportError(TITLE, ["The model has no fsdp_plan, and no layers to make one of."])
    notes = [f"Do not accumulate gradients. {reason}" for reason in wrong]
    notes += [*_needs_own_loss(found), *step_notes(rank_program.plan)]
    if notes:  # JSON has no place for a comment.
        warnings.warn("\n".join(notes), stacklevel=5)
    return json.dumps(config, indent=2) + "\n"


def _wrong_under_accumulation(styles: dict[str, str]) -> list[str]:
    names = ", ".join(key for key, style in styles.items() if style == _SUMS_GRADIENT)
    reason = (
        f"After each backward pass transformers all-reduces the whole .grad of {names}, so it "
        "would count earlier microbatches again. The torch format sums them rightly."
    )
    return [reason] if names else []


def _needs_own_loss(found: HookedModel) -> Iterator[str]:
    ranks = found.rank_program
    logits = dict(zip(ranks.program.outputs, ranks.outputs, strict=True)).get("logits")
    if logits and any(axis.name in found.axes for axis in logits.layout.axes):
        yield (
            f"The logits stay sharded as {logits.layout}, so the model's own loss fails on "
            "labels=. To use it, pin the logits as replicated over that axis, and export again."
        )


def _styles(found: HookedModel, model: Any) -> tuple[dict[str, str], list[str]]:
    by_module, reasons, installed = {}, [], installed_styles()
    for region, hook in found.hooks.items():
        style = _style(found, model, region, hook) if hook.kind else None
        if style in installed:
            by_module[region.name] = style
        elif style:
            reasons.append(f"{region.name} needs {style}, which the installed transformers lacks.")
        elif hook.kind or hook.reshards:
            needs = ", ".join(_needs(found, region, hook))
            reasons.append(f"No style does what {region.name} needs: {needs}.")
    styles = {rule_key(name): style for name, style in by_module.items()}
    for name, _ in model.named_modules() if not reasons else ():
        if styles.get(key := rule_key(name)) != by_module.get(name):
            reasons.append(f"A rule holds for every layer, and {name} differs from another {key}.")
    for key in model.tp_plan or ():
        # A stock rule on a parameter comes before the rule on its module.
        if key not in styles and key.rpartition(".")[0] in styles:
            styles[key] = styles[key.rpartition(".")[0]]
    return styles, reasons


def _style(found: HookedModel, model: Any, region: Region, hook: Hook) -> str | None:
    if hook.kind is ModuleKind.SHARED:
        return None if hook.reshards else _SUMS_GRADIENT
    assert hook.kind is not None
    mesh, parameters = found.rank_program.mesh, own_parameters(region)
    held = [stored(found.rank_program, value, found.axes) for value in parameters]
    taken, output = [port.given for port in hook.inputs.values()], hook.outputs["0"]
    for name in _CANDIDATES.get(hook.kind, ()):
        style = STYLES[name]
        assert style.takes is not None and style.makes is not None and style.gives is not None
        heads = heads_in(model, style, parameters[0].type.shape)
        split = style.split(mesh.axis(found.axes[0]), heads)
        ends = [placed(mesh, at, split, output.given.ndim) for at in (style.makes, style.gives)]
        if (
            held == [style.parameter(mesh, split, layout.ndim) for layout in held]
            and taken == [placed(mesh, style.takes, split, layout.ndim) for layout in taken]
            and list(output) == ends
        ):
            return name
    return None


def _needs(found: HookedModel, region: Region, hook: Hook) -> Iterator[str]:
    for value in own_parameters(region) if hook.kind else ():
        layout = stored(found.rank_program, value, found.axes)
        fused = any(isinstance(term, Blocks) for split in layout.dims for term in split)
        yield f"{value.name.rpartition('.')[2]} {'in fused blocks ' * fused}as {layout}"
    for side, ports in (("input", hook.inputs), ("output", hook.outputs)):
        for port in ports.values():
            if port.reshards:
                yield f"an {side} that goes from {port.given} to {port.wanted}"
