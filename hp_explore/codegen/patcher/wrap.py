"""The wrapped form: the original forward, between reshards of its arguments and results."""

import inspect
from collections.abc import Callable, Iterator, Sequence

from hp_explore.codegen.emit.expressions import Refer, commented, unused
from hp_explore.codegen.emit.listing import Line
from hp_explore.codegen.emit.reshard_calls import layouts_note, resharded
from hp_explore.codegen.modules.containers import Path, values_in
from hp_explore.codegen.modules.reshard_trees import ReshardTrees
from hp_explore.codegen.modules.signature import signature_of
from hp_explore.codegen.patcher.splice import ReshardWriter
from hp_explore.codegen.printer.function import header
from hp_explore.inference.steps import Reshard, ShardedValue


class BodyWrapper:
    """Sorts a call's reshards into those before its body, after it, and inside it."""

    def __init__(self, trees: ReshardTrees) -> None:
        call = self.module_call = trees.module_call
        self.signature = signature_of(call)
        self.entering = [
            (name, path, reshard)
            for name, given in self.signature.given.items()
            for path, value in values_in(given)
            for reshard in trees.shared(call.arguments[value])
        ]
        early = {reshard for *_, reshard in self.entering}
        self.leaving = [
            (path, reshard)
            for path, value in values_in(call.result)
            for reshard in trees.chain(call.results[value])
            if reshard not in early and not any(trees.all_users(reshard.target))
        ]
        outer = early | {reshard for _, reshard in self.leaving}
        self.inner = [reshard for reshard in trees.reshards if reshard not in outer]

    def inside(self, local: ShardedValue) -> ShardedValue:
        """An argument as the body gets it, or a result as the body gives it."""
        for *_, reshard in self.entering:
            local = reshard.target if reshard.source is local else local
        for _, reshard in reversed(self.leaving):
            local = reshard.source if reshard.target is local else local
        return local

    def lines(
        self,
        body: Callable[[str], str],
        to_text: ReshardWriter,
        refer: Refer,
        notes: Sequence[str] = (),
    ) -> list[Line]:
        """The wrapping forward. `body` maps the module's variable to the function to call."""
        call, names = self.module_call, [each.name for each in self.signature.parameters]
        owner, result = unused("self", names), unused("result", names)
        first = [owner] if call.module is not None else []

        def resharding(
            name: str, path: Path, reshard: Reshard, last: bool = False
        ) -> Iterator[Line]:
            text = (
                f"    {'return' if last else f'{name} ='} {resharded(to_text(reshard), name, path)}"
            )
            texts = commented(text, layouts_note(reshard))
            return (Line(each, "added", (), (reshard,)) for each in texts)

        lines = header("forward", self.signature.text(refer, *first))
        lines += [line for each in self.entering for line in resharding(*each)]
        lines += [Line(f"    {note}") for note in notes]
        inner = f"{body(owner)}({', '.join([*first, *self._passed()])})"
        texts = commented(f"    {f'{result} =' if self.leaving else 'return'} {inner}", "")
        lines += [Line(text, calls=tuple(call.region.nodes)) for text in texts]
        for count, (path, reshard) in enumerate(self.leaving, 1):
            lines += resharding(result, path, reshard, last=count == len(self.leaving))
        return lines

    def _passed(self) -> Iterator[str]:
        """The arguments, each by position or by name as it was traced."""
        stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
        for parameter in self.signature.parameters:
            name = parameter.name
            if parameter.kind in stars:
                yield stars[parameter.kind] + name
            elif name in self.signature.given:
                yield f"{name}={name}" if name in self.module_call.region.kwargs else name
