"""`torch.cond` and `torch.while_loop`: recorded as regions, and right on shards."""

import queue
import threading

import pytest
import torch
from torch import cond as imported_cond
from torch import nn

import hp_explore as hp
from hp_explore.capture.patches import plain_control_flow
from hp_explore.graph import interpret
from hp_explore.graph.walk import calls_in, regions_in

MESH = hp.Mesh(dp=2, tp=2)


def replayed(program, *inputs):
    known = interpret(program, dict(zip(program.inputs.values(), inputs, strict=True)))
    return [known[value] for value in program.outputs.values()]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.left, self.right = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.left(x).relu(), self.right, (x,)) * 2

    def in_python(self, x):
        return (self.left(x).relu() if x.sum() > 0 else self.right(x)) * 2


class Loop(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.step = nn.Linear(6, 6)

    def forward(self, x, turns):
        def body(turn, x):
            return turn + 1, self.step(x).tanh()

        return torch.while_loop(lambda turn, x: turn < turns, body, (0, x))[1]

    def in_python(self, x, turns):
        for _ in range(turns):
            x = self.step(x).tanh()
        return x


@pytest.mark.parametrize("sign", [1, -1])
def test_one_trace_holds_for_both_branches(sign):
    model, x = Branches(), torch.rand(4, 6)
    program = hp.trace(model, (x,))
    torch.testing.assert_close(replayed(program, sign * x), [model.in_python(sign * x)])


def test_modules_in_a_branch_are_regions_of_its_body():
    program = hp.trace(Branches(), (torch.rand(4, 6),))
    assert [call.op.name for call in program.calls] == ["sum", "gt", "cond", "mul"]
    yes, no = program.calls[2].bodies
    assert [call.op.name for call in calls_in(yes)] == ["linear", "relu"]
    assert [call.region.name for call in calls_in(no)] == ["right"]
    assert [region.name for region in regions_in(program.root)] == ["", "left", "right"]


@pytest.mark.parametrize("turns", [0, 1, 5])
def test_one_trace_holds_for_any_number_of_turns(turns):
    model, x = Loop(), torch.randn(4, 6)
    program = hp.trace(model, (x, torch.tensor(2)))
    torch.testing.assert_close(
        replayed(program, x, torch.tensor(turns)), [model.in_python(x, turns)]
    )


def test_a_carried_value_has_a_gradient_once_a_weight_has_touched_it():
    program = hp.trace(Loop(), (torch.randn(4, 6), torch.tensor(2)))
    (loop,) = [call for call in program.calls if call.bodies]
    assert [value.type.requires_grad for value in loop.bodies[1].arguments] == [False, True]
    assert [value.name for value in loop.bodies[1].results] == [":add", ":tanh"]


def test_cond_is_seen_under_a_name_that_was_imported_earlier():
    program = hp.trace(lambda x: imported_cond(x[0] > 0, torch.sin, torch.cos, (x,)), torch.ones(2))
    assert program.calls[-1].op.name == "cond"


def test_a_python_predicate_picks_one_branch():
    program = hp.trace(lambda x: torch.cond(len(x) > 5, torch.sin, torch.cos, (x,)), torch.ones(2))
    assert [call.op.name for call in program.calls] == ["cos"]


def test_a_weight_may_decide_a_cond():
    weight = nn.Parameter(torch.ones(3))
    program = hp.trace(
        lambda x: torch.cond(weight.sum() > 0, torch.sin, torch.cos, (x,)), torch.ones(3)
    )
    torch.testing.assert_close(replayed(program, torch.ones(3)), [torch.ones(3).sin()])


def test_the_branch_that_is_not_taken_may_fail_on_these_values():
    def safe(table, index):
        return torch.cond(index.max() < 3, lambda: table[index], lambda: table[:2].neg())

    table = torch.arange(3.0)
    program = hp.trace(safe, (table, torch.tensor([7, 0])))
    torch.testing.assert_close(replayed(program, table, torch.tensor([2, 1])), [table[[2, 1]]])


def test_a_view_that_a_branch_reads_sees_an_earlier_write():
    def fn(x):
        y = x.clone()
        row = y[0]
        y += 1
        return torch.cond(x.sum() > 0, lambda: row * 2, lambda: row * 3) + row

    program, x = hp.trace(fn, torch.ones(2, 3)), -torch.rand(2, 3)
    torch.testing.assert_close(replayed(program, x), [4 * (x[0] + 1)])


def nested(x):
    def body(x, pair):
        x = torch.cond(x.sum() > 10, lambda: x + 1, lambda: x * 2)
        return x, {"total": pair["total"] + x}

    _, pair = torch.while_loop(lambda x, _: x.sum() < 30, body, (x, {"total": x * 0}))
    return pair["total"]


def test_a_cond_in_a_loop_over_nested_carries_matches_plain_python():
    x = total = torch.ones(4)
    total = total * 0
    while x.sum() < 30:
        x = x + 1 if x.sum() > 10 else x * 2
        total = total + x
    torch.testing.assert_close(replayed(hp.trace(nested, torch.rand(4)), torch.ones(4)), [total])
    with plain_control_flow():
        torch.testing.assert_close(nested(torch.ones(4)), total)


def leaks(x):
    kept = []
    torch.cond(x.sum() > 0, lambda: kept.append(x + 1) or x * 2, lambda: x * 3)
    return kept[0] * 2


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (
            lambda x: torch.cond(x.sum() > 0, lambda: x * 2, lambda: x[:2] * 2),
            r"One gives float32\[4\], and the other float32\[2\]",
        ),
        (lambda x: torch.cond(x > 0, torch.sin, torch.cos, (x,)), r"one element, not bool\[4\]"),
        (lambda x: torch.cond(x[0] > 0, torch.sin, torch.cos, x), "as a tuple of tensors"),
        (lambda x: torch.cond(x[0] > 0, torch.sin_, torch.cos, (x,)), r"Call clone\(\) first"),
        (lambda x: torch.cond(x[0] > 0, lambda: x * x.sum().item(), x.cos), "inside torch.cond"),
        (
            lambda x: torch.while_loop(lambda x: x.sum() < 9, lambda x: (x.repeat(2),), (x,)),
            r"takes \(float32\[4\]\) and gives \(float32\[8\]\)",
        ),
        (leaks, "did not return"),
    ],
)
def test_what_cannot_hold_on_every_path_is_refused_at_its_line(fn, message):
    with pytest.raises(hp.TraceError, match=rf"test_control\.py:\d+: .*{message}"):
        hp.trace(fn, torch.ones(4))


