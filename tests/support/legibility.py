"""Whether all that an explorer shows can be read."""

from pathlib import Path

_SCRIPT = Path(__file__).with_suffix(".js").read_text()
_CHARTS_FIT = """(root) => [...root.querySelectorAll("[data-figure]")].every(
    (chart) => Math.abs(chart._fullLayout.width - chart.clientWidth) < 2)"""


def illegible(screen):
    """The texts that are cut off or overlap, once the charts have followed the window's size."""
    screen.settle()
    screen.page.wait_for_function(_CHARTS_FIT, arg=screen.root.element_handle())
    return screen.root.evaluate(_SCRIPT)
