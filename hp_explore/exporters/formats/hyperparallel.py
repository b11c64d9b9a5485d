"""HyperParallel's `plan_overrides`: the placements of each module's weights and activations."""

import glob
import warnings
from collections.abc import Iterator

from hp_explore.codegen.emit.expressions import comment_lines, literal
from hp_explore.codegen.file.step_notes import step_comment
from hp_explore.errors import LayoutError
from hp_explore.exporters.hooks.check import HookedModel, hooked, tensor_axes
from hp_explore.exporters.hooks.extract import Hook, HookLayouts
from hp_explore.exporters.hooks.fsdp import data_parallel
from hp_explore.exporters.hooks.parallel_modules import ModuleKind, stored
from hp_explore.exporters.hooks.stored_sizes import divided_attributes
from hp_explore.exporters.refusal import refuse
from hp_explore.graph.program import Region
from hp_explore.graph.wording import module_words
from hp_explore.importers.hyperparallel import MODEL_AXES
from hp_explore.importers.model_axis_pins import parameters_by_name
from hp_explore.importers.placements import live_axes
from hp_explore.inference import RankProgram
from hp_explore.layout import Layout
from hp_explore.layout.peers import placement_specs
from hp_explore.layout.split import is_even
from hp_explore.plan.patterns import matching

TITLE = "HyperParallel's plan_overrides"

_HEADER = """\
# Written by hp-explore for {mesh}, from HyperParallel's source at cdacc60, and not run with it.
# In Python, pass these to ShardingPlanner with derive=False, which turns its templates off.
# A training YAML cannot say that. There they are merged with the templates, which fit them with
#   accelerator: {accelerator}
"""
_OTHER_VERSION = (
    "Some versions have no local_compute_fn or inner_wrapper. There, match MODULE.forward and "
    "write replace: {kind: method, implementation: PATH}."
)


def plan_overrides(rank_program: RankProgram) -> str:
    mesh = rank_program.mesh
    others = [name for name in tensor_axes(rank_program) if name not in MODEL_AXES]
    known = ", ".join(MODEL_AXES)
    refuse(TITLE, (f"Weights are sharded over {x}, but its axes are {known}." for x in others))
    axes = [name for name in live_axes(mesh) if name in MODEL_AXES]
    found = hooked(rank_program, axes, TITLE, injections=True)
    data = data_parallel(found)
    borders = _borders(found)
    owned: dict[str, list[str]] = {name: [] for name in borders}
    for name in parameters_by_name(rank_program.program):
        owned.setdefault(_owner(name, borders), []).append(name)
    entries, reasons = {}, []
    for module, names in owned.items():
        try:
            entries[module] = "".join(_lines(found, module, names, borders.get(module)))
        except LayoutError as error:
            reasons.append(f"{module_words(module)}: {error}")
    refuse(TITLE, reasons)
    divided = divided_attributes(found, mesh.shape.get("tp", 1))
    for module in dict.fromkeys(module for module, _ in divided):
        listed = ", ".join(name for owner, name in divided if owner == module)
        entries[module] = entries.get(module) or "\n    params: {}"
        entries[module] += f"\n    tp_divide_attrs: [{listed}]"

    entries = {name: lines for name, lines in entries.items() if lines}
    if notes := list(_unmatched(owned.get("", []), list(entries))):
        warnings.warn("\n".join(notes), stacklevel=5)
    notes += [_OTHER_VERSION] * bool(rank_program.plan.injections)
    for over, what in ((data.replicas, "replicated"), (data.shards, "sharded")):
        if listed := ", ".join(over):
            notes.append(f"Set in the trainer: data parallel over {listed}, parameters {what}.")
    text = _HEADER.format(mesh=mesh, accelerator=_accelerator(found))
    text += step_comment(rank_program.plan)
    text += "".join(f"{line}\n" for note in notes for line in comment_lines(note))
    # Exact names, since with the templates off a glob may match nothing.
    listed = "".join(
        f"\n  - match: {literal(glob.escape(x))}{lines}" for x, lines in entries.items()
    )
    return f"{text}plan_overrides:{listed or ' []'}\n"


def _unmatched(of_the_root: list[str], modules: list[str]) -> Iterator[str]:
    if of_the_root:
        yield (
            f"An entry cannot match the model itself, so none declares {', '.join(of_the_root)}, "
            "which the plan replicates. With templates on, set allow_uncovered_params."
        )
    if odd := [name for name in modules if glob.escape(name) != name]:
        yield f"HyperParallel takes {', '.join(odd)} for a glob, and may skip it. Rename it."


def _accelerator(found: HookedModel) -> str:
    """The settings under which the templates' layouts between modules are the plan's."""

    def has_tp(layout: Layout, dims: slice) -> bool:
        return any(getattr(x, "name", "") == "tp" for split in layout.dims[dims] for x in split)

    ranks = found.rank_program
    given = [port.wanted for hook in found.hooks.values() for port in hook.outputs.values()]
    settings = {f"{name}_size": str(ranks.mesh.shape[name]) for name in found.axes} | {
        "sequence_parallel": any(x.ndim == 3 and has_tp(x, slice(1, 2)) for x in given),
        "loss_parallel": any(has_tp(x.layout, slice(-1, None)) for x in ranks.outputs),
    }
    return "{" + ", ".join(f"{key}: {str(x).lower()}" for key, x in settings.items()) + "}"


