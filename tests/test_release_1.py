"""What release 1's manual showed still runs as it was written then."""

import dataclasses

import pytest
import torch

import hp_explore as hp
from hp_explore.inference.steps import Compute, Local, Move
from hp_explore.layout import route
from hp_explore.targets.job import Job, Outcome


@pytest.fixture
def sharded():
    plan = hp.Plan(hp.Mesh(tp=2), inputs=["[tp, _]"], outputs=["[_, tp]"])
    yield hp.infer(hp.trace(torch.sin, (torch.randn(4, 4),)), plan)
    hp.target_registry.reset()


def without_all_to_all(program):
    for index, step in enumerate(program.steps):
        if isinstance(step, Move) and any(hop.kind == "all_to_all" for hop in step.forward):
            shape = step.source.value.type.shape
            whole = program.mesh.layout([None] * len(shape))
            there = route(step.source.layout, whole, shape)
            back = route(whole, step.target.layout, shape)
            program.steps[index] = dataclasses.replace(step, forward=there + back)
    return program


def compile_with_repeats(program, options):
    runnable = hp.target_registry.get("local").compile(program)
    repeats = options.pop("repeats", 2)

    def run(job):
        for _ in range(repeats - 1):
            runnable(dataclasses.replace(job, draws=[]))
        outcome = runnable(job)
        outcome.notes.append(f"The times are those of pass {repeats}.")
        return outcome

    return run


def test_the_target_that_lacks_an_all_to_all(sharded):
    hp.target_registry.register(
        "ring", hp.Target(expand=without_all_to_all, description="No all-to-all")
    )
    run = sharded.run(target="ring")
    assert run.ok
    assert [timing.kind for timing in run.timings if timing.axes] == ["all_gather"]


def test_the_target_with_a_runnable_and_an_option_of_its_own(sharded):
    hp.target_registry.register("warm", hp.Target(compile=compile_with_repeats))
    assert sharded.run(target="warm", repeats=3).notes == ("The times are those of pass 3.",)
    assert hp.target_registry.names()[-1] == "warm"


def test_a_hook_gets_the_types_by_their_old_names_and_only_its_own_options(sharded):
    given = []

    def schedule(program, options):
        given.append(dict(options))
        (call,) = (step for step in program.steps if isinstance(step, Compute))
        assert all(isinstance(result, Local) for result in call.results)
        return program

    hp.target_registry.register("mine", hp.Target(schedule=schedule))
    own = {"seed": 1, "device": "cpu", "memory_limit": 1e9, "allow_imports": False}
    assert sharded.run(target="mine", progress=lambda *_: None, depth=2, **own).ok
    assert given == [{"depth": 2}]


def test_jobs_and_outcomes_have_the_fields_that_the_manual_named():
    def names(kind):
        return {field.name for field in dataclasses.fields(kind)}

    assert names(Job) >= {"sources", "cotangents", "devices", "draws"}
    assert names(Outcome) >= {"outputs", "gradients", "updates", "notes"}


def test_the_first_note_of_a_run_that_is_too_large_names_the_twin():
    program = hp.trace(torch.sin, (torch.empty(1 << 20, 1 << 20, device="meta"),))
    run = hp.infer(program, hp.Plan(hp.Mesh(dp=2), inputs=["[dp, _]"])).run()
    assert run.ok and run.is_twin and "scaled-down twin" in run.notes[0]
