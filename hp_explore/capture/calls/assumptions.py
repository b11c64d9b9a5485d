"""What one trace takes for granted, and `record` then checks with another."""

from dataclasses import dataclass, field

from hp_explore.graph.program import Call


@dataclass
class Assumptions:
    pieces: int | None = None  # A split into very many pieces gives only this many.
    no_rows: bool = False  # What Python is told when it asks whether an expert got no rows.
    only_counts: bool = False  # It repeats a trace, to see whether the number of pieces matters.
    coarse_splits: list[Call] = field(default_factory=list)
    was_asked: bool = False

    def is_empty(self) -> bool:
        self.was_asked = True
        return self.no_rows
