"""A module's data flow as SVG. Each node carries the layouts of what it makes on its wires."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from hp_explore.graph.program import Value
from hp_explore.layout import Layout
from hp_explore.layout.wording import parts_note
from hp_explore.views.html import svg
from hp_explore.views.html.markup import Child, classes, do, join, tag
from hp_explore.views.html.words import counted, type_text
from hp_explore.views.program.index import ProgramIndex
from hp_explore.views.workbench.flow import FlowNode, FlowWire
from hp_explore.views.workbench.graph_layout import Arrangement, Link, arrange
from hp_explore.views.workbench.pinned_layouts import PinnedLayouts

Describe = Callable[[Value], str]

_LINE = 14
_TAG_HEIGHT = 17
_STEM = 5
_MARGIN = 8
_TITLE_WIDTHS = {"module": 24, "collective": 24}  # In characters.


@dataclass(frozen=True, slots=True)
class _Box:
    """A node's measures. `tags` are its layouts, each with its offset from the middle."""

    lines: tuple[tuple[str, str], ...]  # Text, and its CSS class.
    width: float
    height: float
    tags: dict[Layout, tuple[float, list[FlowWire]]]


class Diagram:
    """A module's diagram. Its geometry is computed once, and `html` marks what is chosen."""

    def __init__(
        self,
        index: ProgramIndex,
        nodes: Sequence[FlowNode],
        phase: str,
        pinned: PinnedLayouts,
        describe: Describe,
    ) -> None:
        self.index, self.nodes, self.phase = index, nodes, phase
        self._pinned, self._describe = pinned, describe
        used: dict[FlowNode, dict[Layout, list[FlowWire]]] = defaultdict(dict)
        for wire in dict.fromkeys(wire for node in nodes for wire in node.given):
            used[wire.node].setdefault(wire.layout, []).append(wire)
        boxes = {node: self._measure(node, used[node]) for node in nodes}
        number = {node: n for n, node in enumerate(nodes)}
        links = dict.fromkeys(
            Link(number[wire.node], boxes[wire.node].tags[wire.layout][0], number[node])
            for node in nodes
            for wire in node.given
        )
        placed = arrange([_extent(box) for box in boxes.values()], list(links))
        self._size = placed.width + 2 * _MARGIN, placed.height + 2 * _MARGIN
        self._edges = _edges(placed, list(links), list(boxes.values()), phase)
        self._drawn = [
            (slot, self._body(node, box), self._tags(box))
            for (node, box), slot in zip(boxes.items(), placed.boxes, strict=True)
        ]

    def html(self, is_chosen: Callable[[FlowNode], bool], label: str) -> Markup:
        marks: list[Child] = [self._edges]
        for node, (slot, body, tags) in zip(self.nodes, self._drawn, strict=True):
            action, chosen = _action(node), is_chosen(node)
            shape = tag(
                "g",
                body,
                cls=classes(f"hpx-wb-node {node.kind}", chosen=chosen, warn=not node.has_rule),
                data_do=action,
                tabindex=action and 0,
                role=action and "button",
                aria_label=action and node.title,
                aria_current=chosen and "true",
                data_reveal=chosen,
            )
            marks.append(svg.placed(slot.x, slot.y, tags, shape))
        width, height = map(round, self._size)
        return tag(
            "svg",
            marks,
            viewBox=f"{-_MARGIN} {-_MARGIN} {width} {height}",
            style=f"max-width:{round(width * 1.2)}px;min-width:{round(width * 0.6)}px",
            role="group",
            aria_label=label,
            cls="hpx-wb-diagram",
        )

    def _measure(self, node: FlowNode, wires: dict[Layout, list[FlowWire]]) -> _Box:
        lines = [(line, "title") for line in _wrapped(node.title, _TITLE_WIDTHS.get(node.kind, 13))]
        if node.kind == "collective":
            lines.append((node.detail, "amount"))
        for name, value, layout in node.weights[:2]:
            is_pinned = self._pinned.holds(value, layout, self.phase)
            lines.append((f"{name[:12]} {layout}", classes("weight", pinned=is_pinned)))
        if node.inside:
            lines.append((f"{counted(len(node.inside), 'collective')} inside", "sends"))
        if not node.has_rule:
            lines.append(("no rule", "sends"))
        width = max(svg.text_width(text, 11.5 if cls == "title" else 10.5) for text, cls in lines)
        left, tags = -(sum(_tag_width(layout) + 4 for layout in wires) - 4) / 2, {}
        for layout, alike in wires.items():
            tags[layout] = (left + _tag_width(layout) / 2, alike)
            left += _tag_width(layout) + 4
        return _Box(tuple(lines), max(width + 10, 56), _LINE * len(lines) + 9, tags)

    def _body(self, node: FlowNode, box: _Box) -> Markup:
        left = -box.width / 2
        radius = min(box.height / 2, 14) if node.kind in ("collective", "local") else 5
        sheets = (6, 3, 0) if len(node.modules) > 1 else (0,)
        return join(
            tag("title", self._tip(node)),
            [
                tag("rect", x=left + n, y=-n, width=box.width, height=box.height, rx=radius)
                for n in sheets
            ],
            [
                svg.text(0, 11.5 + _LINE * n, text, cls=cls)
                for n, (text, cls) in enumerate(box.lines)
            ],
        )

    def _tip(self, node: FlowNode) -> str:
        if node.collective is not None:
            return self.index.collective(node.collective).why
        if node.kind == "local":
            return "Each rank does this alone; nothing is sent."
        return ", ".join(call.op.name for call in node.calls) or f"{node.title} {node.detail}"

    def _tags(self, box: _Box) -> Markup:
        marks = []
        for layout, (offset, wires) in box.tags.items():
            is_pinned = any(self._pinned.holds(wire.value, layout, self.phase) for wire in wires)
            tip = [self._describe(wire.value) for wire in wires]
            tip.append(("Pinned." if is_pinned else "Inferred.") + parts_note(layout))
            width = _tag_width(layout)
            marks.append(
                svg.placed(
                    offset,
                    box.height + _STEM,
                    tag("title", "\n".join(tip)),
                    tag("path", d=f"M0 0L{-offset * 0.2:.1f} {-_STEM}", cls="hpx-wb-edge"),
                    tag("rect", x=-width / 2, width=width, height=_TAG_HEIGHT, rx=3),
                    svg.text(0, _TAG_HEIGHT / 2, str(layout)),
                    cls=classes("hpx-wb-tag", pinned=is_pinned, partial=layout.partials),
                )
            )
        return join(marks)


