"""Form 3: the original body kept whole, with moves of its arguments and results around it."""

import inspect
from collections.abc import Callable, Iterator, Sequence

from hp_explore.codegen.emit.expressions import Refer, commented, unused
from hp_explore.codegen.emit.listing import Line
from hp_explore.codegen.emit.reshard_calls import layouts_note, moved
from hp_explore.codegen.modules.containers import Path, values_in
from hp_explore.codegen.modules.reshard_trees import ReshardTrees
from hp_explore.codegen.modules.signature import signature_of
from hp_explore.codegen.patcher.splice import Spell
from hp_explore.codegen.printer.function import header
from hp_explore.inference.steps import Reshard, ShardedValue


class Boundary:
    """The moves of a frame that can stand outside its body."""

    def __init__(self, flow: ReshardTrees) -> None:
        frame = self.frame = flow.frame
        self.signature = signature_of(frame)
        self.entering = [
            (name, path, move)
            for name, given in self.signature.given.items()
            for path, value in values_in(given)
            for move in flow.trunk(frame.arguments[value])
        ]
        early = {move for *_, move in self.entering}
        self.leaving = [
            (path, move)
            for path, value in values_in(frame.result)
            for move in flow.chain(frame.results[value])
            if move not in early and not any(flow.users_behind(move.target))
        ]
        outer = early | {move for _, move in self.leaving}
        self.inner = [move for move in flow.moves if move not in outer]

    def inside(self, local: ShardedValue) -> ShardedValue:
        """An argument as the body gets it, or a result as the body gives it."""
        for *_, move in self.entering:
            local = move.target if move.source is local else local
        for _, move in reversed(self.leaving):
            local = move.source if move.target is local else local
        return local

    def lines(
        self, body: Callable[[str], str], spell: Spell, refer: Refer, notes: Sequence[str] = ()
    ) -> list[Line]:
        """`body` gives the function to call, from the name that the module goes by."""
        frame, names = self.frame, [each.name for each in self.signature.parameters]
        owner, result = unused("self", names), unused("result", names)
        first = [owner] if frame.module is not None else []

        def moving(name: str, path: Path, move: Reshard, last: bool = False) -> Iterator[Line]:
            text = f"    {'return' if last else f'{name} ='} {moved(spell(move), name, path)}"
            texts = commented(text, layouts_note(move))
            return (Line(each, "added", (), (move,)) for each in texts)

        lines = header("forward", self.signature.text(refer, *first))
        lines += [line for each in self.entering for line in moving(*each)]
        lines += [Line(f"    {note}") for note in notes]
        call = f"{body(owner)}({', '.join([*first, *self._passed()])})"
        texts = commented(f"    {f'{result} =' if self.leaving else 'return'} {call}", "")
        lines += [Line(text, calls=tuple(frame.region.nodes)) for text in texts]
        for count, (path, move) in enumerate(self.leaving, 1):
            lines += moving(result, path, move, last=count == len(self.leaving))
        return lines

    def _passed(self) -> Iterator[str]:
        """The arguments, each by position or by name as it was traced."""
        stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
        for parameter in self.signature.parameters:
            name = parameter.name
            if parameter.kind in stars:
                yield stars[parameter.kind] + name
            elif name in self.signature.given:
                yield f"{name}={name}" if name in self.frame.region.kwargs else name
