"""One call under given layouts, held against unsharded torch apart from the run's own verdict."""

import torch

import hp_explore as hp
from hp_explore.graph.torch_private import tree_leaves
from tests.support.kinds import kinds
from tests.support.shards import true_part


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64)


def leaf(*shape):
    return rand(*shape).requires_grad_()


def checked(fn, args, layouts, **mesh):
    """The inferred call, once its shards and gradients have proved right."""
    program = hp.trace(fn, args)
    sharded = hp.infer(program, hp.Plan(hp.Mesh(**mesh or {"tp": 4}), inputs=layouts))
    run = sharded.run(backward=any(value.type.requires_grad for value in program.outputs.values()))
    assert run.ok, run.summary
    wanted = [result for result in tree_leaves(fn(*args)) if isinstance(result, torch.Tensor)]
    for index, (layout, whole) in enumerate(zip(sharded.outputs, wanted, strict=True)):
        for rank in layout.mesh.ranks:
            want = whole.detach()
            for dim, held in enumerate(layout.indices(whole.shape, rank)):
                want = want.index_select(dim, torch.tensor(held, dtype=torch.long))
            got = true_part(run.fetch(index), layout, rank).to(want.dtype)
            torch.testing.assert_close(got, want, equal_nan=True)
    return sharded


def free(fn, args, layouts, **mesh):
    """The layout of the first output of a call that is right and moves nothing."""
    sharded = checked(fn, args, layouts, **mesh)
    assert kinds(sharded) == []
    return str(sharded.outputs[0])


def moves(fn, args, layouts, **mesh):
    """The kinds of forward collective of a call that is right."""
    return kinds(checked(fn, args, layouts, **mesh))
