"""Random tensors travel between random layouts on random meshes and stay the same tensor."""

import collections
import math
import random

import pytest
import torch

from hp_explore.layout import route
from hp_explore.layout.split import is_even
from hp_explore.targets.common.shards import shard_tensor
from hp_explore.targets.local.collectives import perform, transfers
from tests.support.random_layouts import random_layout, random_mesh
from tests.support.shards import assert_holds


def random_case(seed):
    rng = random.Random(seed)
    mesh = random_mesh(rng)
    shape = tuple(
        rng.choice([0, 1, 2, 3, 5, 6, 7, 8, 12, 12, 24]) for _ in range(rng.randint(0, 3))
    )
    return shape, random_layout(rng, mesh, shape), random_layout(rng, mesh, shape)


def travel(seed):
    shape, source, target = random_case(seed)
    generator = torch.Generator().manual_seed(seed)
    whole = torch.randn(shape, dtype=torch.float64, generator=generator)
    places = range(source.mesh.size)
    shards = shard_tensor(whole, source, places, generator)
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
