"""The one hook by which values draw themselves in a notebook."""

import importlib
from typing import Any


class Drawn:
    """Mixin: the picture comes from `views`, which is imported only when one is asked for."""

    __slots__ = ()

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, Any]:
        return importlib.import_module("hp_explore.views.cell").mimebundle(self)
