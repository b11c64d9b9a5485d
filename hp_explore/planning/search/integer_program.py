"""The integer program: one option for each node, and a flow between options along each edge."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from hp_explore.graph.gc_pause import collector_paused
from hp_explore.planning.search.options import NodeOptions, Option
from hp_explore.planning.search.problem import LayoutPair, SearchProblem
from hp_explore.planning.search.reshards import Reshards
from hp_explore.planning.search.search_graph import Edge, Port, SearchNode

Vector = NDArray[np.float64]
Entry = tuple[int, float]  # A column and its coefficient.


class Constraints:
    """Linear constraints, gathered one at a time."""

    def __init__(self) -> None:
        self.bounds: list[float] = []
        self._terms: list[Entry] = []
        self._ends = [0]

    def add(self, terms: Iterable[Entry], bound: float = 0) -> None:
        self._terms += terms
        self._ends.append(len(self._terms))
        self.bounds.append(bound)

    def matrix(self, columns: int) -> csr_array:
        terms = np.array(self._terms, dtype=float).reshape(-1, 2)
        shape = (len(self.bounds), columns)
        return csr_array((terms[:, 1], terms[:, 0].astype(np.int32), self._ends), shape=shape)


@dataclass(frozen=True, eq=False)
class Solution:
    chosen: dict[SearchNode, Option]
    columns: tuple[int, ...]  # Those of the chosen options.
    seconds: float
    memory: float
    bound: float  # No solution takes fewer seconds.


class IntegerProgram:
    """The variables and constraints. Each variable lies in [0, 1], and has seconds and bytes."""

    @collector_paused()
    def __init__(self, problem: SearchProblem, check_cancelled: Callable[[], None]) -> None:
        self.problem, self.options = problem, NodeOptions(problem)
        self.equal, self.at_most = Constraints(), Constraints()
        self.columns: dict[SearchNode, range] = {}
        self._seconds: list[float] = []
        self._memory: list[float] = []
        self._peaks: dict[str, list[list[Entry]]] = defaultdict(list)
        for node, options in self.options.items():
            self._add_node(node, options)
        self.decisions = len(self._seconds)  # The first columns, and the only integer ones.
        reshards = Reshards(problem, self.options)
        for edge in problem.graph.edges:
            check_cancelled()
            self._add_edge(edge, reshards)
        self.first_peak = len(self._seconds)  # The last columns, which may stay fractional.
        for groups in self._peaks.values():
            self._add_peak(groups)
        self.seconds: Vector = np.array(self._seconds)
        self.memory: Vector = np.array(self._memory)

    def _column(self, seconds: float = 0, memory: float = 0) -> int:
        self._seconds.append(seconds)
        self._memory.append(memory)
        return len(self._seconds) - 1

    def _add_node(self, node: SearchNode, options: list[Option]) -> None:
        columns = [self._column(option.seconds, option.memory) for option in options]
        self.columns[node] = range(columns[0], columns[-1] + 1)
        self.equal.add(((column, 1) for column in columns), 1)
        for peak in ("temporary", "gathered_weight"):
            sizes = [getattr(option, peak) for option in options]
            self._peaks[peak].append(list(zip(columns, sizes, strict=True)))

    def _add_edge(self, edge: Edge, reshards: Reshards) -> None:
        # For each reshard and each reader: the columns under which that reader needs it.
        needing: dict[tuple[object, ...], dict[Port, list[int]]] = defaultdict(dict)
        for port in edge.readers:
            allowed = list(reshards.transitions(edge, port))
            columns = [self._column() for _ in allowed]
            leaving: dict[LayoutPair, list[Entry]] = defaultdict(list)
            arriving: dict[LayoutPair, list[Entry]] = defaultdict(list)
            for column, (offer, use, forward, backward, _) in zip(columns, allowed, strict=True):
                leaving[offer].append((column, 1))
                arriving[use].append((column, 1))
                if len(edge.readers) == 1:
                    self._seconds[column] = forward + backward
                    continue
                if forward:
                    key = (forward, "forward", offer.layout, use.layout)
                    needing[key].setdefault(port, []).append(column)
                if backward:
                    needing[backward, offer, use.grad].setdefault(port, []).append(column)
            for node, side, at, balances in (
                (edge.origin.node, "offers", edge.origin.position, leaving),
                (port.node, "uses", port.position, arriving),
            ):
                for column, option in zip(self.columns[node], self.options[node], strict=True):
                    balances[getattr(option, side)[at]].append((column, -1))
                for terms in balances.values():
                    self.equal.add(terms)
            sizes = (transition.gathered_weight for transition in allowed)
            self._peaks["gathered_weight"].append(list(zip(columns, sizes, strict=True)))
        for (seconds, *_), readers in needing.items():
            self._charge_once(seconds, list(readers.values()))  # type: ignore[arg-type]

    def _charge_once(self, seconds: float, readers: list[list[int]]) -> None:
        if len(readers) == 1:
            for column in readers[0]:
                self._seconds[column] += seconds
            return
        shared = self._column(seconds)
        for columns in readers:
            self.at_most.add([(shared, -1), *((column, 1) for column in columns)])

    def _add_peak(self, groups: list[list[Entry]]) -> None:
        """Add a variable that bounds the largest temporary allocation among the groups."""
        largest = max((size for group in groups for _, size in group), default=0)
        if not largest:
            return
        peak = self._column(memory=largest)
        floor = max(min((size for _, size in group), default=0) for group in groups)
        for group in groups:
            if any(size and size >= floor for _, size in group):
                self.at_most.add([(peak, -1), *((at, n / largest) for at, n in group if n)])

    def solution(self, values: Vector, bound: float) -> Solution:
        columns = [at[int(values[at.start : at.stop].argmax())] for at in self.columns.values()]
        chosen = {
            node: self.options[node][column - at.start]
            for (node, at), column in zip(self.columns.items(), columns, strict=True)
        }
        seconds, memory = float(values @ self.seconds), float(values @ self.memory)
        return Solution(chosen, tuple(columns), seconds, memory, bound)
