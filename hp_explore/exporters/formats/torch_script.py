"""A script that shards the unmodified model with `parallelize_module` and `fully_shard`."""

from hp_explore.codegen.emit.expressions import literal
from hp_explore.codegen.emit.imports import import_block
from hp_explore.codegen.emit.link_runtime import Import, global_names
from hp_explore.codegen.file.step_notes import step_comment
from hp_explore.exporters.formats.torch_styles import Styles, style_code
from hp_explore.exporters.globs import as_globs
from hp_explore.exporters.hooks.check import HookedModel, hooked, one_tensor_axis
from hp_explore.exporters.hooks.fsdp import DataParallel, data_parallel
from hp_explore.exporters.multiline import assignment, spread
from hp_explore.graph.program import Program
from hp_explore.graph.pytree import unique
from hp_explore.graph.repeats import relative_name, repeats_of
from hp_explore.graph.walk import readers
from hp_explore.inference import RankProgram
from hp_explore.layout import Mesh

TITLE = "parallelize_module with fully_shard"

_HEADER = '''\
"""Shards the model with torch's own tensor and data parallelism. Written by hp-explore.

    device_mesh = init_device_mesh("cuda", tuple(AXES.values()), mesh_dim_names=tuple(AXES))
    model = parallelize(model, device_mesh)

Build the model with the same weights on every rank. Each rank passes its shards of the inputs and
gets its shards of the outputs, as LAYOUTS has them. Gradients are added up over the ranks, not
averaged: divide each rank's part of the loss by the global count. Seed all ranks of a tensor group
alike, so that dropout keeps their replicas equal.
"""
'''
_IMPORTS = {
    "torch.distributed.device_mesh": ("DeviceMesh",),
    "torch.distributed.fsdp": ("fully_shard",),
    "torch.distributed.tensor": ("Replicate", "Shard"),
    "torch.distributed.tensor.parallel": (
        *("ColwiseParallel", "PrepareModuleInput", "PrepareModuleOutput", "RowwiseParallel"),
        *("SequenceParallel", "parallelize_module"),
    ),
}
_START = """

def parallelize(model, device_mesh):
    given = list(zip(device_mesh.mesh_dim_names or (), device_mesh.shape, strict=False))
    if given != list(AXES.items()):
        raise ValueError(f"This plan is for the mesh {AXES}, not {dict(given)}.")
"""
_REGROUP = """\
    # fully_shard takes an axis of replicas and one of shards, of the same mesh as the tensor axis.
    ranks = device_mesh.mesh.permute({order}).reshape({shape})
    mesh = DeviceMesh(device_mesh.device_type, ranks, mesh_dim_names={names})
"""
_TENSOR = """\
    for styles in [{tables}]:
        parallelize_module(model, {mesh}, styles)
"""
_TIE = """\
    # Each style made a parameter of its own.
    for name, first in TIED.items():
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, model.get_parameter(first))
"""
_DATA = """\
    for module in [*map(model.get_submodule, LAYERS), model]:
        fully_shard(module, mesh={mesh}, reshard_after_forward=True)
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
"""


def torch_script(rank_program: RankProgram) -> str:
    found = hooked(rank_program, one_tensor_axis(rank_program, TITLE), TITLE)
    data, styles = data_parallel(found), Styles(found)
    program, mesh = rank_program.program, rank_program.mesh
    constants = [
        f"AXES = {literal(dict(mesh.shape))}\n",
        assignment("LAYOUTS", _layouts(rank_program)),
    ]
    body, mesh_name = _START, "device_mesh"
    reduces, groups = bool(data.replicas or data.shards), _groups(found, data)
    if reduces and [name for name, _ in groups.values()] != list(mesh.shape):
        body, mesh_name = body + _regrouped(mesh, dict(groups.values())), "mesh"

    modules = [name for name, _ in program.root.callee.named_modules(remove_duplicate=False)]
    tables = {"INPUTS": styles.inputs, "WEIGHTS": styles.weights, "OUTPUTS": styles.outputs}
    if titles := [title for title, table in tables.items() if table]:
        for title in titles:
            globs = as_globs(tables[title], modules, spans_dots=False)
            constants.append(assignment(title, {key: style_code(key, globs[key]) for key in globs}))
        body += _TENSOR.format(
            tables=", ".join(titles), mesh=f"{mesh_name}[{literal(found.axes[0])}]"
        )
    if tied := _tied(found):
        constants.append(assignment("TIED", tied))
        body += _TIE
    if reduces:
        constants.append(f"LAYERS = {spread('[', map(literal, _layers(program)), ']')}\n")
        names = [literal(groups[role][0]) for role in ("replicas", "shards") if role in groups]
        body += _DATA.format(mesh=f"{mesh_name}[{', '.join(names)}]")
    code = "\n".join(constants) + body + "    return model\n"
    return f"{_HEADER}{step_comment(rank_program.plan)}\n{_imports(code)}{code}"


def _layouts(rank_program: RankProgram) -> dict[str, str]:
    program = rank_program.program
    inputs = {name: rank_program.sources[value].local for name, value in program.inputs.items()}
    outputs = zip(program.outputs, rank_program.outputs, strict=True)
    named = inputs | {f"output {name}": local for name, local in outputs}
    return {name: str(local.layout) for name, local in named.items()}


def _groups(found: HookedModel, data: DataParallel) -> dict[str, tuple[str, tuple[str, ...]]]:
    """For each role, the name of its axis in the regrouped mesh, and the plan's axes in it."""
    shape = found.rank_program.mesh.shape
    busy = (*data.replicas, *data.shards, *found.axes)
    roles = {
        "idle": tuple(name for name in shape if name not in busy),
        "replicas": data.replicas,
        "shards": data.shards,
        "tensor": found.axes,
    }
    return {
        role: (axes[0] if len(axes) == 1 else unique(role, shape), axes)
        for role, axes in roles.items()
        if axes or role == "shards"
    }


def _regrouped(mesh: Mesh, groups: dict[str, tuple[str, ...]]) -> str:
    order = [list(mesh.shape).index(name) for axes in groups.values() for name in axes]
    sizes = [" * ".join(f"AXES[{literal(n)}]" for n in axes) or "1" for axes in groups.values()]
    return _REGROUP.format(
        order=", ".join(map(str, order)), shape=", ".join(sizes), names=literal(tuple(groups))
    )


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


def _layers(program: Program) -> list[str]:
    """The repeated layers that can be gathered one at a time: no other code reads their weights."""
    read_by = readers(program)
    uses = [
        (value.name, *value.other_names, *(call.region.name for call in read_by.get(value, ())))
        for value in program.params.values()
    ]
    layers: list[str] = []
    for repeat in repeats_of(program):
        if any(relative_name(repeat.container, outer) is not None for outer in layers):
            continue
        for layer in dict.fromkeys(region.name for region in repeat.regions):
            inside = [{relative_name(name, layer) is not None for name in names} for names in uses]
            if {True} in inside and {True, False} not in inside:
                layers.append(layer)
    return layers


def _imports(code: str) -> str:
    used = global_names(code)
    lines = (Import(module, x, x) for module, names in _IMPORTS.items() for x in names if x in used)
    return "".join(f"{paragraph}\n\n" for paragraph in import_block(lines))
