"""What one trace takes for granted, and `record` then checks with another."""

from dataclasses import dataclass, field

from hp_explore.graph.program import Call, Value


@dataclass
class Assumptions:
    pieces: int | None = None  # A split into very many pieces gives only this many.
    idle: int | None = None  # Python is told that the experts of this parity got no rows.
    is_repeat: bool = False  # It repeats a trace, to see whether one of those matters.
    coarse_splits: list[Call] = field(default_factory=list)
    asked: set[Value] = field(default_factory=set)  # The choices about which Python has asked.

    def is_empty(self, choices: Value, expert: int) -> bool:
        self.asked.add(choices)
        return expert % 2 == self.idle
