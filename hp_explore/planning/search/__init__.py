"""Searching for the plan with the least estimated time that fits in memory."""

from hp_explore.planning.search.driver import search
from hp_explore.planning.search.results import NothingFits, Plans
from hp_explore.planning.search.sizing import Scaling, scaling

__all__ = ["NothingFits", "Plans", "Scaling", "scaling", "search"]
