"""Workers stay warm, fail with their rank and traceback, and end with their owner."""

import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch

import hp_explore as hp
from hp_explore.targets.distributed.pool import POOL
from tests.support import runs
from tests.support.runs import with_body

ROOT = Path(__file__).parents[2]


def run_with(sharded, body, **options):
    return with_body(sharded, body).run(target="distributed", allow_imports=True, **options)


def assert_all_end(processes):
    def has_ended(process):  # Where nothing reaps orphans, they stay behind as zombies.
        try:
            # The main thread is a zombie first; the files close with the last thread.
            return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        except psutil.NoSuchProcess:
            return True

    for _ in range(600):
        if all(map(has_ended, processes)):
            return
        psutil.wait_procs(processes, timeout=0.1)
    raise AssertionError(f"still running: {processes}")


def test_workers_stay_warm_and_one_killed_between_runs_is_replaced(mlp):
    assert mlp.run(target="distributed").ok
    warm = list(POOL.pids)
    assert mlp.run(target="distributed").ok and POOL.pids == warm
    victim = psutil.Process(warm[1])
    victim.kill()
    assert_all_end([victim])
    assert mlp.run(target="distributed").ok and warm[1] not in POOL.pids


def test_a_warm_worker_keeps_no_threads_or_sockets_of_earlier_runs():
    sharded = runs.megatron(runs.MLP(dropout=0.1), torch.randn(6, 8), hp.Mesh(dp=2, tp=1))
    counts = []
    for _ in range(3):
        assert sharded.run(target="distributed", backward=True).ok
        worker = psutil.Process(POOL.pids[0])
        counts.append((worker.num_threads(), worker.num_fds()))
    assert counts[2] <= counts[0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (runs.raises_on_rank_1, r"(?s)Rank 1 raised.*in raises_on_rank_1.*no such kernel"),
        (runs.crashes_on_rank_1, r"(?s)Rank 1 died of SIGSEGV.*in crashes_on_rank_1"),
        (runs.runs_out_of_memory, r"ran out of memory .*allocate 2 GiB.* has freed what it took"),
    ],
)
def test_a_failing_worker_gives_its_rank_and_traceback_and_the_next_run_works(mlp, body, message):
    with pytest.raises(hp.RunError, match=message):
        run_with(mlp, body)
    assert not POOL.pids
    assert mlp.run(target="distributed").ok


def test_a_hanging_worker_is_named_and_not_those_that_wait_for_it(mlp):
    for timeout in (2, 10, 60):  # A busy machine may not even reach the loop in time.
        with pytest.raises(hp.RunError, match=f"did not finish within {timeout} s") as caught:
            run_with(mlp, runs.hangs_on_rank_1, timeout=timeout)
        if "in hangs_on_rank_1" in str(caught.value):
            break
    assert str(caught.value).startswith("Rank 1") and "in hangs_on_rank_1" in str(caught.value)


def test_an_interrupt_ends_the_run_and_its_workers(mlp):
    workers = []

    def interrupt_once_running(fraction, text):
        if text.startswith("running") and not workers:
            workers.extend(map(psutil.Process, POOL.pids))
            main = threading.main_thread().ident
            threading.Timer(0.05, signal.pthread_kill, (main, signal.SIGINT)).start()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_with(mlp, runs.hangs_on_rank_1, progress=interrupt_once_running)
    finally:
        signal.signal(signal.SIGINT, before)
    assert_all_end(workers)
    assert mlp.run(target="distributed").ok


def test_workers_listen_on_loopback_only(mlp):
    assert run_with(mlp, runs.checks_own_sockets, device="cpu").ok


def test_no_process_and_no_file_outlives_an_owner_that_is_killed(tmp_path, monkeypatch):
    script = (
        "import torch, hp_explore as hp; from tests.support.runs import *\n"
        "sharded = with_body(megatron(MLP(), torch.ones(6, 8), hp.Mesh(tp=2)), hangs_on_rank_1)\n"
        "sharded.run(allow_imports=True, progress=lambda _, text: print(text, flush=True))"
    )
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as owner:
        try:
            assert any(line.startswith("running") for line in owner.stdout)
            family = psutil.Process(owner.pid).children(recursive=True)
            assert len(family) == 3 and list(tmp_path.glob("hp-explore-*"))
        finally:
            owner.kill()
    assert_all_end(family)
    assert not list(tmp_path.glob("hp-explore-*"))


STARTS_CUDA = """
import os, torch, torch.distributed as dist

def refuse(*args, **kwargs):
    raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

os.register_at_fork(after_in_child=lambda: setattr(dist, "init_process_group", refuse))

class Layer(torch.nn.SiLU):
    def forward(self, x):
        return super().forward(x)
"""


def test_a_library_that_starts_cuda_on_import_is_imported_after_the_fork(tmp_path, monkeypatch):
    (tmp_path / "starts_cuda.py").write_text(STARTS_CUDA)
    script = (
        "import torch, starts_cuda, hp_explore as hp; from tests.support.runs import *\n"
        "model = MLP(); model.act = starts_cuda.Layer()\n"
        "for each in (model, MLP()):\n"
        "    assert megatron(each, torch.ones(6, 8), hp.Mesh(tp=2)).run(target='distributed').ok"
    )
    installed = tmp_path / "site-packages"
    installed.symlink_to(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(installed))
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_where_no_rank_is_seen_to_wait_all_are_named_with_their_stacks(mlp):
    for timeout in (2, 10, 60):
        with pytest.raises(hp.RunError, match="Ranks 0 and 1 did not finish") as caught:
            run_with(mlp, runs.hangs_outside_collectives, timeout=timeout)
        if "in hangs_outside_collectives" in str(caught.value):
            return
    raise AssertionError(caught.value)