def test_torch_is_left_unpatched_and_other_threads_are_not_traced():
    before = torch.cond.__code__, torch.while_loop.__code__, nn.Module.__call__
    layer, seen = nn.Linear(2, 2), queue.SimpleQueue()

    def fn(x):
        thread = threading.Thread(target=lambda: seen.put(layer(torch.ones(2))))
        thread.start()
        thread.join()
        return x + 1

    assert [call.op.name for call in hp.trace(fn, torch.ones(2)).calls] == ["add"]
    torch.testing.assert_close(seen.get_nowait(), layer(torch.ones(2)))
    assert (torch.cond.__code__, torch.while_loop.__code__, nn.Module.__call__) == before


@pytest.mark.parametrize("sign", [1, -1])
def test_branches_with_different_layouts_agree_on_shards(sign):
    x = sign * torch.rand(4, 6)
    params = {"left.weight": "[tp, _]", "left.bias": "[tp]", "right.weight": "[_, tp]"}
    plan = hp.Plan(MESH, inputs=["[dp, _]"], outputs=["[_, _]"], params=params)
    run = hp.infer(hp.trace(Branches(), (x,)), plan).run(backward=True)
    assert run.ok
    for shard in run.fetch(0):
        torch.testing.assert_close(shard, Branches().in_python(x))


@pytest.mark.parametrize("weight", ["[tp, _]", "[_, tp]"])
@pytest.mark.parametrize("turns", [0, 3])
def test_a_loop_keeps_one_layout_from_turn_to_turn(weight, turns):
    x = torch.randn(4, 6)
    plan = hp.Plan(MESH, {"x": "[dp, _]"}, ["[_, _]"], {"step.weight": weight})
    run = hp.infer(hp.trace(Loop(), (x, torch.tensor(turns))), plan).run(backward=True)
    assert run.ok
    for shard in run.fetch(0):
        torch.testing.assert_close(shard, Loop().in_python(x, turns))


def test_a_condition_on_split_values_is_the_same_on_all_ranks():
    x = torch.tensor([5.0, 4.0, -1.0, -0.5])  # The second half alone would never end the loop.
    run = hp.infer(hp.trace(nested, x), hp.Plan(MESH, ["[dp]"], ["[_]"])).run()
    assert run.ok