def value_text(value: Value, names: Sequence[str | None] = ()) -> str:
    """A value's type and dimension names: `bf16[8, 128, 4096] (batch, sequence, hidden)`."""
    named = f" ({', '.join(name or '·' for name in names)})" if any(names) else ""
    return type_text(value.type.dtype, value.type.shape) + named


def _wrapped(title: str, width: int) -> list[str]:
    """A title in at most three lines, broken after a space, dot or underscore if possible."""
    width, lines = max(width, min(len(title) // 2, 24)), [""]
    for word in re.findall(rf"[^\s._]{{1,{width}}}[\s._]?|[\s._]", title):
        if lines[-1] and len((lines[-1] + word).rstrip()) > width:
            lines.append("")
        lines[-1] += word
    lines = [line.strip() for line in lines]
    return lines if len(lines) <= 3 else [lines[0], f"{lines[1]}…", lines[-1]]


def _tag_width(layout: Layout) -> float:
    return svg.text_width(str(layout), 10.5) + 4


def _extent(box: _Box) -> tuple[float, float]:
    tags = sum(_tag_width(layout) + 4 for layout in box.tags)
    return max(box.width, tags), box.height + (_STEM + _TAG_HEIGHT if box.tags else 0)


def _action(node: FlowNode) -> str | None:
    if node.collective is not None:
        return do("show_collective", number=node.collective, in_diagram=True)
    if node.modules:
        return do("focus_module", name=node.modules[0].name)
    named = [call.results[0].name for call in node.calls if call.results]
    return do("focus_call", value=named[0]) if named else None


def _edges(placed: Arrangement, links: Sequence[Link], boxes: Sequence[_Box], phase: str) -> Markup:
    """Curves between rows and straight lines within them, so that none runs through a box."""
    arriving: dict[int, list[float]] = defaultdict(list)
    comes_from = []
    for link, lane in zip(links, placed.lanes, strict=True):
        comes_from.append(lane[-1].x if lane else placed.boxes[link.source].x + link.offset)
        arriving[link.target].append(comes_from[-1])
    curves, heads = [], []
    for link, lane, last_x in zip(links, placed.lanes, comes_from, strict=True):
        source, target = placed.boxes[link.source], placed.boxes[link.target]
        rivals = sorted(arriving[link.target])
        room = min(16.0, (boxes[link.target].width - 24) / len(rivals))
        end_x = target.x + (rivals.index(last_x) - (len(rivals) - 1) / 2) * room
        x, start_y = source.x + link.offset, source.y + _extent(boxes[link.source])[1]
        end_y = target.y - (4 if phase == "forward" else 0)
        path, row = f"M{x:.1f} {start_y:.1f}", source
        for slot, next_x, y in [*((at, at.x, at.y) for at in lane), (target, end_x, end_y)]:
            bottom = row.y + placed.row_heights[row.row]
            middle = (bottom + y) / 2
            path += (
                f"V{bottom:.1f}C{x:.1f} {middle:.1f} {next_x:.1f} {middle:.1f} {next_x:.1f} {y:.1f}"
            )
            x, row = next_x, slot
        curves.append(path)
        if phase == "forward":
            heads.append(f"M{end_x:.1f} {target.y:.1f}l-3.2 -5.5h6.4z")
        else:
            heads.append(f"M{source.x + link.offset:.1f} {start_y:.1f}l-3.2 5.5h6.4z")
    return join(
        tag("path", d="".join(curves), cls="hpx-wb-edge"),
        tag("path", d="".join(heads), cls="hpx-wb-head"),
    )
