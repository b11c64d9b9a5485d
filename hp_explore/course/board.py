"""The base class of the course's small widgets: one piece of HTML, and actions sent back."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import traitlets

from hp_explore.views.html.markup import Child, join
from hp_explore.widgets.browser_widget import BrowserWidget, browser_code
from hp_explore.widgets.error_messages import ErrorMessage
from hp_explore.widgets.explorer import Explorer

_HERE = Path(__file__).parent
STYLE = (_HERE / "course.css").read_text(encoding="utf-8")


class Board(BrowserWidget):
    _esm = browser_code("browser/common.js", "browser/morph.js", "browser/controls.js")
    _esm += browser_code("browser/connection.js", "browser/lighting.js", "browser/*.plugin.js")
    _esm += (_HERE / "board.js").read_text(encoding="utf-8")
    _css = Explorer._css + STYLE

    _html = traitlets.Unicode().tag(sync=True)
    _paints = traitlets.Int().tag(sync=True)

    def __init__(self) -> None:
        super().__init__(_html=str(join(self._draw())))
        self.on_msg(self._receive)

    def _draw(self) -> Child:
        raise NotImplementedError

    def _still(self) -> Child:
        """What a page with no kernel shows."""
        return self._draw()

    def _actions(self) -> Mapping[str, Callable[..., object]]:
        return {}

    def _receive(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        try:
            if handler := self._actions().get(message["name"]):
                handler(**message["given"])
        except Exception as error:
            self._paint(ErrorMessage.of(error))
        else:
            self._paint()

    def _paint(self, problem: ErrorMessage | None = None) -> None:
        try:
            html = join(self._draw(), problem and problem.html())
        except Exception as error:
            html = join(ErrorMessage.of(error).html())
        with self.hold_sync():
            self._html = str(html)
            self._paints += 1

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"
