"""The base of the explorer and of the course's widgets."""

import secrets
from pathlib import Path
from typing import Any

import anywidget
import traitlets

_HERE = Path(__file__).parent


def browser_code(*patterns: str) -> str:
    paths = [path for pattern in patterns for path in sorted(_HERE.glob(pattern))]
    return "\n".join(path.read_text(encoding="utf-8") for path in dict.fromkeys(paths))


class BrowserWidget(anywidget.AnyWidget):
    """A widget whose view knows the id of its comm, which `connection.js` needs."""

    _comm_id = traitlets.Unicode().tag(sync=True)

    def __init__(self, **state: Any) -> None:
        name = secrets.token_hex(16)
        super().__init__(model_id=name, _comm_id=name, **state)
