"""A tensor's card with the controls that choose its layout: a button per axis, and a field."""

import ast
from collections.abc import Callable, Sequence

from markupsafe import Markup

from hp_explore.errors import LayoutError, PlanError
from hp_explore.layout import Layout
from hp_explore.layout.split import axes_of
from hp_explore.views.html.markup import Child, button, classes, close_button, do, field, note, tag
from hp_explore.views.layout.layout_summary import layout_html
from hp_explore.views.program.cards import card_html
from hp_explore.views.program.tensors import PinSite, ShownTensor, pin_at
from hp_explore.views.workbench.module_index import modules_of
from hp_explore.widgets import plan_edits
from hp_explore.widgets.registry import action
from hp_explore.widgets.session import Session


def is_pinned(session: Session, tensor: ShownTensor) -> bool:
    return tensor.site is not None and bool(pin_at(session.plan, session.program, tensor.site))


def card(session: Session, tensor: ShownTensor) -> Markup:
    names = session.dimension_names(tensor.value)
    if tensor.site is None:
        why = tensor.role == "as used" and note(
            "As this call reads it. Pin it on the call that makes it."
        )
        return card_html(tensor, (layout_html(tensor.layout), why), names=names)
    pinned = is_pinned(session, tensor)
    name = tensor.name
    typed = field(
        tensor.layout,
        do("type_layout", site=tensor.site),
        f"Layout of {name}",
        cls=classes("hpx-layout", pinned=pinned),
        title="Pinned" if pinned else "Inferred: click an axis or type to pin it",
    )
    unpin = close_button(
        f"Unpin {name}", do("unpin", site=tensor.site), title="Unpin: leave it to inference"
    )
    controls = tag("div", typed, pinned and unpin, cls="hpx-typed"), _pickers(session, tensor)
    return card_html(tensor, controls, names=names)


def _pickers(session: Session, tensor: ShownTensor) -> Child:
    layout, pipeline = tensor.layout, session.plan.pipeline
    return axis_buttons(
        layout,
        [name for name in layout.mesh.shape if not pipeline or name != pipeline.axis],
        tensor.name,
        lambda dim, axis: do("pick_axis", site=tensor.site, dim=dim, axis=axis),
        session.dimension_names(tensor.value),
        partial=tensor.value.kind != "param" or bool(layout.partials) or tensor.role == "gradient",
    )


def axis_buttons(
    layout: Layout,
    axes: Sequence[str],
    subject: str,
    pressed: Callable[[int | None, str | None], str],
    names: tuple[str, ...] = (),
    *,
    partial: bool = True,
) -> Child:
    """A row of buttons for each dimension. `pressed(dim, axis)` gives a button's action."""
    names = names or (("rows", "columns") if layout.ndim == 2 else ())

    def row(label: str, dim: int | None, used: set[str], says: str) -> Child:
        def pick(axis: str | None, on: bool) -> Child:
            return button(
                axis or "_",
                pressed(dim, axis),
                on=on,
                aria_label=f"{subject} {says} {axis or 'none'}",
                cls=None if axis else "none",
            )

        picks = [pick(None, not used), *(pick(axis, axis in used) for axis in axes)]
        breakable = Markup("×<wbr>").join(label.split("×"))
        return tag("span", breakable, title=label), tag("div", picks, cls="hpx-picks")

    rows = [
        row(
            (names[dim] if dim < len(names) else "") or f"dim {dim}",
            dim,
            {axis.name for axis in axes_of(split)},
            f"dim {dim}",
        )
        for dim, split in enumerate(layout.dims)
    ]
    if partial:
        rows.append(row("partial", None, {axis.name for axis, _ in layout.partials}, "partial"))
    return tag("div", rows, cls="hpx-pickers")


def _tensor_at(session: Session, site: list[str]) -> ShownTensor:
    before, after = session.tensors()
    for tensor in (*before, *after):
        if tensor.site == tuple(site):
            return tensor
    raise PlanError("That tensor has left the screen. Choose it again.")


def _pin(session: Session, site: list[str], layout: Layout | None) -> None:
    where, program = PinSite(*site), session.program
    is_one = not session.view.edit_all_repeats or where.section in ("inputs", "outputs")
    names = [where.name] if is_one else modules_of(program).counterparts(where.name)
    session.set_plan(plan_edits.pinned(session.plan, program, where, layout, names))


@action
def pick_axis(session: Session, site: list[str], dim: int | None, axis: str | None) -> None:
    """Toggle an axis on a dimension, or with no `dim` as a partial sum. No `axis` clears all."""
    _pin(session, site, plan_edits.toggled(_tensor_at(session, site).layout, axis, dim))


@action
def type_layout(session: Session, site: list[str], value: str) -> None:
    """Pin a layout that is typed in the notation or as a tensor map. No text removes the pin."""
    tensor, text, mesh = _tensor_at(session, site), value.strip(), session.plan.mesh
    if not text:
        return _pin(session, site, None)
    layout = mesh.from_tensor_map(_tensor_map(text)) if text.startswith("(") else mesh.layout(text)
    layout.check(tensor.shape)
    _pin(session, site, layout)


def _tensor_map(text: str) -> tuple:
    try:
        entries = ast.literal_eval(text[:500])
    except (SyntaxError, ValueError, TypeError):
        raise LayoutError(
            f"Cannot read {text!r:.60}. Write a layout such as [dp, _], or a tensor map: (1, -1)."
        ) from None
    return entries if isinstance(entries, tuple) else (entries,)


@action
def unpin(session: Session, site: list[str]) -> None:
    _pin(session, site, None)