def _borders(found: HookedModel) -> dict[str, Hook]:
    """The modules that get an entry. A block of parallel Linears gets one for all of them."""
    borders: dict[Region, Hook] = {}
    for region, hook in reversed(found.hooks.items()):
        inner = {node: borders[node] for node in region.nodes if node in borders}  # type: ignore[index]
        if region.parent and (block := _as_block(region, hook, inner)):
            borders = {each: border for each, border in borders.items() if each not in inner}
            borders[region] = block
        elif hook.kind or hook.reshards:
            borders[region] = hook
    return {region.name: hook for region, hook in reversed(borders.items())}


def _as_block(region: Region, hook: Hook, inner: dict[Region, Hook]) -> Hook | None:
    """The hook of a block, if it can take over the only reshard inside: its result's."""
    kinds = {border.kind for border in inner.values()}
    resharding = [each for each, border in inner.items() if border.reshards]
    linears = {ModuleKind.COLUMNS, ModuleKind.ROWS}
    if kinds - {ModuleKind.SHARED} != linears or len(resharding) != 1:
        return None
    if resharding[0].result is not region.outputs.get("0") or "0" not in hook.outputs:
        return None
    last = inner[resharding[0]]
    if any(port.reshards for port in (*last.inputs.values(), *hook.outputs.values())):
        return None
    return Hook(None, hook.inputs, {"0": last.outputs["0"]})


def _owner(parameter: str, borders: dict[str, Hook]) -> str:
    """The parameter's module, or the block that took that module over."""
    module = parameter.rpartition(".")[0]
    block = module.rpartition(".")[0]
    output = borders[block].outputs.get("0") if block in borders else None
    is_block = output is not None and output.given.partials
    return block if module not in borders and is_block else module


def _lines(found: HookedModel, module: str, names: list[str], border: Hook | None) -> Iterator[str]:
    rank_program = found.rank_program
    values = parameters_by_name(rank_program.program)
    held = {name: stored(rank_program, values[name], found.axes) for name in names}
    if not module:
        if border or any(layout.axes for layout in held.values()):
            raise LayoutError("No entry can match the model itself. Put it inside another module.")
        return
    for name, layout in held.items():
        if not all(map(is_even, values[name].type.shape, layout.dims)):
            raise LayoutError(f"{layout} shards {name} unevenly, but shards must be equal.")
    inputs: dict[str, HookLayouts] = border.inputs if border else {}
    outputs = dict(border.outputs) if border else {}
    first = {"output": outputs.pop("0")} if "0" in outputs else {}
    if any(port.reshards for port in outputs.values()):
        raise LayoutError("Only a module's first output can be resharded.")
    fields = {
        "params": {name.removeprefix(f"{module}."): layout for name, layout in held.items()},
        "in_src": {name: port.given for name, port in inputs.items()},
        "in_dst": {name: port.wanted for name, port in inputs.items()},
        "out_src": {name: port.given for name, port in first.items()},
        "out_dst": {name: port.wanted for name, port in first.items()},
    }
    for field, layouts in fields.items():
        if layouts or border:
            yield f"\n    {field}:{'' if layouts else ' {}'}"
        for name, layout in layouts.items():
            yield f"\n      {literal(name)}: {_placements(layout, found.axes)}"
    yield from _injections(rank_program, module)


def _injections(rank_program: RankProgram, module: str) -> Iterator[str]:
    kind = type(rank_program.program.root.callee.get_submodule(module))
    targets: dict[str, str] = {}
    for rule in rank_program.plan.injections:
        if rule.applies_to(kind) and any(matching(pattern, [module]) for pattern in rule.match):
            if targets.keys() & rule.targets.keys():
                raise LayoutError("Several rules give it the same kind of injection.")
            targets |= rule.targets
    for key, path in targets.items():
        yield f"\n    {key}: {{_target_: {literal(path)}}}"
    if "inner_wrapper" in targets:
        yield "\n    inner_target: self"
    if targets:
        yield "\n    region_dispatch: false"


def _placements(layout: Layout, axes: tuple[str, ...]) -> str:
    try:
        specs = dict(zip(layout.mesh.shape, placement_specs(layout), strict=True))
    except LayoutError:
        raise LayoutError(f"replicate, partial and shard(N) cannot express {layout}.") from None
    words = []
    for name in axes:
        kind, arguments = specs[name]
        if kind == "Partial" and arguments != ("sum",):
            raise LayoutError(f"partial is a sum, so it cannot express {layout}.")
        words.append(f"{name}: {f'shard({arguments[0]})' if kind == 'Shard' else kind.lower()}")
    return f"{{{', '.join(words)}}}"
