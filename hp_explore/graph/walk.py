"""Walkers over a program. All are iterative, so depth is no limit.

The four general ones take start nodes and a function that gives a node's neighbours: `children`
goes into regions and bodies, `producers` goes against the data flow, and `consumers(program)`
goes with it. `keep` filters what is yielded, not what is visited.
"""

import collections
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from hp_explore.errors import TraceError
from hp_explore.graph.program import Body, Call, Program, Region, Value

N = TypeVar("N", bound=Hashable)
V = TypeVar("V", bound=Hashable)
Node = Call | Region


class CycleError(TraceError):
    """The nodes cannot be ordered. `cycle` lists them, each a neighbour of the one before."""

    def __init__(self, cycle: Sequence[object]) -> None:
        self.cycle = list(cycle)
        names = [_label(node) for node in (*cycle[:8], cycle[0])]
        if len(cycle) > 8:
            names.insert(8, f"({len(cycle) - 8} more)")
        super().__init__(f"the graph has a cycle: {' -> '.join(names)}")


def _label(node: object) -> str:
    if isinstance(node, Call):
        return node.results[0].name if node.results else node.op.name
    return node.name if isinstance(node, Region | Value) else repr(node)


def depth_first(
    starts: Iterable[N], neighbours: Callable[[N], Iterable[N]]
) -> Iterator[tuple[N, bool]]:
    """Each node twice: with True on entering it, and with False on leaving it."""
    finished: set[N] = set()
    path: dict[N, None] = {}
    stack = [iter(starts)]
    while stack:
        for node in stack[-1]:
            if node in path:
                nodes = list(path)
                raise CycleError(nodes[nodes.index(node) :])
            if node not in finished:
                path[node] = None
                yield node, True
                stack.append(iter(neighbours(node)))
                break
        else:
            stack.pop()
            if path:
                node, _ = path.popitem()
                finished.add(node)
                yield node, False


def preorder(
    starts: Iterable[N],
    neighbours: Callable[[N], Iterable[N]],
    keep: Callable[[N], bool] | None = None,
) -> Iterator[N]:
    """The nodes depth first, each before its neighbours."""
    nodes = (node for node, entering in depth_first(starts, neighbours) if entering)
    return filter(keep, nodes) if keep else nodes


def postorder(
    starts: Iterable[N],
    neighbours: Callable[[N], Iterable[N]],
    keep: Callable[[N], bool] | None = None,
) -> Iterator[N]:
    """The nodes depth first, each after its neighbours."""
    nodes = (node for node, entering in depth_first(starts, neighbours) if not entering)
    return filter(keep, nodes) if keep else nodes


def breadth_first(
    starts: Iterable[N],
    neighbours: Callable[[N], Iterable[N]],
    keep: Callable[[N], bool] | None = None,
) -> Iterator[N]:
    """The nodes, nearest first. A cycle is reported once every node has been visited."""
    queue = collections.deque(dict.fromkeys(starts))
    seen = set(queue)
    edges: dict[N, list[N]] = {}
    while queue:
        node = queue.popleft()
        if keep is None or keep(node):
            yield node
        edges[node] = list(neighbours(node))
        for neighbour in edges[node]:
            if neighbour not in seen:
                seen.add(neighbour)
                queue.append(neighbour)
    collections.deque(depth_first(edges, edges.__getitem__), maxlen=0)


def topological(
    starts: Iterable[N],
    neighbours: Callable[[N], Iterable[N]],
    keep: Callable[[N], bool] | None = None,
) -> Iterator[N]:
    """Each node before all that can be reached from it."""
    return reversed(list(postorder(starts, neighbours, keep)))


def children(node: Node) -> list[Node]:
    """What a region holds, or the bodies of a `cond` or `while_loop`."""
    if isinstance(node, Region):
        return node.nodes
    return [inner for body in node.bodies for inner in body.nodes]


def calls_in(scope: Region | Body, *, into_bodies: bool = False) -> Iterator[Call]:
    """The calls of a region or body and of the modules that it calls, in order."""

    def inside(node: Node) -> list[Node]:
        return children(node) if into_bodies or isinstance(node, Region) else []

    return (node for node in preorder(scope.nodes, inside) if isinstance(node, Call))


def is_leaf(region: Region) -> bool:
    """Whether `region` calls no other module."""
    return not any(isinstance(node, Region) for node in region.nodes)


def regions_in(region: Region) -> Iterator[Region]:
    """`region` and every module call inside it, outer ones first."""
    start: list[Node] = [region]
    return (node for node in preorder(start, children) if isinstance(node, Region))


def reads(call: Call) -> Sequence[Value]:
    """The operands of `call`, and the outer values that its bodies read."""
    if not call.bodies:
        return call.operands
    read = dict.fromkeys(call.operands)
    for body in call.bodies:
        inner = list(calls_in(body))
        own = {*body.arguments, *(value for each in inner for value in each.results)}
        used = [*(value for each in inner for value in reads(each)), *body.results]
        read.update(dict.fromkeys(value for value in used if value not in own))
    return list(read)


def producers(call: Call) -> list[Call]:
    """The calls whose results `call` reads."""
    return [value.producer for value in reads(call) if value.producer is not None]


def readers(program: Program) -> dict[Value, list[Call]]:
    """For each value that is read, the calls of `program.calls` that read it."""
    found: dict[Value, list[Call]] = {}
    for call in program.calls:
        for value in dict.fromkeys(reads(call)):
            found.setdefault(value, []).append(call)
    return found


def consumers(program: Program) -> Callable[[Call], list[Call]]:
    """A function that gives the calls that read a call's results."""
    found = readers(program)
    return lambda call: [reader for value in call.results for reader in found.get(value, ())]


def ancestors(values: Iterable[Value]) -> list[Call]:
    """The calls that `values` depend on, in an order in which they can run."""
    return list(postorder((v.producer for v in values if v.producer is not None), producers))


def freeing(
    nodes: Sequence[N], uses: Callable[[N], Iterable[V]], held: dict[V, Any], kept: Container[V]
) -> Iterator[N]:
    """Yield each node, and then drop from `held` what no later node uses, unless it is `kept`."""
    last = {value: index for index, node in enumerate(nodes) for value in uses(node)}
    for index, node in enumerate(nodes):
        yield node
        for value in uses(node):
            if last[value] == index and value not in kept:
                held.pop(value, None)
