"""Under torchrun, a run joins the job that it finds. This file is also the job's script."""

import collections
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import hp_explore as hp
from tests.support.runs import MLP, megatron


def refusal(sharded):
    try:
        sharded.run(target="distributed")
    except hp.RunError as error:
        return str(error)


def main(folder):
    torch.manual_seed(0)
    x = torch.randn(6, 8, requires_grad=True)
    sharded = megatron(MLP(), x, hp.Mesh(tp=2, ranks=[1, 0]))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run = sharded.run(target="distributed", backward=True, device="cpu")
    names = (event.name for event in profile.events())
    grid = hp.Plan(hp.Mesh(a=1, b=2), ["[a*b, _]"], ["[_, _]"])
    groups = []
    for each in 2 * [sharded, hp.infer(sharded.program, grid)]:
        assert each.run(target="distributed", backward=True).ok
        groups.append(dist.get_pg_count())
    found = {
        "groups": groups,
        "ok": run.ok,
        "device": run.device,
        "children": len(psutil.Process().children()),
        "listed": [each.kind for each in sharded.collectives],
        "issued": collections.Counter(name for name in names if name.startswith("c10d::")),
        "too large": refusal(megatron(MLP(), x, hp.Mesh(tp=4))),
        "unseeded": refusal(megatron(MLP(), x + dist.get_rank(), hp.Mesh(tp=2))),
    }
    with mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"):
        found["only nccl"] = refusal(sharded)
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(found))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    launch = "-m torch.distributed.run --nproc-per-node=2 --local-addr=127.0.0.1"
    meet = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    subprocess.run(
        [sys.executable, *launch.split(), *meet.split(), __file__, folder],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "GLOO_SOCKET_IFNAME": "lo"},
        check=True,
        timeout=300,
    )
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_each_process_plays_one_rank_and_all_get_the_verdict(ranks):
    for found in ranks:
        assert found["ok"] and found["children"] == 0
        assert found["device"] == "cpu (gloo, in the running job)"


def test_torch_itself_sees_the_listed_collectives_in_both_passes_of_a_run(ranks):
    for found in ranks:
        assert found["listed"] == ["all_reduce", "all_reduce"]
        assert found["issued"]["c10d::allreduce_"] == 2 * len(found["listed"])


def test_a_job_of_another_size_or_with_unequal_models_is_refused(ranks):
    for found in ranks:
        assert "This job has 2 processes" in found["too large"]
        assert "Ranks 0 and 1 have different values for x" in found["unseeded"]


def test_later_runs_in_a_job_make_no_new_process_groups(ranks):
    for found in ranks:
        assert found["groups"][1] == found["groups"][3]


def test_a_job_without_a_backend_for_the_cpu_says_so(ranks):
    assert all("takes no tensors on the CPU" in found["only nccl"] for found in ranks)


if __name__ == "__main__":
    main(sys.argv[1])
