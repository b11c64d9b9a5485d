"""Places each reshard in a forward's source: where its value is defined, or where it is used."""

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
from hp_explore.codegen.patcher.value_map import ValueMap, ValueSite, operands_of
from hp_explore.codegen.validate.on_shards import Rejected
from hp_explore.graph.program import Call, Region
from hp_explore.graph.wording import value_words
from hp_explore.inference.steps import Compute, Reshard, ShardedValue

_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.Expr)
_CONDITIONAL = (ast.Lambda, ast.IfExp, ast.BoolOp, ast.ListComp, ast.GeneratorExp, ast.DictComp)
_SUFFIXES = {"all_gather": "gathered", "all_reduce": "total", "sum_gradient": "shared"}


class OperandSite(NamedTuple):
    """An expression that gives a call its operand."""

    node: ast.AST
    path: Path


class CollectiveInserter:
    """Finds the edits for a call's reshards. If `early`, shared ones follow the definition."""

    def __init__(self, trees: ReshardTrees, values: ValueMap, taken: set[str], early: bool) -> None:
        self.trees, self.values, self.taken, self.method = trees, values, set(taken), values.method
        self._done: set[Reshard] = set()
        self._edits: dict[object, Edit] = {}
        self._variables: dict[object, str] = {}
        for root in trees.roots if early else ():
            self._at_definition(root)
        self._at_uses()

    @property
    def edits(self) -> list[Edit]:
        return list(self._edits.values())

    def _add(self, edit: Wrap | Insert, depth: int) -> None:
        """Adds an edit. In a loop, one edit makes a reshard of each iteration."""
        reshard = self.trees.module_call.items[edit.reshards[0]]
        assert isinstance(reshard, Reshard)
        target = getattr(edit, "target", "")
        key = type(edit), edit.node, edit.path, target, depth, reshard_text(reshard)
        if isinstance(known := self._edits.get(key), Wrap | Insert):
            edit = dataclasses.replace(edit, reshards=known.reshards + edit.reshards)
        self._edits[key] = edit

    def _time(self, user: Compute | ModuleCall | None) -> int:
        return len(self.values.nodes) if user is None else self.values.times.get(_call_of(user), -1)

    def _at_definition(self, root: ShardedValue) -> None:
        shared, maker = self.trees.shared(root), self.trees.makers.get(root)
        if not shared or (maker is None and root not in self.trees.module_call.arguments.values()):
            return
        users = self.trees.all_users(root)
        defined = self._time(maker) + 1 if maker else 0
        needed = min(map(self._time, users), default=len(self.values.nodes))
        found = [x for x in self.values.of[traced_value(root)] if defined <= x.time <= needed]
        if all(user is None for user in users):  # The wrapped form reshards parts of a result.
            found = [each for each in found if not each.path]
        named = [each for each in found if each.variable and self._anchor(each)]
        where = next(iter(named or [each for each in found if maker and not each.variable]), None)
        if where is not None:
            indices = [self.trees.index[reshard] for reshard in shared]
            for depth, edit in enumerate(self._changing(where, indices)):
                self._add(edit, depth)
            self._done.update(shared)

    def _changing(self, where: ValueSite, reshards: list[int]) -> list[Wrap | Insert]:
        """The edits that reshard a variable or expression for all its readers."""
        name, path = where.variable, where.path
        if name and (anchor := self._anchor(where)):
            return [Insert(anchor, anchor is where.node, name, name, path, (i,)) for i in reshards]
        statement = self.method.parents[where.node]
        has_room = isinstance(statement, ast.Return) and has_own_lines(statement, self.method)
        if path or not has_room:
            return [Wrap(where.node, path, (index,)) for index in reshards]
        name, last = unused("out", self.taken), self.method.statement_of(where.node)
        targets = zip([*[name] * len(reshards[1:]), RETURN], reshards, strict=True)
        return [Insert(last, True, target, name, (), (index,)) for target, index in targets]

    def _anchor(self, where: ValueSite) -> ast.stmt | None:
        """The statement beside which a new line can reassign the variable."""
        node = self.method.first_statement if where.node is self.method.node else where.node
        return node if isinstance(node, ast.stmt) and has_own_lines(node, self.method) else None

    def _at_uses(self) -> None:
        chains: dict[tuple[OperandSite, tuple[Reshard, ...]], None] = {}
        for user, local, occurrence in self.trees.uses:
            if chain := tuple(each for each in self.trees.chain(local) if each not in self._done):
                chains |= {(site, chain): None for site in self._sites(user, local, occurrence)}
        sites: dict[Reshard, list[OperandSite]] = defaultdict(list)
        for site, chain in chains:
            for reshard in chain:
                sites[reshard].append(site)
        names: dict[Reshard, str] = {}
        for site, chain in chains:
            name = ""
            for depth, reshard in enumerate(chain):
                is_shared = len(sites[reshard]) > 1
                if reshard in names:
                    name = names[reshard]
                elif not site.path and self._can_hoist(site):
                    name = names[reshard] = self._hoist(site, reshard, name, depth)
                elif is_shared:
                    raise Rejected(f"no line can reshard {value_words(reshard.source.value)}")
                else:
                    self._add(Wrap(*site, (self.trees.index[reshard],)), depth)
            if name and site.path:
                raise Rejected(f"{value_words(chain[0].source.value)} is shared in a container")
            if name and name != getattr(site.node, "id", ""):
                self._edits[site] = Replace(site.node, name, is_change=True)

    def _sites(
        self, user: Compute | ModuleCall | None, local: ShardedValue, occurrence: int
    ) -> Iterator[OperandSite]:
        """The expressions that pass `local` to `user`. Each may need its own layout."""
        time = self._time(user)
        found = [each for each in self.values.of[traced_value(local)] if each.time <= time]
        if user is None:
            returned = {node for statement in self.method.returns for node in ast.walk(statement)}
            sites = [OperandSite(x.node, ()) for x in found if x.node in returned and not x.path]
            del sites[:-1]
        else:
            operands = list(operands_of(self.values.node_of(_call_of(user))))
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

    def _hoist(self, site: OperandSite, reshard: Reshard, operand: str, depth: int) -> str:
        operand = operand or ast.unparse(site.node)
        wrapping = reshard_text(reshard)
        assert wrapping is not None
        key = (site, depth, wrapping)
        if key not in self._variables:
            name = identifier(operand.rpartition(".")[2])
            if name != operand or self.trees.shared(reshard.source)[:1] != [reshard]:
                suffix = _SUFFIXES.get(wrapping.function, "resharded")
                name = unused(f"{name}_{suffix}" if name in self.taken else name, self.taken)
            self.taken.add(name)
            self._variables[key] = name
        name, statement = self._variables[key], self.method.statement_of(site.node)
        self._add(Insert(statement, False, name, operand, (), (self.trees.index[reshard],)), depth)
        return name


def _call_of(user: Compute | ModuleCall) -> Call | Region:
    return user.region if isinstance(user, ModuleCall) else user.call
