"""Errors on screen: a user's mistake is a sentence, and any other comes with its traceback."""

import importlib.metadata
import platform
import traceback
from typing import NamedTuple

from hp_explore.errors import ExploreError
from hp_explore.views.html.markup import Child, tag

_PACKAGES = ("hp-explore", "torch", "transformers", "anywidget", "jupyterlab")


class ErrorMessage(NamedTuple):
    """An error's text, and the `data-place` of the element that shows it; "" for the top."""

    text: str
    place: str = ""
    report: str = ""  # Of an internal error: its traceback and the versions, to be copied.

    @classmethod
    def of(cls, error: BaseException, place: str = "") -> "ErrorMessage":
        if isinstance(error, ExploreError):
            return cls(str(error), place)
        if isinstance(error, OSError) and error.strerror:
            named = f"{error.filename}: " if error.filename else ""
            return cls(f"{named}{error.strerror}.", place)
        if isinstance(error, MemoryError):
            return cls(f"The kernel ran out of memory. {error}".strip(), place)
        text = f"Internal error: {type(error).__name__}: {error!s:.300}"
        return cls(text, place, "".join(traceback.format_exception(error)) + _versions())

    def html(self, key: str | None = None) -> Child:
        if not self.report:
            return tag("p", self.text, cls="hpx-problem", role="alert", data_key=key)
        return tag(
            "div",
            tag("b", self.text),
            tag(
                "div",
                tag(
                    "span",
                    "Unless the traceback ends in your own code, this is a bug in hp_explore. "
                    "Please report it.",
                ),
                tag("button", "Copy the traceback", type="button", data_copy=True),
                cls="hpx-row",
            ),
            tag("pre", self.report, tabindex=0),
            cls="hpx-problem hpx-internal",
            role="alert",
            data_key=key,
        )


def _versions() -> str:
    installed = [
        f"{name} {found.version}"
        for name in _PACKAGES
        if (found := next(iter(importlib.metadata.distributions(name=name)), None))
    ]
    return ", ".join([*installed, f"Python {platform.python_version()}", platform.platform()])
