"""Module names as the globs of other tools, with a star for a layer's number if that is exact."""

import fnmatch
import glob
from collections.abc import Collection, Mapping
from typing import TypeVar

from hp_explore.plan.layer_numbers import fold_layers

T = TypeVar("T")


def as_globs(named: Mapping[str, T], universe: Collection[str]) -> dict[str, T]:
    """Globs that pick exactly these names, with these values, among those in `universe`."""
    globs: dict[str, T] = {}
    exact: dict[str, bool] = {}
    for name, value in named.items():
        starred = fold_layers(glob.escape(name), leading=True)
        if starred not in exact:
            found = [
                other
                for other in universe
                if fnmatch.fnmatchcase(other, starred) and other.count(".") == name.count(".")
            ]
            exact[starred] = len(found) > 1 and all(named.get(other) == value for other in found)
        globs[starred if exact[starred] else glob.escape(name)] = value
    return globs
