"""The marks that all pictures share. Text and lines take the colour of the page around them."""

from collections.abc import Iterable
from typing import Any

from markupsafe import Markup

from hp_explore.layout import Mesh
from hp_explore.views.html.markup import Child, tag
from hp_explore.views.html.palette import NEUTRAL, device_colour, device_hue, ink_on

CHIP_HEIGHT = 16
_FONTS = "system-ui, -apple-system, 'Segoe UI', Helvetica, Arial, sans-serif"


def picture(width: float, height: float, *marks: Child, label: str) -> Markup:
    """An SVG element that also stands alone as a file."""
    width, height = round(width), round(height)
    return tag(
        "svg",
        marks,
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {width} {height}",
        width=width,
        height=height,
        role="img",
        aria_label=label,
        font_family=_FONTS,
        font_size=11,
        fill="currentColor",
    )


def size_of(svg: str) -> tuple[int, int]:
    """The width and height of what `picture` made."""
    width, height = str(svg).partition('viewBox="0 0 ')[2].partition('"')[0].split()
    return int(width), int(height)


def fitted(svg: Markup) -> Markup:
    """The picture in a box that tells the style sheet its width, so that it can grow a little."""
    return tag("div", svg, cls="hpx-map", style=f"--width:{size_of(svg)[0]}")


def placed(x: float, y: float, *marks: Child, **attributes: Any) -> Markup:
    return tag("g", marks, transform=f"translate({x:.5g} {y:.5g})", **attributes)


def text(x: float, y: float, words: Child, anchor: str = "middle", **attributes: Any) -> Markup:
    """Text whose middle line is at `y`."""
    return tag("text", words, x=x, y=y, dy=".35em", text_anchor=anchor, **attributes)


def text_width(words: str, size: float = 11) -> float:
    """An upper estimate, since the reader's font is unknown."""
    return len(words) * size * 0.64


def box(x: float, y: float, width: float, height: float, fill: str, **attributes: Any) -> Markup:
    return tag("rect", x=x, y=y, width=width, height=height, fill=fill, **attributes)


def lines(path: str, opacity: float, **attributes: Any) -> Markup:
    attributes = {"stroke": "currentColor", "fill": "none", "pointer_events": "none"} | attributes
    return tag("path", d=path, stroke_opacity=opacity, **attributes)


def hatching(x: float, y: float, width: float, height: float) -> Markup:
    """Diagonals, clipped by hand: a shared pattern would need an id unique to the page."""
    path = ""
    for reach in range(4, int(width + height), 7):
        left, top = max(0, reach - height), max(0, reach - width)
        path += f"M{x + left:.1f} {y + reach - left:.1f}L{x + reach - top:.1f} {y + top:.1f}"
    return lines(path, 0.22)


def chip_width(mesh: Mesh, places: Iterable[int]) -> int:
    """A width that suits the rank number of each of `places`."""
    return 9 + 7 * len(str(max(mesh.ranks[place] for place in places)))


def chip(
    mesh: Mesh,
    place: int,
    x: float,
    y: float,
    width: float,
    height: float = CHIP_HEIGHT,
    tip: str = "",
) -> Markup:
    """A device: its rank on its colour. Hovering it lights that device everywhere."""
    colour, size = device_colour(mesh, place), 11 if height < 24 else 13
    rim = {"stroke": device_hue(mesh, place), "stroke_width": 0.7}  # A pale chip on a pale cell.
    font = {"fill": ink_on(colour), "font_weight": 600, "font_size": size}
    # No transform: a browser goes through every one on the page again for each frame.
    shape = box(x, y, width, height, colour, rx=height / 4, **rim)
    number = text(x + width / 2, y + height / 2, mesh.ranks[place], "middle", **font)
    return tag("g", tip and tag("title", tip), shape, number, data_device=place)


def stack(*pictures: Markup, across: bool = True, gap: int = 20, label: str) -> Markup:
    """Pictures side by side, or one under another, as one picture."""
    marks, reach, depth = [], 0, 0
    for one in pictures:
        along, other = size_of(one) if across else size_of(one)[::-1]
        marks.append(placed(reach, 0, one) if across else placed(0, reach, one))
        reach, depth = reach + along + gap, max(depth, other)
    reach = max(reach - gap, 0)
    return picture(*((reach, depth) if across else (depth, reach)), marks, label=label)


def captioned(inner: Markup, title: str, *captions: str) -> Markup:
    """A picture with a title above it and lines of text below."""
    width, height = size_of(inner)
    marks = [text(2, 9, title, "start", font_size=13, font_weight=600), placed(0, 22, inner)]
    marks += [text(2, height + 33 + 16 * n, line, "start") for n, line in enumerate(captions)]
    widest = max(width, text_width(title, 13) + 4, *(text_width(line) + 4 for line in captions))
    return picture(widest, height + 26 + 16 * len(captions), marks, label=title)


def on_white(inner: Markup, margin: int = 10) -> Markup:
    """The picture in black on white, for a file: no page around it says which colour shows."""
    width, height = (size + 2 * margin for size in size_of(inner))
    marks = box(0, 0, width, height, "white", rx=6), placed(margin, margin, inner, color="black")
    return picture(width, height, marks, label="picture")


def placeholder(words: str) -> Markup:
    """A dashed box that stands where there is nothing to draw."""
    width = text_width(words) + 12
    frame = box(0.5, 0.5, width, 20, "none", stroke=NEUTRAL, stroke_dasharray="3 3", rx=3)
    return picture(width + 1, 21, frame, text(width / 2, 10.5, words, opacity=0.7), label=words)
