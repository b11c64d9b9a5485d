"""The moves of one frame as trees, each growing from a value as it is made or given."""

from collections import defaultdict
from typing import NamedTuple

from hp_explore.codegen.emit.reshard_calls import reshard_text
from hp_explore.codegen.modules.module_call import ModuleCall, needed_items
from hp_explore.inference.steps import Compute, Reshard, ShardedValue


class Use(NamedTuple):
    user: Compute | ModuleCall | None  # None for the frame's result.
    local: ShardedValue
    occurrence: int  # How often the user has read the same value before.


class ReshardTrees:
    """Moves that need no code are passed over."""

    def __init__(self, frame: ModuleCall) -> None:
        self.frame, self.items = frame, needed_items(frame.items, frame.kept)
        self.index = {item: index for index, item in enumerate(frame.items)}
        self.makers: dict[ShardedValue, Compute | ModuleCall] = {}
        self.moves: list[Reshard] = []
        self.uses: list[Use] = []
        self._same: dict[ShardedValue, ShardedValue] = {}
        self._into: dict[ShardedValue, Reshard] = {}
        self._readers: dict[ShardedValue, list[Reshard | Use]] = defaultdict(list)
        for item in self.items:
            if isinstance(item, Compute | ModuleCall):
                self._read(item, list(item.reads))
                self.makers.update(dict.fromkeys(item.makes, item))
            elif isinstance(item, Reshard) and reshard_text(item):
                self.moves.append(item)
                self._into[item.target] = item
                self._readers[self._resolved(item.source)].append(item)
            elif isinstance(item, Reshard):
                self._same[item.target] = self._resolved(item.source)
        self._read(None, list(frame.results.values()))

    def _resolved(self, local: ShardedValue) -> ShardedValue:
        return self._same.get(local, local)

    def _read(self, user: Compute | ModuleCall | None, locals_: list[ShardedValue]) -> None:
        for index, local in enumerate(locals_):
            use = Use(user, local, sum(other.value is local.value for other in locals_[:index]))
            self.uses.append(use)
            self._readers[self._resolved(local)].append(use)

    @property
    def bases(self) -> list[ShardedValue]:
        sources = (self._resolved(move.source) for move in self.moves)
        return list(dict.fromkeys(local for local in sources if local not in self._into))

    def chain(self, local: ShardedValue) -> list[Reshard]:
        """The moves that lead to `local`, in order."""
        move = self._into.get(self._resolved(local))
        return [*self.chain(move.source), move] if move else []

    def trunk(self, local: ShardedValue) -> list[Reshard]:
        """The moves that every user of `local` is behind."""
        readers = self._readers[self._resolved(local)]
        if len(readers) == 1 and isinstance(readers[0], Reshard):
            return [readers[0], *self.trunk(readers[0].target)]
        return []

    def users_behind(self, local: ShardedValue) -> list[Compute | ModuleCall | None]:
        return [
            user
            for reader in self._readers[self._resolved(local)]
            for user in (
                self.users_behind(reader.target) if isinstance(reader, Reshard) else [reader.user]
            )
        ]
