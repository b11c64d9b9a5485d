"""Meshes, layouts, their notation, and the routes between layouts. Loads no torch."""

from hp_explore.layout.hop import Hop
from hp_explore.layout.layout import REDUCTIONS, Layout
from hp_explore.layout.mesh import Mesh
from hp_explore.layout.route import Route, route
from hp_explore.layout.split import Axis, Blocks, Split

__all__ = ["REDUCTIONS", "Axis", "Blocks", "Hop", "Layout", "Mesh", "Route", "Split", "route"]
