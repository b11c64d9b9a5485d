"""Random tensors travel between random layouts on random meshes and stay the same tensor."""

import collections
import math
import random

import pytest
import torch

from hp_explore import Mesh
from hp_explore.layout import REDUCTIONS, route
from hp_explore.layout.split import is_even
from hp_explore.targets.movement import perform, transfers
from hp_explore.targets.shards import deal

REDUCE = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin}


def random_mesh(rng):
    while True:
        sizes = [rng.choice([1, 2, 2, 2, 3, 4, 4, 6]) for _ in range(rng.randint(1, 3))]
        if (devices := math.prod(sizes)) <= 24:
            ranks = rng.sample(range(2 * devices), devices) if rng.random() < 0.2 else None
            return Mesh(ranks=ranks, **dict(zip("abc", sizes, strict=False)))


def random_layout(rng, mesh, shape):
    axes = []
    for name, size in mesh.shape.items():
        inner = rng.choice([n for n in range(2, size) if size % n == 0] or [0])
        axes += [f"{name}/{inner}", f"{name}%{inner}"] if inner and rng.random() < 0.4 else [name]
    dims, pending = [[] for _ in shape], []
    for axis in rng.sample(axes, len(axes)):
        if (draw := rng.random()) < 0.6 and dims:
            rng.choice(dims).append(axis)
        elif draw > 0.8:
            pending.append(f"{rng.choice(('sum', 'sum', *REDUCTIONS))}({axis})")
    for size, terms in zip(shape, dims, strict=True):
        if terms and size > 1 and rng.random() < 0.25:
            first = rng.randint(1, size - 1)
            equal = rng.choice([n for n in range(2, size + 1) if size % n == 0])
            terms.insert(0, rng.choice([str(equal), f"({first}+{size - first})"]))
    text = "[" + ", ".join("*".join(terms) or "_" for terms in dims) + "] " + " ".join(pending)
    layout = mesh.layout(text)
    for dim, split in enumerate(layout.dims):  # Blocks may also stand between two axes.
        if len(split) > 1 and rng.random() < 0.2:
            terms = [str(term) for term in split]
            inner = mesh.layout([[*terms[:-1], "2", terms[-1]]]).dims[0]
            if is_even(shape[dim], inner):
                layout = layout.with_dim(dim, inner)
    return layout


def random_case(seed):
    rng = random.Random(seed)
    mesh = random_mesh(rng)
    shape = tuple(
        rng.choice([0, 1, 2, 3, 5, 6, 7, 8, 12, 12, 24]) for _ in range(rng.randint(0, 3))
    )
    return shape, random_layout(rng, mesh, shape), random_layout(rng, mesh, shape)


def true_part(shards, layout, rank):
    mesh = layout.mesh
    members = mesh.group(rank, [axis for axis, _ in layout.pending])
    parts = torch.stack([shards[mesh.ranks.index(member)] for member in members])
    parts = parts.reshape([axis.size for axis, _ in layout.pending] + list(parts.shape[1:]))
    for _, reduction in layout.pending:
        parts = REDUCE.get(reduction, torch.prod)(parts, 0)
    return parts


def assert_holds(shards, layout, whole, context):
    for rank in layout.mesh.ranks:
        want = whole
        for dim, held in enumerate(layout.indices(whole.shape, rank)):
            want = want.index_select(dim, torch.tensor(held, dtype=torch.long))
        got = true_part(shards, layout, rank)
        assert got.shape == want.shape, context
        assert torch.allclose(got, want, rtol=1e-12, atol=1e-12), context


def travel(seed):
    shape, source, target = random_case(seed)
    generator = torch.Generator().manual_seed(seed)
    whole = torch.randn(shape, dtype=torch.float64, generator=generator)
    places = range(source.mesh.size)
    shards = deal(whole, source, places, generator)
    for start, goal in ((source, target), (target, source)):
        context = f"seed {seed}: {shape} on {source.mesh} from {start} to {goal}"
        assert_holds(shards, start, whole, context)
        for hop in route(start, goal, shape):
            shards = perform(hop, shards, shape)
            assert_holds(shards, hop.target, whole, context)
        assert_holds(shards, goal, whole, context)


def count_bytes(seed):
    shape, source, target = random_case(seed)
    for hop in route(source, target, shape):
        sent = collections.Counter()
        for receiver, incoming in transfers(hop, shape).items():
            for transfer in incoming:
                sent[transfer.sender] += transfer.elements * (transfer.sender != receiver)
        busiest, members = max(sent.values(), default=0), math.prod(a.size for a in hop.axes)
        if hop.kind == "all_reduce":  # A ring scatters, then gathers; here all read everything.
            busiest = 2 * busiest / members
        cuts = zip(shape * 2, hop.source.dims + hop.target.dims, strict=True)
        context = f"seed {seed}: {shape} on {source.mesh}, {hop}"
        if all(is_even(size, split) for size, split in cuts):
            assert busiest == pytest.approx(hop.elements(shape)), context
        else:  # A ring evens out what direct sends leave to the fullest rank.
            assert busiest <= members * hop.elements(shape), context
            assert busiest == 0 or hop.elements(shape) <= members * busiest, context


@pytest.mark.parametrize("first", range(0, 600, 200))
def test_a_tensor_is_the_same_after_every_hop_there_and_back(first):
    for seed in range(first, first + 200):
        travel(seed)


def test_listed_bytes_are_those_that_the_busiest_rank_sends():
    for seed in range(600):
        count_bytes(seed)
