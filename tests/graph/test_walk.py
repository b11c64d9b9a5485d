"""The walkers: their orders, their filters, their depth, and cycles."""

import itertools

import pytest
import torch
from torch import nn

import hp_explore as hp
from hp_explore.graph import walk
from hp_explore.graph.program import Call, Region

DIAMOND = {"a": "bc", "b": "d", "c": "d", "d": "e", "e": ""}
WALKERS = [walk.preorder, walk.postorder, walk.breadth_first, walk.topological]


def labels(nodes):
    return [node.op.name if isinstance(node, Call) else f"<{node.name}>" for node in nodes]


@pytest.fixture(scope="module")
def program():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(2, 2), nn.Tanh())

        def forward(self, x):
            y, unused = self.body(x), x.exp()
            return torch.cond(x.sum() > 0, lambda: y.sin(), lambda: x.cos()), unused

    return hp.trace(Model(), torch.ones(2))


@pytest.mark.parametrize(
    ("walker", "order"), list(zip(WALKERS, ["abdec", "edbca", "abcde", "acbde"], strict=True))
)
def test_each_node_comes_once_and_a_filter_hides_without_cutting_off(walker, order):
    assert "".join(walker("a", DIAMOND.get)) == order
    assert "".join(walker("a", DIAMOND.get, keep=lambda node: node in "ae")) in ("ae", "ea")


def test_walking_into_regions_meets_modules_and_bodies(program):
    assert labels(walk.preorder(program.root.nodes, walk.children)) == [
        *("<body>", "<body.0>", "linear", "<body.1>", "tanh"),
        *("exp", "sum", "gt", "cond", "sin", "cos"),
    ]
    assert labels(
        walk.breadth_first([program.root], walk.children, lambda n: type(n) is Region)
    ) == [*("<>", "<body>", "<body.0>", "<body.1>")]


def test_data_flow_includes_what_a_body_closes_over(program):
    assert labels(walk.ancestors([program.outputs["0"]])) == ["sum", "gt", "linear", "tanh", "cond"]
    downstream = walk.topological(program.calls[:1], walk.consumers(program))
    assert labels(downstream) == ["linear", "tanh", "cond"]


def test_a_chain_of_100_000_calls_is_traced_and_walked():
    def chain(x):
        for _ in range(100_000):
            x = x.neg()
        return x

    program = hp.trace(chain, torch.empty(2, device="meta"))
    last, backwards = program.calls[-1:], program.calls[::-1]
    assert list(walk.postorder(last, walk.producers)) == program.calls
    for walker in (walk.preorder, walk.breadth_first, walk.topological):
        assert list(walker(last, walk.producers)) == backwards


def test_regions_nested_100_000_deep_are_walked():
    regions = [Region(str(depth), None) for depth in range(100_000)]
    for outer, inner in itertools.pairwise(regions):
        outer.nodes.append(inner)
    assert list(walk.regions_in(regions[0])) == regions


@pytest.mark.parametrize("walker", WALKERS)
def test_a_cycle_is_reported_with_its_nodes(walker):
    with pytest.raises(walk.CycleError, match="cycle: 'b' -> 'd' -> 'e' -> 'b'") as caught:
        list(walker("a", (DIAMOND | {"e": "b"}).get))
    assert caught.value.cycle == ["b", "d", "e"]


def test_a_long_cycle_gives_a_short_message():
    with pytest.raises(hp.TraceError, match=r"7 -> \(99992 more\) -> 0$"):
        list(walk.topological([0], lambda n: [(n + 1) % 100_000]))
