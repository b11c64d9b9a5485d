"""A tensor's card: its type, its map, what each rank holds, and its layout in three notations."""

from collections.abc import Sequence

from markupsafe import Markup

from hp_explore.graph.program import Call
from hp_explore.views.html.markup import Child, tag
from hp_explore.views.html.svg import fitted
from hp_explore.views.html.words import type_text
from hp_explore.views.layout.layout_summary import facts_html, layout_html, partial_text, shard_html
from hp_explore.views.layout.pieces import replica_axes
from hp_explore.views.layout.tensor_map import tensor_map_svg
from hp_explore.views.program.index import Focus
from hp_explore.views.program.tensors import ShownTensor

MOST_CARDS = 4
_SHARD_TIP = "Click for the tensor map and the DTensor placements"
_INFIX = {"matmul": "@", "mm": "@", "bmm": "@", "add": "+", "sub": "−", "mul": "×", "div": "÷"}


def card_html(
    tensor: ShownTensor, controls: Child = None, *, names: Sequence[str | None] = ()
) -> Markup:
    """A tensor's card. `controls` replace the plain layout, and `names` are its dimensions'."""
    kind = tensor.value.type
    heading = tag("span", type_text(kind.dtype, kind.shape), cls="hpx-type")
    shard = shard_html(tensor.layout, tensor.shape, kind.dtype.itemsize)
    facts = facts_html(tensor.layout, tensor.shape, kind.dtype.itemsize, tensor.stages, tensor.on)
    return tag(
        "section",
        tag("header", tag("b", tensor.name, title=f"{tensor.name} ({tensor.role})"), heading),
        tag(
            "div",
            controls or layout_html(tensor.layout),
            cls="hpx-controls",
            data_place=f"tensor {tensor.role} {tensor.name}",
        ),
        fitted(tensor_map_svg(tensor.layout, tensor.shape, on=tensor.on, names=names)),
        tag("details", tag("summary", "local ", shard, title=_SHARD_TIP), facts, cls="hpx-more"),
        cls="hpx-card",
        data_key=f"{tensor.role} {tensor.name}",
        aria_label=tensor.name,
    )


def legend_html(tensors: Sequence[ShownTensor]) -> Markup:
    """How to read these cards."""
    key = layout_html("pinned", pinned=True), " ", layout_html("inferred")
    hints: list[Child] = [key, "numbers are ranks"]
    if any(replica_axes(tensor.layout, tensor.on) for tensor in tensors):
        hints.append("ranks in one cell: replicas")
    if partial := partial_text(*(tensor.layout for tensor in tensors)):
        hints.append(f"hatched: {partial}")
    return tag("div", [tag("span", hint) for hint in hints], cls="hpx-legend")


def equation_html(
    focus: Focus, before: Sequence[Markup], after: Sequence[Markup], phase: str = "forward"
) -> Markup:
    """Cards in a row that wraps, with the operator's sign between them where it has one."""
    nodes = [focus] if isinstance(focus, Call) else focus.nodes
    infix = ""
    if phase == "forward" and len(nodes) == 1 and isinstance(call := nodes[0], Call):
        given = call.operands if call is focus else tuple(call.region.inputs.values())
        plain = not call.op.kwargs and not getattr(call.op.fn, "__name__", "").startswith("__r")
        if plain and len(before) == 2 and call.operands == given:
            infix = _INFIX.get(call.op.name, "")
    arrow = "=" if infix else "→" if phase == "forward" else "←"
    signs = [
        *(infix if n else "" for n in range(len(before))),
        *("" if n else arrow for n in range(len(after))),
    ]
    terms = [
        tag("div", sign and tag("span", sign, cls="hpx-sign"), card, cls="hpx-term")
        for sign, card in zip(signs, [*before, *after], strict=True)
    ]
    return tag("div", terms, cls="hpx-equation", style=f"--cards:{len(terms)}")
