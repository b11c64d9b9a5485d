"""Which code runs for each call of a module: the plainest form that is known to be right."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

from hp_explore.codegen.arguments import holds_tensors, is_plain, leaves
from hp_explore.codegen.frames import Frame, Item, Outline
from hp_explore.codegen.likeness import likeness
from hp_explore.codegen.listing import PRINTED, Rewrite
from hp_explore.codegen.namespace import Namespace
from hp_explore.codegen.printed import print_forward
from hp_explore.codegen.stages import print_stages
from hp_explore.graph.capture import is_operator
from hp_explore.graph.program import Value
from hp_explore.graph.torch_private import has_forward_hooks
from hp_explore.inference.steps import Compute, Control, RankProgram


class Forms:
    """Decides lazily, so that a look at one module does not pay for the others."""

    def __init__(self, ranks: RankProgram, namespace: Namespace) -> None:
        self.ranks, self.namespace = ranks, namespace
        self.outline = Outline(ranks)
        self._rewrites: dict[Frame, Rewrite] = {}
        self._keys: dict[Frame, Hashable] = {}
        self._conflicts: dict[int, bool] = {}

    @functools.cached_property
    def _calls_of(self) -> dict[int, list[Frame]]:
        found = defaultdict(list)
        for frame in self.outline.frames.values():
            found[id(frame.module)].append(frame)
        return found

    def why_inlined(self, frame: Frame) -> str:
        """Why this call of a module can have no forward of its own; "" if it can."""
        assert frame.module is not None
        if frame.leak:
            return frame.leak
        if has_forward_hooks(frame.module):
            return "it has a forward hook, which would run on shards that it was not written for"
        if id(frame.module) not in self._conflicts:
            calls = [each for each in self._calls_of[id(frame.module)] if not each.leak]
            distinct = {self.key(each): each for each in calls} if len(calls) > 1 else {}
            texts = {self.rewrite(each).text for each in distinct.values()}
            self._conflicts[id(frame.module)] = len(texts) > 1
        return "its calls need different code" if self._conflicts[id(frame.module)] else ""

    def host(self, frame: Frame) -> Frame:
        """The frame whose code holds this one's steps: itself, unless it is printed inline."""
        if frame.parent is None:
            return frame
        host = self.host(frame.parent)
        if self._can_be_printed_as_call(frame):
            return frame
        is_as_written = host is frame.parent and self.rewrite(host).form != PRINTED
        return frame if is_as_written else host

    def _can_be_printed_as_call(self, frame: Frame) -> bool:
        arguments = leaves((frame.region.args, frame.region.kwargs))
        return not self.why_inlined(frame) and all(_is_printable(leaf) for _, leaf in arguments)

    def printed_items(self, frame: Frame) -> Iterator[Item]:
        for item in frame.items:
            if isinstance(item, Frame) and not self._can_be_printed_as_call(item):
                yield from self.printed_items(item)
            else:
                yield item

    def key(self, frame: Frame) -> Hashable:
        """Equal for frames that get the same code."""
        if frame not in self._keys:
            self._keys[frame] = likeness(frame, self._can_be_printed_as_call)
        return self._keys[frame]

    def in_use(self) -> Iterator[tuple[Frame, Frame]]:
        """Each frame whose own code runs, with the first one that is like it."""
        firsts: dict[Hashable, Frame] = {}
        pending = [self.outline.root]
        while pending:
            frame = pending.pop()
            first = firsts.setdefault(self.key(frame), frame)
            yield frame, first
            items = (
                self.printed_items(frame) if self.rewrite(first).form == PRINTED else frame.items
            )
            pending += reversed([item for item in items if isinstance(item, Frame)])

    def rewrite(self, frame: Frame) -> Rewrite:
        if frame not in self._rewrites:
            why = self._why_only_printed(frame) or "nothing else is written yet"
            self._rewrites[frame] = self.printed(frame, why)
        return self._rewrites[frame]

    def printed(self, frame: Frame, because: str = "") -> Rewrite:
        items = list(self.printed_items(frame))
        if frame.parent is None and self.ranks.pipeline:
            lines = print_stages(self.ranks, frame, items, self.namespace)
        else:
            lines = print_forward(frame, items, self.namespace)
        return Rewrite(PRINTED, f"Printed from the graph, because {because}.", tuple(lines))

    def _why_only_printed(self, frame: Frame) -> str:
        region, module = frame.region, frame.module
        if is_operator(region.callee):
            return "an operator has no source to edit"
        if frame.parent is None and self.ranks.pipeline:
            return "each pipeline stage runs only a part of it"
        if module is not None and (has_forward_hooks(module) or "forward" in vars(module)):
            return "its forward is hooked or replaced"
        for child in frame.children:
            if why := self.why_inlined(child):
                return (
                    f"it takes over the work of {frame.path_of(child) or child.region.name}: {why}"
                )
        if any(isinstance(item, Control) for item in frame.items):
            return "it has a torch.cond or torch.while_loop"
        if any(isinstance(item, Compute) and not item.results for item in frame.items):
            return "Python reads a tensor's value in it, which must be checked on every call"
        crossing = [(each.region.args, each.region.kwargs) for each in (frame, *frame.children)]
        for _, leaf in leaves([*crossing, region.result]):
            if not _is_printable(leaf) and holds_tensors(leaf):
                return (
                    f"tensors pass through a {type(leaf).__name__}, which tracing does not follow "
                    "(for a cache, trace with use_cache=False)"
                )
        for _, leaf in leaves([child.region.result for child in frame.children]):
            if not _is_printable(leaf):
                return f"a module returns a {type(leaf).__name__} to it"
        return ""


def _is_printable(leaf: Any) -> bool:
    return isinstance(leaf, Value) or is_plain(leaf)
