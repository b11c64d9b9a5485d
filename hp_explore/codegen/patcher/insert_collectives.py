"""Where in a forward's source each move goes: where its value is made, or where it is used."""

import ast
import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from hp_explore.codegen.emit.expressions import identifier, unused
from hp_explore.codegen.emit.reshard_calls import reshard_text
from hp_explore.codegen.modules.containers import Path
from hp_explore.codegen.modules.module_call import ModuleCall, traced_value
from hp_explore.codegen.modules.reshard_trees import ReshardTrees
from hp_explore.codegen.patcher.splice import RETURN, Edit, Insert, Replace, Wrap, has_own_lines
from hp_explore.codegen.patcher.value_map import SeenValue, ValueMap, operands_of
from hp_explore.codegen.validate.on_shards import Rejected
from hp_explore.graph.program import Call, Region
from hp_explore.graph.wording import value_words
from hp_explore.inference.steps import Compute, Reshard, ShardedValue

_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.Expr)
_CONDITIONAL = (ast.Lambda, ast.IfExp, ast.BoolOp, ast.ListComp, ast.GeneratorExp, ast.DictComp)
_SUFFIXES = {"all_gather": "whole", "all_reduce": "total", "sum_gradient": "shared"}


class OperandSite(NamedTuple):
    """An expression that gives a call its operand."""

    node: ast.AST
    path: Path


