"""Which code runs for each call of a module: the plainest form that is known to be right."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from hp_explore.capture.record import is_operator
from hp_explore.codegen.attempts import Selection, can_be_wrapped, simplest_form, written
from hp_explore.codegen.emit.listing import Form, Rewrite
from hp_explore.codegen.emit.namespace import Namespace
from hp_explore.codegen.modules.cache_key import likeness
from hp_explore.codegen.modules.containers import holds_tensors, is_plain, leaves
from hp_explore.codegen.modules.dead_calls import failing_dead_call
from hp_explore.codegen.modules.module_call import Item, ModuleCall, needed_items
from hp_explore.codegen.modules.module_calls import ModuleCalls
from hp_explore.codegen.modules.signature import declared_signature
from hp_explore.codegen.patcher.source_rules import (
    ModuleRules,
    inside_wrapper,
    refusal,
    rulings_of,
    under_rule,
)
from hp_explore.codegen.printer.function import print_forward
from hp_explore.codegen.printer.stages import print_stages
from hp_explore.graph.analysis_cache import cached_analysis
from hp_explore.graph.program import Program, Value
from hp_explore.graph.torch_private import has_forward_hooks
from hp_explore.graph.wording import module_words
from hp_explore.inference.steps import Compute, Control, RankProgram, Reshard, ShardedValue

_MOST_SELECTIONS = 512


@cached_analysis
def _selections_of(program: Program) -> dict[Hashable, Selection]:
    """Selections outlive a plan: an edit leaves most modules as they were, already validated."""
    return {}


class Forms:
    """Decides lazily, so that a look at one module does not pay for the others."""

    def __init__(self, ranks: RankProgram, namespace: Namespace) -> None:
        self.ranks, self.namespace = ranks, namespace
        self.outline = ModuleCalls(ranks)
        self.rulings = rulings_of(self.outline)
        self._rewrites: dict[ModuleCall, Rewrite] = {}
        self._keys: dict[ModuleCall, Hashable] = {}
        self._conflicts: dict[int, bool] = {}
        self._check_rules()

    @functools.cached_property
    def _calls_of(self) -> dict[int, list[ModuleCall]]:
        found = defaultdict(list)
        for frame in self.outline:
            found[id(frame.module)].append(frame)
        return found

    def why_inlined(self, frame: ModuleCall) -> str:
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

    def host(self, frame: ModuleCall) -> ModuleCall:
        """The frame whose code holds this one's steps: itself, unless it is printed inline."""
        if frame.parent is None:
            return frame
        host = self.host(frame.parent)
        if self._can_be_printed_as_call(frame):
            return frame
        is_as_written = host is frame.parent and self.rewrite(host).form is not Form.PRINTED
        return frame if is_as_written else host

    def is_printed(self, frame: ModuleCall) -> bool:
        """Whether generated lines stand in place of the frame's own Python code."""
        return self.host(frame) is not frame or self.verdict(frame).form is Form.PRINTED

    def _can_be_printed_as_call(self, frame: ModuleCall) -> bool:
        arguments = leaves((frame.region.args, frame.region.kwargs))
        return not self.why_inlined(frame) and all(_is_printable(leaf) for _, leaf in arguments)

    def printed_items(self, frame: ModuleCall) -> Iterator[Item]:
        for item in frame.items:
            if isinstance(item, ModuleCall) and not self._can_be_printed_as_call(item):
                yield from self.printed_items(item)
            else:
                yield item

    def _printed_updates(self, frame: ModuleCall) -> dict[Value, ShardedValue]:
        inline = [child for child in frame.children if not self._can_be_printed_as_call(child)]
        inside = {v: last for child in inline for v, last in self._printed_updates(child).items()}
        return inside | frame.updates

    def key(self, frame: ModuleCall) -> Hashable:
        """Equal for frames that get the same code."""
        if frame not in self._keys:
            stored = [local.layout for local in frame.stored]
            steps = likeness(frame, self._can_be_printed_as_call)
            self._keys[frame] = frame.parent is None, steps, *stored
        return self._keys[frame]

    def in_use(self) -> Iterator[tuple[ModuleCall, ModuleCall]]:
        """Each frame whose own code runs, with the first one that is like it."""
        firsts: dict[Hashable, ModuleCall] = {}
        pending = [self.outline.root]
        while pending:
            frame = pending.pop()
            first = firsts.setdefault((self.key(frame), self.rulings.get(frame.region.name)), frame)
            yield frame, first
            is_printed = self.rewrite(first).form is Form.PRINTED
            items = self.printed_items(frame) if is_printed else frame.items
            called = [item for item in items if isinstance(item, ModuleCall)]
            pending += reversed([child for child in called if not self.why_inlined(child)])

    def verdict(self, frame: ModuleCall) -> Selection:
        if why := self.why_only_printed(frame):
            return Selection(Form.PRINTED, why)
        known, key = _selections_of(self.ranks.program), self.key(frame)
        if (verdict := known.get(key)) is None:
            if len(known) >= _MOST_SELECTIONS:
                known.clear()
            verdict = known[key] = simplest_form(frame)
        return verdict

    def rewrite(self, frame: ModuleCall) -> Rewrite:
        if frame not in self._rewrites:
            ruling = self.rulings.get(frame.region.name)
            self._rewrites[frame] = self._ruled(frame, ruling) if ruling else self._plain(frame)
        return self._rewrites[frame]

    def _plain(self, frame: ModuleCall) -> Rewrite:
        verdict = self.verdict(frame)
        if verdict.form is Form.PRINTED:
            return self.printed(frame, verdict.why)
        return written(verdict, frame, self.namespace)

    def _ruled(self, frame: ModuleCall, ruling: ModuleRules) -> Rewrite:
        if frame.parent is None and self.ranks.pipeline:
            raise refusal(frame, "each pipeline stage runs only a part of it")
        if ruling.has_body or can_be_wrapped(self.verdict(frame), frame):
            return under_rule(frame, ruling, self.namespace)
        return inside_wrapper(self._plain(frame), ruling, self.namespace)

    def _check_rules(self) -> None:
        """A rule needs a module whose own forward runs."""
        for frame in self.outline if self.rulings else ():
            if frame.region.name in self.rulings and self.host(frame) is not frame:
                raise refusal(frame, self.why_inlined(frame) or "its caller is printed with it")

    def printed(self, frame: ModuleCall, because: str = "") -> Rewrite:
        items, updates = list(self.printed_items(frame)), self._printed_updates(frame)
        if frame.parent is None and self.ranks.pipeline:
            lines = print_stages(self.ranks, frame, items, updates, self.namespace)
        else:
            lines = print_forward(frame, items, updates, self.namespace)
        return Rewrite(Form.PRINTED, f"Printed from the graph, because {because}.", tuple(lines))

    def why_only_printed(self, frame: ModuleCall) -> str:
        region, module = frame.region, frame.module
        if is_operator(region.callee):
            return "an operator has no source to edit"
        if frame.parent is None and self.ranks.pipeline:
            return "each pipeline stage runs only a part of it"
        if module is not None and (has_forward_hooks(module) or "forward" in vars(module)):
            return "its forward is hooked or replaced"
        if not declared_signature(frame) or not inspect.isfunction(frame.unbound_forward):
            return "it is not a plain function of its arguments"
        if module is None and frame.children:
            return "the modules that a function closes over cannot be given other forwards"
        for child in frame.children:
            if why := self.why_inlined(child):
                name = frame.path_of(child) or child.region.name
                return f"it takes over the work of {module_words(name)}: {why}"
        for item in needed_items(frame.items, frame.kept):
            if why := self._why_not_as_written(item):
                return why
        if dead := failing_dead_call(frame):
            return f"nothing uses the result of its {dead.op.name}, which could fail on shards"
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

    def _why_not_as_written(self, item: Item) -> str:
        if isinstance(item, Control):
            return "it has a torch.cond or torch.while_loop"
        if isinstance(item, Reshard) and item.offsets:
            return "it sends each token to the rank that has its expert"
        for local in item.reads:
            if local.value.data is not None and self.outline.is_closed_over(local.value):
                return f"it uses {local.value.name}, which belongs to no module of the model"
        if not isinstance(item, Compute):
            return ""
        op = item.recorded_call.op
        if not item.results or op.shapes_depend_on_data:
            return "it depends on a tensor's values, which must be checked on every call"
        if item.part_of or item.local.fn not in (op.fn, torch.reshape):
            return f"on shards, {op.name} takes other calls than the one written"
        return f"some ranks have nothing to do in {op.name}" if item.idle else ""


def _is_printable(leaf: Any) -> bool:
    return isinstance(leaf, Value) or is_plain(leaf)
