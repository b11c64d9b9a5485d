"""Pasting a trainer's job, and exporting to a trainer."""

import hp_explore as hp
from tests.support.models import tiny_program

JOB = """\
torchrun --nproc_per_node 4 pretrain_gpt.py --tensor-model-parallel-size 2 \\
    --micro-batch-size 2 --global-batch-size 12 --seq-length 6 --no-such-flag
"""


def test_a_pasted_job_opens_at_its_own_batch_under_its_trainer_and_one_undo_goes_back(open_screen):
    screen = open_screen(tiny_program("llama"), before := hp.Plan(hp.Mesh(dp=8)))
    screen.use("Open the job", text=JOB)
    assert (screen.plan.mesh, screen.plan.microbatches) == (hp.Mesh(dp=2, tp=2), 3)
    assert screen.session.program.inputs["input_ids"].type.shape == (12, 6)
    assert screen.session.cost_options["trainer"] == "megatron"
    assert "--no-such-flag" in screen.page().get_text()
    screen.session.undo()
    assert screen.plan == before and "trainer" not in screen.session.cost_options
    screen.use("Open the job", text="mesh: [dp: 2]")
    assert "Plan tab" in screen.problem


def test_a_refused_export_offers_the_nearest_plan(screen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    screen.trigger('["export", {"format": "accelerate"}]')
    assert "nearest plan that it can run is data 4" in screen.problem
    screen.use("Open the nearest plan")
    screen.trigger('["export", {"format": "accelerate"}]')
    assert "num_processes: 4" in (tmp_path / "accelerate.yaml").read_text()
