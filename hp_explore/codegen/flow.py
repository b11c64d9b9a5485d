"""The moves of one frame as trees, each growing from a value as it is made or given."""

from collections import defaultdict
from typing import NamedTuple

from hp_explore.codegen.frames import Frame, made_by, needed_items, uses
from hp_explore.codegen.moves import spell_move
from hp_explore.inference.steps import Compute, Local, Move


class Use(NamedTuple):
    user: Compute | Frame | None  # None for the frame's result.
    local: Local
    occurrence: int  # How often the user has read the same value before.


class Flow:
    """Moves that need no code are passed over."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.items = frame, needed_items(frame.items, frame.kept)
        self.index = {item: index for index, item in enumerate(frame.items)}
        self.makers: dict[Local, Compute | Frame] = {}
        self.moves: list[Move] = []
        self.uses: list[Use] = []
        self._same: dict[Local, Local] = {}
        self._into: dict[Local, Move] = {}
        self._readers: dict[Local, list[Move | Use]] = defaultdict(list)
        for item in self.items:
            if isinstance(item, Compute | Frame):
                self._read(item, list(uses(item)))
                self.makers.update(dict.fromkeys(made_by(item), item))
            elif isinstance(item, Move) and spell_move(item):
                self.moves.append(item)
                self._into[item.target] = item
                self._readers[self._resolved(item.source)].append(item)
            elif isinstance(item, Move):
                self._same[item.target] = self._resolved(item.source)
        self._read(None, list(frame.results.values()))

    def _resolved(self, local: Local) -> Local:
        return self._same.get(local, local)

    def _read(self, user: Compute | Frame | None, locals_: list[Local]) -> None:
        for index, local in enumerate(locals_):
            use = Use(user, local, sum(other.value is local.value for other in locals_[:index]))
            self.uses.append(use)
            self._readers[self._resolved(local)].append(use)

    @property
    def bases(self) -> list[Local]:
        sources = (self._resolved(move.source) for move in self.moves)
        return list(dict.fromkeys(local for local in sources if local not in self._into))

    def chain(self, local: Local) -> list[Move]:
        """The moves that lead to `local`, in order."""
        move = self._into.get(self._resolved(local))
        return [*self.chain(move.source), move] if move else []

    def trunk(self, local: Local) -> list[Move]:
        """The moves that every user of `local` is behind."""
        readers = self._readers[self._resolved(local)]
        if len(readers) == 1 and isinstance(readers[0], Move):
            return [readers[0], *self.trunk(readers[0].target)]
        return []

    def users_behind(self, local: Local) -> list[Compute | Frame | None]:
        return [
            user
            for reader in self._readers[self._resolved(local)]
            for user in (
                self.users_behind(reader.target) if isinstance(reader, Move) else [reader.user]
            )
        ]
