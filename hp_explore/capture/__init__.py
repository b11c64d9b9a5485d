"""Capture records a function or module as a `Program`, at the level of torch functions."""

from hp_explore.capture.entry import trace

__all__ = ["trace"]
