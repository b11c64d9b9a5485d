"""A line for each tensor, in HyperParallel's or JAX's notation."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from hp_explore.codegen.emit.expressions import RawSource, literal
from hp_explore.codegen.file.step_notes import step_comment
from hp_explore.errors import LayoutError
from hp_explore.exporters.multiline import assignment
from hp_explore.exporters.refusal import refuse
from hp_explore.inference import RankProgram
from hp_explore.inference.steps import ShardedValue
from hp_explore.layout.peers import axis_names
from hp_explore.layout.split import is_even

Table = dict[str, dict[str, Any]]

_JAX = '''\
"""Where each tensor is stored. Written by hp-explore.

Names and the order of dimensions are PyTorch's. A Linear's weight is (out, in), so reverse its
spec for a kernel that is (in, out). JAX chooses the collectives between these tensors itself.
"""
{step}
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

AXES = {axes}
RANKS = {ranks}

{tables}

def make_mesh():
    devices = np.array(jax.devices())[list(RANKS)]
    return Mesh(devices.reshape(tuple(AXES.values())), tuple(AXES))


def shardings(mesh, specs=PARAMS):
    return {{name: NamedSharding(mesh, spec) for name, spec in specs.items()}}
'''


def tensor_maps(rank_program: RankProgram) -> str:
    mesh = rank_program.mesh
    lines = [
        "# Per dimension: the mesh axis's number counted from the right, -1 for replicated,",
        "# a list for several. Written by hp-explore.",
        *step_comment(rank_program.plan).splitlines(),
        f"mesh_shape: {list(mesh.shape.values())}",
        f"alias_name: {json.dumps(list(mesh.shape))}",
    ]
    if not isinstance(mesh.ranks, range):
        lines.append(f"rank_list: {list(mesh.ranks)}")
    sections = ("inputs", "params", "outputs")
    for section, rows in _table(rank_program, sections, _tensor_map, "A tensor map").items():
        lines.append(f"{section}:" if rows else f"{section}: {{}}")
        lines += [f"  {literal(name)}: {json.dumps(row)}" for name, row in rows.items()]
    return "\n".join(lines) + "\n"


def partition_specs(rank_program: RankProgram) -> str:
    mesh, specs = rank_program.mesh, _table(rank_program, ("params", "inputs"), _spec, "JAX")
    tables = "".join(assignment(section.upper(), rows) for section, rows in specs.items())
    ranks = f"range({mesh.size})" if isinstance(mesh.ranks, range) else list(mesh.ranks)
    step = step_comment(rank_program.plan)
    return _JAX.format(step=step, axes=literal(dict(mesh.shape)), ranks=ranks, tables=tables)


def _tensor_map(local: ShardedValue) -> dict[str, Any]:
    layout = local.layout
    if any(axis.size < axis.full_size for axis, _ in layout.partials):
        raise LayoutError(f"A tensor map cannot express {layout}: only entire axes are partial.")
    partial = {"partial": layout.partial} if layout.partials else {}
    return {"tensor_map": layout.tensor_map, **partial}


def _spec(local: ShardedValue) -> RawSource:
    layout, shape = local.layout, local.value.type.shape
    if layout.partials:
        raise LayoutError(f"{layout} is partial, which a PartitionSpec cannot express.")
    names = axis_names(layout, "A PartitionSpec")
    if not all(map(is_even, shape, layout.dims)):
        raise LayoutError(f"{layout} shards {list(shape)} unevenly, and JAX needs equal shards.")
    entries = (axes if len(axes) > 1 else axes[0] if axes else None for axes in names)
    return RawSource(f"P({', '.join(map(literal, entries))})")


def _table(
    rank_program: RankProgram,
    sections: tuple[str, ...],
    to_text: Callable[[ShardedValue], Any],
    title: str,
) -> Table:
    table: Table = {section: {} for section in sections}
    reasons = []
    if axis := rank_program.pipeline:
        reasons.append(f"It has no pipeline stages, and the plan has them on {axis}.")
    for section, name, local in _tensors(rank_program):
        if section in table:
            try:
                table[section][name] = to_text(local)
            except LayoutError as error:
                reasons.append(f"{name}: {error}")
    refuse(title, reasons)
    return table


def _tensors(rank_program: RankProgram) -> Iterator[tuple[str, str, ShardedValue]]:
    program = rank_program.program
    for value in program.sources:
        local = rank_program.sources[value].local
        if value.kind == "input":
            yield "inputs", value.name, local
        elif value.kind == "param" or local.layout.axes:
            yield from (("params", name, local) for name in (value.name, *value.other_names))
    for name, local in zip(program.outputs, rank_program.outputs, strict=True):
        yield "outputs", name, local
