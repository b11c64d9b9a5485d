"""On random programs and plans, the simulator loses nothing and its readers agree."""

import warnings

import pytest

import hp_explore as hp
from hp_explore.cost.trainers import TRAINERS
from tests.support.fuzz import random_case, traced
from tests.support.random_plans import plan_of


def sharded_cases(seeds):
    for case in map(random_case, seeds):
        try:
            program = traced(case.source)
            yield hp.infer(program, plan_of(program, case.mesh, case.pins))
        except (hp.TraceError, hp.PlanError, hp.LayoutError):
            continue


def test_every_listed_collective_is_sent_and_the_timeline_ends_with_the_step():
    with warnings.catch_warnings(action="ignore"):
        cases = list(sharded_cases(range(60)))
    assert len(cases) > 40
    for sharded, trainer in zip(cases, [*TRAINERS] * len(cases), strict=False):
        cost = sharded.cost()
        listed = [each for each in sharded.collectives if cost.training or each.phase == "forward"]
        assert [sent.collective for sent in cost.sent] == listed
        if sharded.plan.microbatches == 1:
            assert [sent.bytes for sent in cost.sent] == [each.bytes for each in listed]
        cost = sharded.cost(trainer=trainer, recompute=["layers", "attention", "pointwise"])
        ends = [event.start + event.seconds for event in cost.timeline()]
        assert max(ends, default=0) == pytest.approx(cost.seconds)
        assert 0 <= cost.mfu <= 1
        assert str(cost).endswith(cost.accuracy)
