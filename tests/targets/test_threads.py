"""Runs and traces in several threads disturb neither each other nor the user's random state."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hp_explore as hp
from tests.support.runs import MLP, megatron


@pytest.fixture(autouse=True)
def threads_take_turns_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def test_runs_and_traces_at_once_are_right_and_keep_the_random_state():
    model, x = MLP(dropout=0.3), torch.randn(6, 8)
    sharded, state = megatron(model, x, hp.Mesh(dp=2, tp=2)), torch.get_rng_state()
    alone = sharded.run().fetch(0)

    def work(number):
        return (sharded if number % 2 else megatron(model, x, hp.Mesh(dp=2, tp=2))).run()

    with ThreadPoolExecutor(3) as pool:
        for run in pool.map(work, range(24)):
            assert run.ok and all(map(torch.equal, run.fetch(0), alone))
    assert torch.equal(state, torch.get_rng_state())


def test_a_thread_that_draws_meanwhile_makes_no_run_wrong():
    sharded, done = megatron(MLP(dropout=0.3), torch.randn(6, 8), hp.Mesh(tp=2)), threading.Event()

    def draw():
        while not done.is_set():
            torch.rand(4)

    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        stack.callback(done.set)
        pool.submit(draw)
        assert all(sharded.run().ok for _ in range(5))


def test_progress_may_wait_for_a_thread_that_traces(mlp):
    with ThreadPoolExecutor(1) as pool:

        def progress(fraction, text):
            pool.submit(hp.trace, torch.dropout, (torch.ones(4), 0.5, True)).result(timeout=60)

        assert mlp.run(progress=progress).ok
