"""Short ways to ask what a plan does."""

import hp_explore as hp


def kinds(sharded, phase="forward", inside=""):
    return [
        each.kind
        for each in sharded.collectives
        if each.phase == phase and f"{each.module}.".startswith(inside)
    ]


def under_preset(program, mesh, **roles):
    return hp.infer(program, hp.preset(program, hp.Mesh(**mesh), **roles))


def assert_runs_right(sharded, backward=True):
    run = sharded.run(backward=backward)
    assert run.ok, run.summary
