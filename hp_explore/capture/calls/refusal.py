"""The error that the tracer's parts raise before they know where in the source they are."""

from hp_explore.errors import TraceError


class Refusal(TraceError):
    """Something that cannot be recorded rightly. The tracer adds where it happened."""
