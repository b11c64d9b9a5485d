import pytest

import hp_explore as hp
from hp_explore import course
from hp_explore.course.ordering import start_times


def one_f_one_b(stages, count):
    ahead = [min(stages - 1 - stage, count) for stage in range(stages)]
    return ["F" * n + "FB" * (count - n) + "B" * n for n in ahead]


@pytest.mark.parametrize(("stages", "count"), [(2, 2), (3, 5), (4, 8), (6, 3)])
def test_gpipe_and_1f1b_have_the_bubble_of_narayanan_et_al(stages, count):
    gpipe = ["F" * count + "B" * count] * stages
    for orders in (gpipe, one_f_one_b(stages, count)):
        assert start_times(orders)[0][-1] + 2 == 3 * (count + stages - 1)
    exercise = course.order(stages, count)
    assert not exercise.solved
    assert exercise.answer(gpipe).right == (count <= stages)
    assert exercise.answer(one_f_one_b(stages, count)).right


def test_a_deadlock_names_the_two_stages_that_wait_for_each_other():
    hint = course.order(2, 2).answer(["FBFB", "FFBB"]).hint
    assert "Stage 0 waits for B1 from stage 1, which first waits for F2" in hint


@pytest.mark.parametrize("orders", [["BFFB", "FBFB"], ["FB", "FB"], ["FBFB"], "FB", ["", ""]])
def test_what_is_no_order_is_refused(orders):
    with pytest.raises(hp.PlanError):
        course.order(2, 2).answer(orders)
