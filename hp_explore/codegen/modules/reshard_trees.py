"""The reshards of one module call, as a tree for each value that it is given or computes."""

from collections import defaultdict
from typing import NamedTuple

from hp_explore.codegen.emit.reshard_calls import reshard_text
from hp_explore.codegen.modules.module_call import ModuleCall, needed_items
from hp_explore.inference.steps import Compute, Reshard, ShardedValue


class ValueUse(NamedTuple):
    user: Compute | ModuleCall | None  # None for the module's result.
    local: ShardedValue
    occurrence: int  # How often the user has read the same value before.


class ReshardTrees:
    """Links each reshard to its source and readers. Reshards that need no code are skipped."""

    def __init__(self, call: ModuleCall) -> None:
        self.module_call, self.items = call, needed_items(call.items, call.kept)
        self.index = {item: index for index, item in enumerate(call.items)}
        self.makers: dict[ShardedValue, Compute | ModuleCall] = {}
        self.reshards: list[Reshard] = []
        self.uses: list[ValueUse] = []
        self._same: dict[ShardedValue, ShardedValue] = {}
        self._into: dict[ShardedValue, Reshard] = {}
        self._readers: dict[ShardedValue, list[Reshard | ValueUse]] = defaultdict(list)
        for item in self.items:
            if isinstance(item, Compute | ModuleCall):
                self._read(item, list(item.reads))
                self.makers.update(dict.fromkeys(item.makes, item))
            elif isinstance(item, Reshard) and reshard_text(item):
                self.reshards.append(item)
                self._into[item.target] = item
                self._readers[self._resolved(item.source)].append(item)
            elif isinstance(item, Reshard):
                self._same[item.target] = self._resolved(item.source)
        self._read(None, list(call.results.values()))

    def _resolved(self, local: ShardedValue) -> ShardedValue:
        return self._same.get(local, local)

    def _read(self, user: Compute | ModuleCall | None, locals_: list[ShardedValue]) -> None:
        for index, local in enumerate(locals_):
            use = ValueUse(
                user, local, sum(other.value is local.value for other in locals_[:index])
            )
            self.uses.append(use)
            self._readers[self._resolved(local)].append(use)

    @property
    def roots(self) -> list[ShardedValue]:
        """The values that are resharded, and are not themselves the result of a reshard."""
        sources = (self._resolved(reshard.source) for reshard in self.reshards)
        return list(dict.fromkeys(local for local in sources if local not in self._into))

    def chain(self, local: ShardedValue) -> list[Reshard]:
        """The reshards that lead to `local`, in order."""
        reshard = self._into.get(self._resolved(local))
        return [*self.chain(reshard.source), reshard] if reshard else []

    def shared(self, local: ShardedValue) -> list[Reshard]:
        """The reshards that all users of `local` share."""
        readers = self._readers[self._resolved(local)]
        if len(readers) == 1 and isinstance(readers[0], Reshard):
            return [readers[0], *self.shared(readers[0].target)]
        return []

    def all_users(self, local: ShardedValue) -> list[Compute | ModuleCall | None]:
        """The users of `local`, directly or through reshards."""
        users = []
        for reader in self._readers[self._resolved(local)]:
            users += self.all_users(reader.target) if isinstance(reader, Reshard) else [reader.user]
        return users
