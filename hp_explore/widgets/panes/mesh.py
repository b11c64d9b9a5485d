"""The mesh: its axes in the toolbar, and its picture."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from hp_explore.errors import LayoutError
from hp_explore.layout import Mesh
from hp_explore.views.html.markup import (
    Child,
    button,
    chart,
    classes,
    close_button,
    do,
    field,
    menu,
    note,
    tag,
)
from hp_explore.views.html.words import counted
from hp_explore.views.layout.mesh import mesh_grids
from hp_explore.views.layout.mesh_figure import mesh_figure
from hp_explore.widgets.plan_edits import on_mesh
from hp_explore.widgets.registry import action, pane
from hp_explore.widgets.session import Session
from hp_explore.widgets.step_edits import restaged, virtual_stages

_USUAL_NAMES = ("dp", "tp", "cp", "ep", "pp")
_MOST_RANKS_LISTED = 64


@pane("toolbar", order=20)
def mesh_editor(session: Session) -> Child:
    shape = session.plan.mesh.shape
    axes = [
        tag(
            "span",
            field(
                name,
                do("rename_axis", axis=name),
                f"Name of axis {name}",
                style=f"width:{len(name) + 1}ch",
            ),
            field(
                size,
                do("resize_axis", axis=name),
                f"Size of {name}",
                type="number",
                style=f"width:{len(str(size)) + 3}ch",
            ),
            len(shape) > 1
            and close_button(
                f"Remove {name}", do("remove_axis", axis=name), title=f"Remove {name}"
            ),
            cls="hpx-axis",
        )
        for name, size in shape.items()
    ]
    add = button("+", do("add_axis"), aria_label="Add an axis", title="Add an axis", cls="quiet")
    return tag(
        "div",
        tag("span", "mesh", cls="hpx-muted"),
        axes,
        add,
        cls="hpx-axes",
        data_place="mesh",
        data_key="mesh",
    )


def _integer(text: str) -> int | str:
    """The integer in `text`, or else the text itself, for `Mesh` to refuse with its reason."""
    return int(text) if re.fullmatch(r"\s*-?[0-9]{1,18}\s*", text) else text


def _set_shape(session: Session, shape: dict[str, Any]) -> None:
    mesh = Mesh(ranks=_ranks_kept(session.plan.mesh, Mesh(**shape)), **shape)
    plan, stages = session.plan, session.plan.pipeline
    if stages and stages.axis in shape and shape[stages.axis] != plan.mesh.shape[stages.axis]:
        moved = on_mesh(plan.replace(pipeline=None, microbatches=plan.microbatches), mesh)
        virtual = virtual_stages(plan)
        session.adapt(restaged(moved, session.program, stages.axis, stages.schedule, virtual))
    else:
        session.adapt(on_mesh(plan, mesh))


def _ranks_kept(old: Mesh, new: Mesh) -> Sequence[int] | None:
    """The ranks of `new`: listed ones stay with their devices, and new devices get unused ones."""
    if new.size == old.size:
        return old.ranks
    if isinstance(old.ranks, range) or new.size > _MOST_RANKS_LISTED:
        return None
    axes = {**old.shape, **new.shape}

    def places(mesh: Mesh) -> list[tuple[int, ...]]:
        found = map(mesh.coordinates, mesh.ranks)
        return [tuple(place.get(axis, 0) for axis in axes) for place in found]

    taken, ranks = set(old.ranks), dict(zip(places(old), old.ranks, strict=True))
    free = (rank for rank in itertools.count() if rank not in taken)
    return [ranks[place] if place in ranks else next(free) for place in places(new)]


@action
def resize_axis(session: Session, axis: str, value: str) -> None:
    shape = session.plan.mesh.shape
    _set_shape(session, {name: _integer(value) if name == axis else shape[name] for name in shape})


@action
def rename_axis(session: Session, axis: str, value: str) -> None:
    shape, name = session.plan.mesh.shape, value.strip()
    if name != axis and name in shape:
        raise LayoutError(f"The mesh already has an axis {name}; each axis needs its own name.")
    if name == "ranks":
        raise LayoutError("'ranks' is a reserved word; give the mesh axis another name.")
    renamed = {name if old == axis else old: shape[old] for old in shape}
    mesh = Mesh(ranks=session.plan.mesh.ranks, **renamed)
    session.set_plan(on_mesh(session.plan, mesh, {axis: name}))


@action
def add_axis(session: Session) -> None:
    shape = session.plan.mesh.shape
    names = (*_USUAL_NAMES, *(f"axis{number}" for number in range(len(shape) + 1)))
    # Outermost, so that the existing devices keep their numbers and colours.
    _set_shape(session, {next(name for name in names if name not in shape): 2, **shape})


@action
def remove_axis(session: Session, axis: str) -> None:
    _set_shape(
        session, {name: size for name, size in session.plan.mesh.shape.items() if name != axis}
    )


@action
def list_ranks(session: Session, value: str) -> None:
    ranks = [_integer(word) for word in re.findall(r"[^\s,\[\]()]+", value)]
    mesh = Mesh(ranks=ranks or None, **session.plan.mesh.shape)  # type: ignore[arg-type]
    session.set_plan(on_mesh(session.plan, mesh))


@pane("mesh")
def mesh_picture(session: Session) -> Child:
    mesh, in_3d = session.plan.mesh, session.view.mesh_in_3d
    if in_3d:
        picture = chart(mesh_figure(mesh), f"{mesh} in three dimensions")
    else:
        hint = "The mesh. Arrow keys light each device's shards."
        picture = tag(
            "div",
            mesh_grids(mesh),
            cls="hpx-map",
            data_devices=True,
            tabindex=0,
            role="group",
            aria_label=hint,
        )
    views = [
        button(label, do("set_view", mesh_in_3d=value), on=in_3d == value)
        for label, value in (("2-D", False), ("3-D", True))
    ]
    return tag(
        "section",
        tag("header", tag("span", counted(mesh.size, "device"), cls="hpx-heading")),
        tag("div", picture, data_key=f"3-D {in_3d}", cls=classes("hpx-picture", deep=in_3d)),
        tag("div", tag("div", views, cls="hpx-segmented"), _ranks_menu(mesh), cls="hpx-row"),
        cls="hpx-mesh",
    )


def _ranks_menu(mesh: Mesh) -> Child:
    if mesh.size > _MOST_RANKS_LISTED:
        return None
    listed = field(", ".join(map(str, mesh.ranks)), do("list_ranks"), "Ranks")
    hint = note("Each device's rank, row by row. Leave it empty to count from 0.")
    return menu(
        "Ranks", tag("div", listed, hint, cls="hpx-stack", data_place="ranks"), name="ranks"
    )
