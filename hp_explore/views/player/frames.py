"""An animation's frames as SVG, and the player around them. CSS sends the chunks."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from markupsafe import Markup

from hp_explore.display import bytes_text
from hp_explore.layout import Mesh
from hp_explore.views.html import svg
from hp_explore.views.html.markup import Child, note, tag
from hp_explore.views.html.palette import NEUTRAL, device_colour
from hp_explore.views.html.words import number_text
from hp_explore.views.player.hops import Animation, BufferSlot, Chunk, Frame, Transfer

SHOWN_VALUES = 2
_LEFT, _TOP, _HEIGHT, _ROW, _GAP = 84, 34, 32, 38, 38
_SIGNS = {"sum": "+", "avg": "+", "prod": "×"}


class RankColumns:
    """Ranks side by side, and each rank's chunks one under another."""

    def __init__(self, animation: Animation, mesh: Mesh, places: Sequence[int]) -> None:
        self.animation, self.mesh, self.places = animation, mesh, places
        first = (value for chunk in animation.frames[0].held.values() for value in chunk.values)
        self.is_rounded = not all(map(_is_short, first))
        texts = (self._text(chunk) for frame in animation.frames for chunk in frame.held.values())
        self.width = max(76, *(svg.text_width(text, 13) + 12 for text in texts))
        # Chunks that are sent straight to their owners arrive in a second buffer, further down.
        self.second = (
            len(animation.rows) // 2 if animation.rows[0] != "chunk 0" else len(animation.rows)
        )

    def at(self, slot: BufferSlot) -> tuple[float, float]:
        rank, row = slot
        return _LEFT + rank * (self.width + _GAP), _TOP + row * _ROW + 26 * (row >= self.second)

    def picture(self, index: int) -> Markup:
        frame = self.animation.frames[index]
        before = self.animation.frames[index - 1].held if index else {}
        arrived = {transfer.end for transfer in frame.transfers}
        bottom = self.at((0, len(self.animation.rows) - 1))[1] + _ROW
        marks: list[Child] = [self._backdrop(frame, bottom), map(self._arrow, frame.transfers)]
        for slot, chunk in frame.held.items():
            new = slot in arrived
            if new and slot in before:
                marks.append(self._chunk(slot, before[slot], cls="hpx-leaves", opacity=0))
            marks.append(self._chunk(slot, chunk, strong=new, cls="hpx-arrives" if new else None))
        marks += map(self._in_transit, frame.transfers)
        width = self.at((self.animation.ranks, 0))[0] - 10
        return svg.picture(width, bottom + 28, marks, label=f"{self.animation.kind}, hop {index}")

    def _backdrop(self, frame: Frame, bottom: float) -> Iterator[Child]:
        dashes: dict[str, Any] = {"stroke_dasharray": "2 3", "stroke_opacity": 0.6}
        labels = [*enumerate(self.animation.rows)]
        yield [svg.text(2, self.at((0, n))[1] + 16, row, "start", opacity=0.7) for n, row in labels]
        yield svg.text(2, bottom + 15, "has sent", "start", opacity=0.7)
        chip = svg.chip_width(self.mesh, self.places) + 12
        for rank, place in enumerate(self.places):
            x = self.at((rank, 0))[0]
            middle = x + self.width / 2
            yield svg.box(x - 5, 1, self.width + 10, bottom - 1, NEUTRAL, fill_opacity=0.1, rx=7)
            yield svg.chip(self.mesh, place, middle - chip / 2, 5, chip, 24)
            yield svg.text(middle, bottom + 15, bytes_text(frame.sent[rank]), font_size=13)
            for row, _ in labels:
                y = self.at((rank, row))[1]
                yield svg.box(x, y, self.width, _HEIGHT, "none", rx=4, stroke=NEUTRAL, **dashes)

    def _chunk(
        self, slot: BufferSlot, chunk: Chunk, strong: bool = False, **more: object
    ) -> Markup:
        """A chunk, with a stripe for each rank whose data is in it."""
        colours = {rank: device_colour(self.mesh, self.places[rank]) for rank in chunk.sources}
        colour = next(iter(colours.values())) if len(colours) == 1 else NEUTRAL
        share = (self.width - 6) / self.animation.ranks
        marks = [
            svg.box(0, 0, self.width, _HEIGHT, "none", rx=4, cls="hpx-paper"),
            svg.box(0, 0, self.width, _HEIGHT, colour, fill_opacity=0.22, stroke=colour, rx=4),
            svg.text(
                self.width / 2, 13, self._text(chunk), font_size=13, font_weight=400 + 300 * strong
            ),
            *(
                svg.box(3 + rank * share, _HEIGHT - 8, share - 1, 5, colours[rank], rx=1)
                for rank in sorted(colours)
            ),
        ]
        return svg.placed(*self.at(slot), tag("g", marks, **more))

    def _in_transit(self, transfer: Transfer) -> Markup:
        (x, y), (to_x, to_y) = self.at(transfer.start), self.at(transfer.end)
        way = f"--from:{x - to_x:.0f}px {y - to_y:.0f}px"
        return self._chunk(transfer.end, transfer.chunk, cls="hpx-flies", style=way, opacity=0)

    def _arrow(self, transfer: Transfer) -> Child:
        (x, y), (to_x, to_y) = self.at(transfer.start), self.at(transfer.end)
        if transfer.start[0] == transfer.end[0]:
            return None
        if y != to_y:
            # Down the gap beside the sender, across between the buffers, and down to its place.
            lane = self.at((0, self.second))[1] - 26 + 20 * transfer.start[0] / self.animation.ranks
            right, left = x + self.width, to_x - 15
            path = f"M{right} {y + 16}h13V{lane:.0f}H{left}V{to_y + 16}h14m-6 -4l6 4l-6 4"
            colour = device_colour(self.mesh, self.places[transfer.start[0]])
            return svg.lines(path, 1, stroke=colour, stroke_width=2, stroke_linejoin="round")
        y += _HEIGHT / 2
        start = x + self.width + 2
        # The ring closes outside the picture: the last rank's arrow comes back in at the left.
        shaft = f"M{start} {y}H{to_x - 2}" if to_x > x else f"M{start} {y}h24M{to_x - 26} {y}h24"
        sign = self.animation.reduction and len(transfer.chunk.sources) < self.animation.ranks
        label = _SIGNS.get(self.animation.reduction or "", self.animation.reduction)
        return (
            svg.lines(f"{shaft}m-6 -4l6 4l-6 4", 0.9, stroke_width=1.6),
            svg.text(to_x - 19, y - 9, label, font_weight=700) if sign else None,
        )

    def _text(self, chunk: Chunk) -> str:
        def written(value: float) -> str:
            is_plain = isinstance(value, float) and not self.is_rounded
            return f"{value + 0.0:.12g}" if is_plain else number_text(value)

        more = " …" * (len(chunk.values) > SHOWN_VALUES)
        return ", ".join(map(written, chunk.values[:SHOWN_VALUES])) + more or "empty"

    def title(self, index: int) -> str:
        return f"Hop {index} of {len(self.animation.frames) - 1}." if index else "Start."

    @property
    def notes(self) -> list[str]:
        return ["The numbers are shown rounded."] * self.is_rounded


def _is_short(value: float) -> bool:
    """Whether a person could have typed it. Such numbers are shown in full, so that they add up."""
    return not isinstance(value, float) or math.isnan(value) or value == float(f"{value:.10g}")


def player_html(columns: RankColumns, *notes: str) -> Markup:
    """The player with all its frames, of which the browser shows one at a time."""
    figures = [
        tag(
            "figure",
            tag("figcaption", tag("b", columns.title(n)), " ", frame.caption),
            columns.picture(n),
            hidden=n > 0,
        )
        for n, frame in enumerate(columns.animation.frames)
    ]
    controls = [
        tag("button", "Play", data_play="toggle", cls="primary"),
        tag("button", "Back", data_play="-1", aria_label="Step back"),
        tag("button", "Step", data_play="1"),
        tag("b", columns.animation.kind.replace("_", "-")),
    ]
    return tag(
        "div",
        tag("div", controls, cls="hpx-row"),
        tag("div", figures, aria_live="polite"),
        map(note, [*notes, *columns.notes]),
        cls="hpx-player",
    )
