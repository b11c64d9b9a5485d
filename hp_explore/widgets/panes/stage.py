"""The tensors around the focus, each with the controls that choose its layout."""

import ast

from hp_explore.errors import LayoutError, PlanError
from hp_explore.graph.program import Call, Region
from hp_explore.layout import Layout
from hp_explore.layout.split import axes_of
from hp_explore.views.cards import MOST_CARDS, card_html, equation_html, legend_html
from hp_explore.views.markup import Child, button, classes, do, field, note, tag
from hp_explore.views.tensors import Shown, Site, pin_at
from hp_explore.widgets import edits
from hp_explore.widgets.registry import action, pane
from hp_explore.widgets.session import Session


@pane("stage")
def tensors(session: Session) -> Child:
    before, after = session.tensors()
    most = None if session.state.get("every card") is session.focus else MOST_CARDS
    cards = [[_card(session, tensor) for tensor in side[:most]] for side in (before, after)]
    hidden = len(before) + len(after) - sum(map(len, cards))
    return (
        tag(
            "div",
            _way_back(session),
            legend_html([*before, *after]),
            _phases(session),
            cls="hpx-stage-head",
        ),
        equation_html(session.focus, *cards, session.phase)
        if before or after
        else note("No gradient passes through here."),
        hidden > 0 and button(f"Show {hidden:,} more tensors", do("show_every_card"), cls="quiet"),
    )


def _way_back(session: Session) -> Child:
    """A model has its tree for this."""
    root, focus = session.program.root, session.focus
    if not isinstance(focus, Call) or any(isinstance(node, Region) for node in root.nodes):
        return None
    return tag(
        "span",
        button("← All calls", do("focus_module", name="")),
        tag("b", focus.op.name),
        cls="hpx-row",
    )


def _phases(session: Session) -> Child:
    learns = session.scene.has_gradients
    return tag(
        "div",
        button("Forward", do("choose_phase", phase="forward"), on=session.phase == "forward"),
        button(
            "Backward",
            do("choose_phase", phase="backward") if learns else None,
            on=session.phase == "backward",
            title="The gradients' layouts" if learns else "No input or parameter gets a gradient",
        ),
        cls="hpx-segmented",
        data_key="phases",
    )


@action
def choose_phase(session: Session, phase: str) -> None:
    session.phase, session.collective = phase, None


@action
def show_every_card(session: Session) -> None:
    session.state["every card"] = session.focus


def _card(session: Session, tensor: Shown) -> Child:
    if tensor.site is None:
        return card_html(tensor)
    pinned = pin_at(session.plan, session.program, tensor.site) is not None
    name = tensor.name
    typed = field(
        tensor.layout,
        do("type_layout", site=tensor.site),
        f"Layout of {name}",
        cls=classes("hpx-layout", pinned=pinned),
        title="Pinned" if pinned else "Inferred: click an axis or type to pin it",
    )
    unpin = button(
        "×",
        do("unpin", site=tensor.site),
        cls="quiet",
        aria_label=f"Unpin {name}",
        title="Unpin: leave it to inference",
    )
    controls = tag("div", typed, pinned and unpin, cls="hpx-typed"), _pickers(session, tensor)
    return card_html(tensor, controls, pinned=pinned)


def _pickers(session: Session, tensor: Shown) -> Child:
    layout, pipeline = tensor.layout, session.plan.pipeline
    axes = [name for name in layout.mesh.shape if not pipeline or name != pipeline.axis]
    names = session.dimension_names(tensor.value) or (
        ("rows", "columns") if layout.ndim == 2 else ()
    )

    def row(label: str, dim: int | None, used: set[str], says: str) -> Child:
        def pick(axis: str | None, on: bool) -> Child:
            pressed = do("pick_axis", site=tensor.site, dim=dim, axis=axis)
            return button(
                axis or "_",
                pressed,
                on=on,
                aria_label=f"{tensor.name} {says} {axis or 'whole'}",
                cls=None if axis else "whole",
            )

        picks = [pick(None, not used), *(pick(axis, axis in used) for axis in axes)]
        return tag("span", label, title=says), tag("div", picks, cls="hpx-picks")

    rows = [
        row(
            (names[dim] if dim < len(names) else "") or f"dim {dim}",
            dim,
            {axis.name for axis in axes_of(split)},
            f"dim {dim}",
        )
        for dim, split in enumerate(layout.dims)
    ]
    if tensor.value.kind != "param" or layout.pending or tensor.role == "gradient":
        rows.append(row("pending", None, {axis.name for axis, _ in layout.pending}, "pending"))
    return tag("div", rows, cls="hpx-pickers")


def _tensor_at(session: Session, site: list[str]) -> Shown:
    before, after = session.tensors()
    for tensor in (*before, *after):
        if tensor.site == tuple(site):
            return tensor
    raise PlanError("That tensor has left the screen. Choose it again.")


def _pin(session: Session, site: list[str], layout: Layout | None) -> None:
    where = Site(*site)
    session.set_plan(
        edits.pinned(session.plan, session.program, where, layout, session.edit_scope(where))
    )


@action
def pick_axis(session: Session, site: list[str], dim: int | None, axis: str | None) -> None:
    """No `dim` means the pending reductions, and no `axis` takes every axis off."""
    layout = _tensor_at(session, site).layout
    if axis is not None:
        layout = edits.toggled(layout, axis, dim)
    else:
        layout = layout.with_pending() if dim is None else layout.with_dim(dim, ())
    _pin(session, site, layout)


@action
def type_layout(session: Session, site: list[str], value: str) -> None:
    """Takes the notation or a tensor map; nothing removes the pin."""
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
