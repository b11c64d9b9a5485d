"""Holding shards against a whole tensor with plain torch, apart from a run's own verdict."""

import collections

import torch

REDUCE = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin}
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3}


def true_part(shards, layout, rank):
    mesh = layout.mesh
    members = mesh.group(rank, [axis for axis, _ in layout.partials])
    parts = torch.stack([shards[mesh.ranks.index(member)] for member in members])
    parts = parts.reshape([axis.size for axis, _ in layout.partials] + list(parts.shape[1:]))
    for _, reduction in layout.partials:
        parts = REDUCE.get(reduction, torch.prod)(parts, 0)
    return parts


def assert_holds(shards, layout, whole, context=""):
    held = [rank for rank, s in zip(layout.mesh.ranks, shards, strict=True) if s is not None]
    assert held, context
    tolerance = TOLERANCES.get(whole.dtype, 0)
    for rank in held:
        want = whole.detach()
        for dim, indices in enumerate(layout.indices(whole.shape, rank)):
            want = want.index_select(dim, torch.tensor(indices, dtype=torch.long))
        got = true_part(shards, layout, rank)
        assert got.shape == want.shape, context
        assert torch.allclose(got, want, rtol=tolerance, atol=tolerance), context


def seen_and_listed(sharded, run):
    """How often each (phase, kind, axes) happened in the run, and how often it is listed."""
    phases = ("forward", "backward") if run.backward else ("forward",)
    seen = [timing for timing in run.timings if timing.kind not in ("call", "pass")]
    listed = [each for each in sharded.collectives if each.phase in phases]
    return tuple(
        collections.Counter((each.phase, each.kind, each.axes) for each in group)
        for group in (seen, listed)
    )
