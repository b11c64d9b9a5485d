"""Mesh axes in words, for messages, so that a part of an axis such as `tp%2` is explained."""

from collections.abc import Iterable

from hp_explore.display import listed
from hp_explore.layout.layout import Layout
from hp_explore.layout.split import Axis


def axes_words(axes: Iterable[Axis]) -> str:
    """`dp and tp`, or `dp and tp%2 (a 2-way part of tp=4)`."""
    return listed(f"{axis} ({_part(axis)})" if axis.is_part else axis for axis in axes)


def parts_note(*layouts: Layout) -> str:
    """A sentence, after a space, that explains the parts of axes in these layouts, if any."""
    parts = dict.fromkeys(axis for layout in layouts for axis in layout.axes if axis.is_part)
    return f" Here {listed(f'{axis} is {_part(axis)}' for axis in parts)}." if parts else ""


def _part(axis: Axis) -> str:
    return f"{'an' if axis.size == 8 else 'a'} {axis.size}-way part of {axis.name}={axis.full_size}"
