"""A run checks the step in its microbatches against the unsharded model on the entire batch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hp_explore as hp
from hp_explore.schedule.orders import BACKWARD, FORWARD, schedule_of
from hp_explore.targets.local.interpreter import Passes
from hp_explore.targets.microbatches import split, step

LABELS = torch.tensor([0, 1, 2, -100, -100, -100, 3, -100])  # 2, 1, 0 and 1 in four parts.
LOSSES = {
    "labels": lambda y, labels: F.cross_entropy(y, labels),
    "class weights": lambda y, labels: F.cross_entropy(y, labels, weight=torch.arange(1.0, 5)),
    "mask": lambda y, labels: (y.square().sum(1) * (labels >= 0)).sum() / (labels >= 0).sum(),
    "two counts": lambda y, labels: F.cross_entropy(y, labels) + 0.1 * y.square().mean(),
    "sum": lambda y, labels: F.cross_entropy(y, labels, reduction="sum"),
}


class Net(nn.Module):
    def __init__(self, middle=None, loss=LOSSES["labels"]):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
        self.middle, self.loss = middle or nn.Tanh(), loss

    def forward(self, x, labels):
        y = self.middle(self.layers(x))
        return self.loss(y, labels), y


class Balanced(nn.Module):
    """Scales by a product of two means over the batch, as a router's balance loss has."""

    def forward(self, x):
        return x + (x.softmax(1).mean(0) * x.sigmoid().mean(0)).sum()


def sharded(model, mesh=None, **sections):
    program = hp.trace(model, (torch.randn(8, 4, requires_grad=True), LABELS))
    mesh = mesh or hp.Mesh(dp=2)
    inputs = ["[dp, _]", "[dp]"] if "dp" in mesh.shape else None
    return hp.infer(program, hp.Plan(mesh, inputs, **{"microbatches": 4} | sections))


def pipelined(schedule, starts):
    pipeline = {"axis": "pp", "starts": starts, "schedule": schedule}
    return sharded(Net(), hp.Mesh(pp=2), pipeline=pipeline)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_over_unequal_counts_is_exact(loss):
    run = sharded(Net(loss=LOSSES[loss])).run(backward=True)
    assert run.ok and "in 4 microbatches" in run.summary, run
    assert any("unequal counts" in note for note in run.notes) == (loss != "sum")
    assert [shard.shape for shard in run.fetch(1)] == [(4, 4)] * 2


def test_a_mean_of_the_microbatches_means_fails(monkeypatch):
    monkeypatch.setattr(split, "_count_of", lambda call, known: None)
    assert not sharded(Net(), microbatches=2).run().ok


def test_gradients_that_do_not_accumulate_fail(monkeypatch):
    add = step._Step._add

    def overwriting(self, *args):
        self.accumulated.clear()
        add(self, *args)

    monkeypatch.setattr(step._Step, "_add", overwriting)
    assert sharded(Net()).run().ok
    assert not sharded(Net()).run(backward=True).ok


@pytest.mark.parametrize("middle", [nn.BatchNorm1d(4), Balanced()])
def test_statistics_of_the_batch_get_no_tick_and_name_their_module(middle):
    assert sharded(Net(middle), microbatches=1).run(backward=True).ok
    run = sharded(Net(middle), microbatches=2).run(backward=True)
    assert run.outcome == "not checked"
    assert any("microbatches change the result" in x and "middle" in x for x in run.notes), run


def test_dropout_is_compared_on_the_microbatches_own_numbers(monkeypatch):
    assert sharded(Net(nn.Dropout(0.5))).run(backward=True).ok
    drawn = step.Draw
    monkeypatch.setattr(step, "Draw", lambda at, shards, each: drawn(at, shards, each[::-1]))
    assert not sharded(Net(nn.Dropout(0.5))).run(backward=True).ok


def test_a_microbatch_in_which_python_reads_another_value_is_traced_again():
    def loss(y, labels):
        return y[labels >= 0].sum() if (labels < 0).any() else y.sum()

    run = sharded(Net(loss=loss), hp.Mesh(tp=2)).run(backward=True)
    assert run.ok, run


def test_a_model_with_its_batch_size_written_in_is_not_checked():
    run = sharded(Net(loss=lambda y, labels: y.view(8, 4).sum())).run()
    assert run.outcome == "not checked" and "one of 4 microbatches" in run.summary


@pytest.mark.parametrize(
    ("schedule", "starts"),
    [("gpipe", [2]), ("1f1b", [2]), ("zero_bubble", [2]), ("interleaved", [1, 2, 3])],
)
def test_passes_run_in_the_schedules_order(schedule, starts, monkeypatch):
    made, seen = pipelined(schedule, [f"layers.{n}" for n in starts]), []

    class Noted(Passes):
        def forward(self):
            for stage in super().forward():
                seen.append((FORWARD, stage, self.job.seed - 1))
                yield stage

        def finish(self):
            seen.append((BACKWARD, 0, self.job.seed - 1))
            return super().finish()

    monkeypatch.setattr(step, "Passes", Noted)
    assert made.run(backward=True).ok
    order = [each for _, each, _ in schedule_of(made.plan).in_sequence()]
    order = [each for each in order if each.kind == FORWARD or each[:2] == (BACKWARD, 0)]
    assert seen[: len(order)] == order


def test_virtual_stages_take_turns_on_the_ranks():
    made = pipelined("interleaved", ["layers.1", "layers.2", "layers.3"])
    run = made.run(backward=True)
    held = [[x is not None for x in run.fetch_grad(f"layers.{n}.weight")] for n in range(4)]
    assert held == [[True, False], [False, True]] * 2
    with pytest.raises(hp.RunError, match="virtual stages"):
        made.run(target="distributed")


def test_a_pipelines_backward_pass_takes_longer_than_its_collectives():
    plan = {"pipeline": {"axis": "pp", "starts": ["layers.2"]}, "microbatches": 2}
    made = sharded(Net(), hp.Mesh(dp=2, pp=2), **plan)
    rows = made.run(backward=True).profile().rows
    for phase in (FORWARD, BACKWARD):
        (whole,) = (row for row in rows if (row.kind, row.phase) == ("pass", phase))
        parts = [row for row in rows if row.step and row.phase == phase]
        assert whole.seconds > sum(row.seconds for row in parts) > 0
        assert whole.estimate > sum(row.estimate for row in parts if row.axes) > 0
