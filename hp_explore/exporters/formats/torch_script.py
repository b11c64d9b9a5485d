"""The `torch` format: torch's stock styles on the unmodified model, or else generated forwards."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from hp_explore.codegen.emit.expressions import literal, wrapped
from hp_explore.codegen.emit.name_lists import names_text
from hp_explore.codegen.emit.namespace import Namespace
from hp_explore.codegen.exported import torch_file
from hp_explore.codegen.file.assemble import linked
from hp_explore.codegen.file.header import header
from hp_explore.codegen.file.loss import Loss, loss_of
from hp_explore.codegen.file.step_notes import no_file_can
from hp_explore.codegen.file.torch_storage import Grouping, dtype_options, units_of
from hp_explore.codegen.file.training import StepText
from hp_explore.codegen.guards.other_calls import (
    takes_labels,
    text_arguments,
    traced_with,
    under_the_same_plan,
)
from hp_explore.codegen.guards.other_sizes import steps_of_sizes
from hp_explore.errors import ExploreError
from hp_explore.exporters.formats.torch_styles import Styles, style_code
from hp_explore.exporters.globs import as_globs
from hp_explore.exporters.hooks.branches import own_branches
from hp_explore.exporters.hooks.check import HookedModel, hooked, one_tensor_axis
from hp_explore.exporters.hooks.fsdp import data_parallel
from hp_explore.exporters.multiline import assignment
from hp_explore.exporters.refusal import ExportError, refuse
from hp_explore.graph.mask_shortcuts import MASKS
from hp_explore.graph.program import Program, Value
from hp_explore.inference import RankProgram
from hp_explore.inference.steps import Reshard, steps_of_kind
from hp_explore.layout.split import split_text
from hp_explore.schedule.on_torch import (
    for_torch,
    names_of,
    unlike_the_plan,
    zero_axes,
    zero_stage,
)

TITLE = "parallelize_module with fully_shard"

_START = '''\
def parallelize(model, device_mesh):
    """Shards `model` in place for this rank, and returns it."""
    if dict(zip(device_mesh.mesh_dim_names or (), device_mesh.shape, strict=False)) != AXES:
        raise ValueError(f"This plan is for the mesh {AXES}, not {device_mesh}.")
    MESH.connect(device_mesh, AXES, groups=[])'''
_TIE = """\
for name, first in TIED.items():  # Each style made a parameter of its own.
    module, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(module), attribute, model.get_parameter(first))"""
_STYLES = (
    *("ColwiseParallel", "PrepareModuleInput", "PrepareModuleOutput", "RowwiseParallel"),
    *("SequenceParallel", "parallelize_module"),
)


class _Stock(NamedTuple):
    """A plan that torch's own styles can express."""

    found: HookedModel
    styles: Styles
    grouping: Grouping
    loss: Loss
    vocabulary: tuple[str, ...]  # The axes that shard the logits, for a language model's loss.


def torch_script(rank_program: RankProgram, *, as_traced: bool = False) -> str:
    refuse("The torch file", no_file_can(rank_program), python_can=False)
    try:
        stock = _stock(rank_program)
    except ExportError:
        return torch_file(rank_program, as_traced=as_traced)
    return _script(rank_program, stock)


def _stock(planned: RankProgram) -> _Stock:
    """Raises `ExportError` if the model needs generated forwards."""
    if planned.pipeline or not isinstance(planned.program.root.callee, nn.Module):
        raise ExportError(TITLE, ["It takes one module, on every rank."])
    if any(step.offsets for step in steps_of_kind(Reshard, planned.steps)):
        raise ExportError(TITLE, ["It sends no tokens to experts."])  # Known without a trace.
    ranks, loss, vocabulary = _without_loss(for_torch(planned))
    found = hooked(ranks, one_tensor_axis(ranks, TITLE), TITLE, whole_step=True)
    refuse(TITLE, own_branches(ranks.program))
    data, axes = data_parallel(found), zero_axes(planned)
    trained = [x for value, x in axes.items() if planned.sources[value].grad] or [*axes.values()]
    shards = frozenset().union(*(each.state for each in trained))
    if data.shards or len({each.weight for each in axes.values()}) > 1:
        raise ExportError(TITLE, ["It shards all parameters alike."])
    if any(planned.sources[value].grad for value in axes) and not shards <= {*data.replicas}:
        raise ExportError(TITLE, ["It shards parameters over the batch's axes."])
    replicas = tuple(name for name in data.replicas if name not in shards)
    grouping = Grouping(replicas, tuple(x for x in ranks.mesh.shape if x in shards), found.axes)
    return _Stock(found, Styles(found), grouping, loss, vocabulary)


def _without_loss(ranks: RankProgram) -> tuple[RankProgram, Loss, tuple[str, ...]]:
    """A language model up to its logits, where the file's own loss can take over from there.

    Masks are left out too: the unmodified model makes its own, of a rank's rows.
    """
    program, given = ranks.program, text_arguments(ranks.program)
    if given is None:
        return ranks, loss_of(program), ()
    rows = ranks.sources[program.inputs["input_ids"]].local.layout
    alike = [x for x, v in program.inputs.items() if ranks.sources[v].local.layout == rows]
    left_out = [name for name in MASKS if name in alike]

    def without(*names: str) -> RankProgram:
        plain = {name: value for name, value in given.items() if name not in (*left_out, *names)}
        is_same = len(plain) == len(given)
        return ranks if is_same else under_the_same_plan(ranks, traced_with(program, plain))

    with contextlib.suppress(ExploreError):
        if takes_labels(program) and ("labels" in alike or "labels" not in given):
            plain = {name: value for name, value in given.items() if name != "num_items_in_batch"}
            is_labelled = "labels" in given and len(plain) == len(given)
            labelled = program if is_labelled else traced_with(program, plain, "labels")
            if _only_adds_the_loss(labelled):
                inner = without("labels", "num_items_in_batch")
                logits = inner.outputs[[*inner.program.outputs].index("logits")].layout
                is_plain = logits.dims[:2] == (rows.dims[0], ()) and len(logits.dims[2]) < 2
                if is_plain and not logits.partials:
                    return inner, loss_of(labelled), tuple(names_of(logits.with_dim(0, ())))
        inner = without()
        return inner, loss_of(inner.program), ()
    return ranks, loss_of(program), ()


