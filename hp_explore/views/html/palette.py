"""A device's colour: the hue follows the mesh's last axis, the shade the axes before it.

The hues are Okabe and Ito's, which readers with colour blindness can tell apart, and a violet.
A device's number always stands on its colour.
"""

import functools

from hp_explore.layout import Mesh

HUES = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#7b5fc4")
NEUTRAL = "#8794a6"
WRONG = "#e5383b"
# How far each shade goes towards white; a negative one goes towards black.
_SHADES = (0.0, 0.55, -0.35, 0.78)


@functools.lru_cache(maxsize=64)
def _row_length(mesh: Mesh) -> int:
    return next((size for size in reversed(list(mesh.shape.values())) if size > 1), 1)


def device_hue(mesh: Mesh, place: int) -> str:
    """The hue of the device at `place` in row-major order, whatever its rank is."""
    return HUES[place % _row_length(mesh) % len(HUES)]


def device_colour(mesh: Mesh, place: int) -> str:
    return shaded(device_hue(mesh, place), _SHADES[place // _row_length(mesh) % len(_SHADES)])


def _channels(colour: str) -> list[int]:
    return list(bytes.fromhex(colour[1:]))


@functools.cache
def shaded(colour: str, shade: float) -> str:
    goal = 255 if shade > 0 else 0
    return "#" + bytes(round(c + (goal - c) * abs(shade)) for c in _channels(colour)).hex()


@functools.cache
def ink_on(colour: str) -> str:
    """Black or white, whichever has more contrast with `colour`."""
    red, green, blue = ((channel / 255) ** 2.2 for channel in _channels(colour))
    return "#000000" if 0.2126 * red + 0.7152 * green + 0.0722 * blue > 0.179 else "#ffffff"
