"""A mesh on the nodes of a cluster: the groups of one axis, and which of them cross nodes."""

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup

from hp_explore.layout import Mesh
from hp_explore.views.html import svg
from hp_explore.views.html.markup import Child, badge, classes, do, tag
from hp_explore.views.html.words import counted
from hp_explore.views.layout.devices import digits, sample

# Up to this many devices, each is drawn. Past it a cell is a node, or several.
MOST_DEVICES_DRAWN = 128
_MOST_CELLS = 2048
_MOST_GROUPS_LISTED = 6


@dataclass(frozen=True, eq=False)
class Groups:
    """The sets of devices that differ on `axis` alone. Rank `r` is in node `r // node_size`."""

    mesh: Mesh
    axis: str
    node_size: int
    ranks: np.ndarray  # A row for each group.
    spans: np.ndarray  # How many nodes each group touches.

    @property
    def count(self) -> int:
        return len(self.ranks)

    @property
    def crossing(self) -> int:
        return int((self.spans > 1).sum())

    @property
    def node_count(self) -> int:
        return int(self.ranks.max()) // self.node_size + 1

    def name(self, group: int) -> str:
        others = {name: size for name, size in self.mesh.shape.items() if name != self.axis}
        at = zip(others, digits(group, list(others.values())), strict=True)
        return ", ".join(f"{name}={index}" for name, index in at) or "all"


@functools.lru_cache(maxsize=16)
def groups_of(mesh: Mesh, axis: str, node_size: int) -> Groups:
    grid = np.fromiter(mesh.ranks, np.int64).reshape(list(mesh.shape.values()))
    ranks = np.moveaxis(grid, list(mesh.shape).index(axis), -1).reshape(-1, mesh.shape[axis])
    nodes = np.sort(ranks // node_size)
    return Groups(mesh, axis, node_size, ranks, 1 + (np.diff(nodes) > 0).sum(axis=1))


def crossing_text(groups: Groups) -> str:
    if not groups.crossing:
        return "each stays inside a node"
    if groups.crossing < groups.count:
        return f"{groups.crossing:,} of them cross nodes"
    least, most = groups.spans.min(), groups.spans.max()
    return f"each crosses {'' if least == most else 'up to '}{most:,} nodes"


def groups_html(groups: Groups, chosen: int) -> Markup:
    """The first groups and the last, each with its devices boxed by node."""
    listed = sample(groups.count, _MOST_GROUPS_LISTED, head=_MOST_GROUPS_LISTED - 2)
    if groups.crossing and not any(n is not None and groups.spans[n] > 1 for n in listed):
        listed.insert(-2, int(np.argmax(groups.spans > 1)))
    if chosen not in listed:
        listed.insert(-1, chosen)
    rows = [
        tag("div", f"⋮ {groups.count - len(listed) + 1:,} more", cls="hpx-note")
        if group is None
        else _group_row(groups, group, group == chosen)
        for group in listed
    ]
    return tag("div", rows, cls="hpx-wb-groups")


def _group_row(groups: Groups, group: int, chosen: bool) -> Markup:
    members = sorted(groups.ranks[group].tolist())
    nodes = [
        (node, list(ranks))
        for node, ranks in itertools.groupby(members, lambda rank: rank // groups.node_size)
    ]
    boxes: list[Child] = []
    for index in sample(len(nodes), 5, head=3):
        if index is None:
            boxes.append(tag("span", "⋯"))
            continue
        node, ranks = nodes[index]
        held = " ".join(map(str, ranks)) if len(ranks) < 3 else f"{ranks[0]} … {ranks[-1]}"
        boxes.append(tag("span", tag("small", f"node {node}"), held, cls="hpx-wb-box"))
    crosses = len(nodes) > 1
    return tag(
        "button",
        tag("b", groups.name(group)),
        tag("span", boxes, cls="hpx-wb-boxes"),
        badge(counted(len(nodes), "node"), "warn" if crosses else "good"),
        cls=classes("hpx-wb-group", crosses=crosses),
        data_do=do("set_view", lit_group=group),
        aria_pressed=str(chosen).lower(),
    )


def cluster_svg(groups: Groups, chosen: int) -> Markup:
    """The cluster's nodes, with the devices of group `chosen` lit."""
    if groups.node_count * groups.node_size <= MOST_DEVICES_DRAWN:
        return _every_device(groups, chosen)
    return _every_node(groups, chosen)


def _every_device(groups: Groups, chosen: int) -> Markup:
    group_of = {rank: group for group, ranks in enumerate(groups.ranks.tolist()) for rank in ranks}
    across = min(groups.node_size, 4 if groups.node_size <= 16 else 8)
    width, height = across * 31 + 9, math.ceil(groups.node_size / across) * 25 + 27
    columns = min(groups.node_count, max(1, 580 // width))
    marks: list[Child] = []
    for node in range(groups.node_count):
        cells: list[Child] = [
            tag("rect", width=width, height=height, rx=7, cls="hpx-wb-machine"),
            svg.text(8, 12, f"node {node}", "start", opacity=0.7),
        ]
        for slot in range(groups.node_size):
            rank = node * groups.node_size + slot
            if (group := group_of.get(rank)) is not None:
                cells.append(
                    svg.placed(
                        6 + slot % across * 31,
                        24 + slot // across * 25,
                        tag("title", f"rank {rank}, in the group {groups.name(group)}"),
                        tag("rect", width=28, height=22, rx=4),
                        svg.text(14, 11, rank),
                        cls=_cell_class(groups, group, group == chosen),
                        data_do=do("set_view", lit_group=group),
                    )
                )
        row, column = divmod(node, columns)
        marks.append(svg.placed(1 + column * (width + 10), 1 + row * (height + 10), cells))
    rows = math.ceil(groups.node_count / columns)
    size = columns * (width + 10) - 8, rows * (height + 10) - 8
    return svg.picture(*size, marks, label=f"{groups.mesh} on {counted(groups.node_count, 'node')}")


def _cell_class(groups: Groups, group: int, lit: bool) -> str:
    return classes("hpx-wb-device", lit=lit, crosses=groups.spans[group] > 1)


def _every_node(groups: Groups, chosen: int) -> Markup:
    per_cell = math.ceil(groups.node_count / _MOST_CELLS)
    cells = math.ceil(groups.node_count / per_cell)
    columns = 16 if cells <= 128 else 32 if cells <= 512 else 64
    side = 576 // columns
    lit = set((groups.ranks[chosen] // groups.node_size // per_cell).tolist())

    def squares(which: set[int], is_lit: bool) -> Markup:
        edge = side - max(2, side // 8)
        path = "".join(
            f"M{n % columns * side} {n // columns * side}h{edge}v{edge}h-{edge}z" for n in which
        )
        return tag("g", tag("path", d=path), cls=_cell_class(groups, chosen, is_lit))

    height = math.ceil(cells / columns) * side
    unit = "a node" if per_cell == 1 else f"{per_cell} nodes"
    caption = (
        f"A square is {unit} of {groups.node_size} devices; there are {groups.node_count:,} nodes."
    )
    marks = squares(set(range(cells)) - lit, False), squares(lit, True)
    return svg.picture(
        576,
        height + 20,
        marks,
        svg.text(0, height + 11, caption, "start", opacity=0.7),
        label=caption,
    )