class CollectiveInserter:
    def __init__(self, flow: ReshardTrees, seen: ValueMap, taken: set[str], early: bool) -> None:
        """`early` moves a value as soon as it is made, where all its users want that."""
        self.flow, self.seen, self.taken, self.method = flow, seen, set(taken), seen.method
        self._done: set[Reshard] = set()
        self._edits: dict[object, Edit] = {}
        self._variables: dict[object, str] = {}
        for base in flow.bases if early else ():
            self._at_birth(base)
        self._at_uses()

    @property
    def edits(self) -> list[Edit]:
        return list(self._edits.values())

    def _add(self, edit: Wrap | Insert, depth: int) -> None:
        """In a loop, one edit stands for a move in each round."""
        move = self.flow.frame.items[edit.moves[0]]
        assert isinstance(move, Reshard)
        target = getattr(edit, "target", "")
        key = type(edit), edit.node, edit.path, target, depth, reshard_text(move)
        if isinstance(known := self._edits.get(key), Wrap | Insert):
            edit = dataclasses.replace(edit, moves=known.moves + edit.moves)
        self._edits[key] = edit

    def _time(self, user: Compute | ModuleCall | None) -> int:
        return len(self.seen.nodes) if user is None else self.seen.times.get(_call_of(user), -1)

    def _at_birth(self, base: ShardedValue) -> None:
        trunk, maker = self.flow.trunk(base), self.flow.makers.get(base)
        if not trunk or (maker is None and base not in self.flow.frame.arguments.values()):
            return
        users = self.flow.users_behind(base)
        born = self._time(maker) + 1 if maker else 0
        needed = min(map(self._time, users), default=len(self.seen.nodes))
        found = [each for each in self.seen.of[traced_value(base)] if born <= each.time <= needed]
        if all(user is None for user in users):  # Digging in a result is the wrapper's job.
            found = [each for each in found if not each.path]
        named = [each for each in found if each.variable and self._anchor(each)]
        where = next(iter(named or [each for each in found if maker and not each.variable]), None)
        if where is not None:
            indices = [self.flow.index[move] for move in trunk]
            for depth, edit in enumerate(self._changing(where, indices)):
                self._add(edit, depth)
            self._done.update(trunk)

    def _changing(self, where: SeenValue, moves: list[int]) -> list[Wrap | Insert]:
        """Edits after which all that reads this variable or expression gets it moved."""
        name, path = where.variable, where.path
        if name and (anchor := self._anchor(where)):
            return [Insert(anchor, anchor is where.node, name, name, path, (i,)) for i in moves]
        statement = self.method.parents[where.node]
        has_room = isinstance(statement, ast.Return) and has_own_lines(statement, self.method)
        if path or not has_room:
            return [Wrap(where.node, path, (index,)) for index in moves]
        name, last = unused("out", self.taken), self.method.statement_of(where.node)
        targets = zip([*[name] * len(moves[1:]), RETURN], moves, strict=True)
        return [Insert(last, True, target, name, (), (index,)) for target, index in targets]

    def _anchor(self, where: SeenValue) -> ast.stmt | None:
        """The statement beside which a line can change the variable."""
        node = self.method.first_statement if where.node is self.method.node else where.node
        return node if isinstance(node, ast.stmt) and has_own_lines(node, self.method) else None

    def _at_uses(self) -> None:
        chains: dict[tuple[OperandSite, tuple[Reshard, ...]], None] = {}
        for user, local, occurrence in self.flow.uses:
            if chain := tuple(move for move in self.flow.chain(local) if move not in self._done):
                chains |= {(site, chain): None for site in self._sites(user, local, occurrence)}
        sites: dict[Reshard, list[OperandSite]] = defaultdict(list)
        for site, chain in chains:
            for move in chain:
                sites[move].append(site)
        names: dict[Reshard, str] = {}
        for site, chain in chains:
            name = ""
            for depth, move in enumerate(chain):
                is_shared = len(sites[move]) > 1
                if move in names:
                    name = names[move]
                elif not site.path and self._can_hoist(site):
                    name = names[move] = self._hoist(site, move, name, depth)
                elif is_shared:
                    raise Rejected(f"no line fits the move of {move.source.value.name}")
                else:
                    self._add(Wrap(*site, (self.flow.index[move],)), depth)
            if name and site.path:
                raise Rejected(f"{chain[0].source.value.name} is shared from inside a container")
            if name and name != getattr(site.node, "id", ""):
                self._edits[site] = Replace(site.node, name, is_change=True)

    def _sites(
        self, user: Compute | ModuleCall | None, local: ShardedValue, occurrence: int
    ) -> Iterator[OperandSite]:
        """Where the user is given the value. A value given twice may be wanted in two layouts."""
        time = self._time(user)
        found = [each for each in self.seen.of[traced_value(local)] if each.time <= time]
        if user is None:
            returned = {node for statement in self.method.returns for node in ast.walk(statement)}
            sites = [OperandSite(x.node, ()) for x in found if x.node in returned and not x.path]
            del sites[:-1]
        else:
            operands = list(operands_of(self.seen.node_of(_call_of(user))))
            given = (x for x in found if x.node in operands and not x.variable)
            held = {OperandSite(x.node, x.path) for x in given}
            sites = sorted(held, key=lambda site: (operands.index(site.node), str(site.path)))  # type: ignore[arg-type]
            alike = {operand for operand in user.reads if operand.value is local.value}
            if isinstance(user, Compute) and len(alike) > 1:
                sites = sites[occurrence : occurrence + 1]
        if not sites:
            raise Rejected(f"{value_words(local.value)} must be resharded outside its own lines")
        yield from sites

    def _can_hoist(self, site: OperandSite) -> bool:
        """Whether the expression may be evaluated on a line before its statement."""
        node = part = site.node
        while isinstance(part, ast.Attribute):
            part = part.value
        while not isinstance(node, ast.stmt):
            if isinstance(node := self.method.parents[node], _CONDITIONAL):
                return False
        is_pure = isinstance(part, ast.Name) and site.node.lineno == site.node.end_lineno  # type: ignore[attr-defined]
        return is_pure and isinstance(node, _SIMPLE) and has_own_lines(node, self.method)

    def _hoist(self, site: OperandSite, move: Reshard, operand: str, depth: int) -> str:
        operand = operand or ast.unparse(site.node)
        wrapping = reshard_text(move)
        assert wrapping is not None
        key = (site, depth, wrapping)
        if key not in self._variables:
            name = identifier(operand.rpartition(".")[2])
            if name != operand or self.flow.trunk(move.source)[:1] != [move]:
                suffix = _SUFFIXES.get(wrapping.function, "moved")
                name = unused(f"{name}_{suffix}" if name in self.taken else name, self.taken)
            self.taken.add(name)
            self._variables[key] = name
        name, statement = self._variables[key], self.method.statement_of(site.node)
        self._add(Insert(statement, False, name, operand, (), (self.flow.index[move],)), depth)
        return name


def _call_of(user: Compute | ModuleCall) -> Call | Region:
    return user.region if isinstance(user, ModuleCall) else user.call