def _only_adds_the_loss(program: Program) -> bool:
    """Whether labels reach nothing but transformers' loss, which reads the returned logits."""
    made, read = set[Value](), set[Value]()
    for call in program.calls:
        if any(span.function == "ForCausalLMLoss" for span in call.spans):
            made.update(call.results)
            read.update(call.operands)
        elif program.inputs["labels"] in call.operands:
            return False
    ends = {program.inputs["labels"], program.outputs.get("logits")}
    return loss_of(program).is_of_causal_lm and read - made == ends


def _script(planned: RankProgram, stock: _Stock) -> str:
    ranks, namespace = stock.found.rank_program, Namespace()
    step = StepText([dataclasses.replace(ranks, plan=planned.plan)], stock.loss)
    constants = [
        f"AXES = {literal(dict(ranks.mesh.shape))}",
        assignment("LAYOUTS", _layouts(planned)),
    ]
    modules = [name for name, _ in step.model.named_modules(remove_duplicate=False)]
    styles = stock.styles
    tables = {"INPUTS": styles.inputs, "WEIGHTS": styles.weights, "OUTPUTS": styles.outputs}
    for title, table in tables.items():
        globs = as_globs(table, modules) if table else {}
        entries = {key: style_code(key, style) for key, style in globs.items()}
        constants += [assignment(title, entries)] if entries else []
    if tied := _tied(stock.found):
        constants.append(assignment("TIED", tied))
    lines = _lines(planned, stock, step, [title for title in tables if tables[title]], bool(tied))
    body = [x for line in lines for part in line.split("\n") for x in wrapped(f"    {part}")]
    for name in _STYLES:
        namespace.by_path(f"torch.distributed.tensor.parallel.{name}")
    sizes = {name: range(n, 2 * n, n) for name, n in steps_of_sizes(ranks).items()}
    settings = step.settings(sizes, VOCABULARY_AXES=stock.vocabulary)
    notes = [*unlike_the_plan(planned), *step.notes(lambda region: region)]
    parts = ["\n".join([_START, *body]), *step.functions(namespace)]
    head = [header(planned, True, notes)]
    return linked(head, constants, parts, settings, step.offered(), namespace)


def _lines(
    planned: RankProgram, stock: _Stock, step: StepText, tables: list[str], is_tied: bool
) -> Iterator[str]:
    """The body of `parallelize`."""
    grouping, mesh, ranks = stock.grouping, planned.mesh, stock.found.rank_program
    has_data = bool(grouping.replicas or grouping.shards)
    tensor = grouping.part(mesh, "mesh", data=not has_data, tensor=True)
    yield grouping.mesh_line(mesh, "mesh")
    yield f"engine = model.parallel_plan = TorchEngine(zero={zero_stage(planned)})"
    if tables:
        yield f"for styles in [{', '.join(tables)}]:"
        yield f"    parallelize_module(model, {tensor}, styles)"
    yield from [_TIE] * is_tied
    if grouping.tensor or not has_data:
        yield f"engine.distribute(model, {tensor})"
    if stock.loss.is_of_causal_lm and "labels" not in ranks.program.inputs:
        owner = "model.get_base_model()" if hasattr(step.model, "peft_config") else "model"
        yield f"{owner}.loss_function = causal_lm_loss"
    yield from step.recompute_lines(lambda region: region)
    yield from step.precision_lines()
    yield 'wrap(model, [""], running)'
    if grouping.tensor:  # Dropout must keep the replicas in a tensor group equal.
        rows = split_text(step.batch_split())
        own = f", MESH.position({literal(rows)}, MESH.here)" * (rows != "_" and has_data)
        yield f'wrap(model, [""], lambda forward: with_common_stream(forward, device_mesh{own}))'
    if has_data:
        layers = [units[0] for units in units_of([ranks], lambda name: True).values() if units[0]]
        data = grouping.part(mesh, "mesh", data=True, tensor=False)
        options = dtype_options(planned.plan, planned.program)
        yield f"engine.fully_shard(model, {names_text([*layers, ''])}, {data}{options})"
    yield "return model"


def _layouts(rank_program: RankProgram) -> dict[str, str]:
    program = rank_program.program
    inputs = {name: rank_program.sources[value].local for name, value in program.inputs.items()}
    outputs = zip(program.outputs, rank_program.outputs, strict=True)
    named = inputs | {f"output {name}": local for name, local in outputs}
    return {name: str(local.layout) for name, local in named.items()}


def _tied(found: HookedModel) -> dict[str, str]:
    """Maps the other names of each tied weight that a style replaces to the replaced one."""
    styled = {region.name for region, hook in found.hooks.items() if hook.kind}
    tied: dict[str, str] = {}
    for value in found.rank_program.program.params.values():
        names = (value.name, *value.other_names)
        first = next((name for name in names if name.rpartition(".")[0] in styled), None)
        if first:
            tied |= {name: first for name in names if name != first}
    return tied
