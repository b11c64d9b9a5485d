"""Targets override any of three phases, and come from this package, others, or the user."""

import dataclasses
import sys

import pytest
import torch

import hp_explore as hp
from hp_explore.inference.steps import Reshard
from hp_explore.layout import route


def recording(calls, phase):
    def hook(program):
        calls.append(phase)
        return program

    return hook


def test_a_target_is_registered_looked_up_listed_and_unregistered(registry):
    assert registry.names() == ["local", "distributed", "torch", "compiled"]
    target = hp.Target(description="Mine")
    registry.register("mine", target)
    assert registry.get("mine") is target and registry.describe("mine") == "Mine"
    registry.unregister("local")
    assert registry.names() == ["distributed", "torch", "compiled", "mine"]
    registry.reset()
    assert registry.names() == ["local", "distributed", "torch", "compiled"]
    for action in (registry.get, registry.unregister):
        with pytest.raises(hp.RunError, match="There is no target 'mine'"):
            action("mine")


def test_a_clash_is_an_error_and_keeps_the_first(registry):
    first = registry.get("local")
    with pytest.raises(hp.RunError, match="already a target 'local'"):
        registry.register("local", hp.Target())
    assert registry.get("local") is first


def test_phases_run_in_order_and_those_left_out_are_inherited(registry, mlp):
    calls = []
    hooks = {phase: recording(calls, phase) for phase in ("schedule", "expand")}
    registry.register("parent", hp.Target(**hooks))
    registry.register("child", hp.Target(expand=recording(calls, "own expand"), base="parent"))
    assert mlp.run(target="parent").ok and mlp.run(target="child").ok
    assert calls == ["expand", "schedule", "own expand", "schedule"]


def test_a_hook_that_asks_gets_the_device_category_and_the_options(registry, mlp):
    given = []

    def schedule(program, device, options):
        given.append((device, options))
        return program

    registry.register("mine", hp.Target(schedule=schedule))
    assert mlp.run(target="mine", device="cpu", depth=2).ok
    assert given == [("cpu", {"depth": 2})]


def test_a_target_that_builds_on_workers_has_options_of_its_own(registry, mlp):
    def schedule(program, options):
        assert options.pop("depth") == 2
        return program

    registry.register("mine", hp.Target(schedule=schedule, base="distributed"))
    assert mlp.run(target="mine", depth=2, timeout=200).ok


def without_all_to_all(program):
    for index, step in enumerate(program.steps):
        if isinstance(step, Reshard) and any(hop.kind == "all_to_all" for hop in step.forward):
            shape = step.source.value.type.shape
            whole = program.mesh.layout([None] * len(shape))
            detour = route(step.source.layout, whole, shape) + route(
                whole, step.target.layout, shape
            )
            program.steps[index] = dataclasses.replace(step, forward=detour)
    return program


@pytest.mark.parametrize("base", ["local", "distributed"])
def test_expand_rewrites_a_collective_that_the_target_lacks(registry, base):
    registry.register("ring", hp.Target(expand=without_all_to_all, base=base))
    plan = hp.Plan(hp.Mesh(a=2), ["[a, _]"], ["[_, a]"])
    sharded = hp.infer(hp.trace(torch.sin, (torch.randn(4, 4),)), plan)
    for target, kind in (("ring", "all_gather"), ("local", "all_to_all")):
        run = sharded.run(target=target)
        assert run.ok and [row.kind for row in run.profile().rows if row.axes] == [kind]


def test_a_target_that_changes_the_meaning_is_caught_and_blamed(registry, mlp):
    def drop_collectives(program):
        program.steps = [
            dataclasses.replace(step, forward=()) if isinstance(step, Reshard) else step
            for step in program.steps
        ]
        return program

    registry.register("hasty", hp.Target(schedule=drop_collectives))
    run = mlp.run(target="hasty")
    assert not run.ok and "this target changes its meaning" in run.notes[-1]


def test_a_schedule_that_reads_a_value_before_it_is_made_is_refused(registry, mlp):
    def backwards(program):
        program.steps.reverse()
        return program

    registry.register("mine", hp.Target(schedule=backwards))
    with pytest.raises(hp.RunError, match=r"schedule of target 'mine' .* reads .* before"):
        mlp.run(target="mine")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (hp.Target(expand=lambda program: None), "must return the per-rank program"),
        (hp.Target(compile=lambda program: 3), "must return a function"),
        (hp.Target(base=None), "has no compile phase"),
        (hp.Target(base="mine"), "inherit in a circle: mine -> mine"),
        (hp.Target(base="locl"), "Did you mean 'local'"),
    ],
)
def test_a_malformed_target_is_named(registry, mlp, target, message):
    registry.register("mine", target)
    with pytest.raises(hp.RunError, match=message):
        mlp.run(target="mine")


def test_another_packages_target_is_listed_at_once_and_imported_when_used(
    registry, mlp, tmp_path, monkeypatch
):
    (tmp_path / "plugged.py").write_text("import hp_explore as hp\nTARGET = hp.Target()\nX = 1\n")
    metadata = tmp_path / "plugged-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: plugged\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[hp_explore.targets]\nnpu = plugged:TARGET\ncompiled = plugged:TARGET\n"
        "broken = plugged:NOTHING\nnumber = plugged:X\n"
    )
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        registry.reset()
        assert "npu" in registry.names() and registry.describe("npu")
        assert "plugged" not in sys.modules
        assert mlp.run(target="npu").ok
        for name, message in [
            ("compiled", "claimed by plugged:TARGET and hp_explore"),
            ("broken", "Cannot load the target 'broken'"),
            ("number", "is no Target"),
        ]:
            with pytest.raises(hp.RunError, match=message):
                registry.get(name)
    del sys.modules["plugged"]
