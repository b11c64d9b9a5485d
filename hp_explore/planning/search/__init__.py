"""Searching for the plan with the least estimated time that fits in memory."""

from hp_explore.planning.search.driver import search
from hp_explore.planning.search.results import NothingFits, Plans

__all__ = ["NothingFits", "Plans", "search"]
