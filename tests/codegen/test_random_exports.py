"""Random layers as exported files. More seeds run with `python -m tests.support.fuzz_exports`."""

from hp_explore.codegen.guards import size_ranges, state_guards
from tests.support.fuzz_exports import endings_of


def test_each_call_is_right_or_refused():
    counts, failures = endings_of(range(10))
    assert not failures, "\n".join(failures)
    assert counts["right at another size"] > 20 and counts["right with another attribute"] > 5


def test_the_fuzzer_notices_reads_that_are_not_guarded(monkeypatch):
    monkeypatch.setattr(size_ranges.SizeRanges, "hold", lambda self, ranges: True)
    monkeypatch.setattr(state_guards.StateGuards, "settings", lambda self, others: [])
    assert endings_of(range(8))[1]
