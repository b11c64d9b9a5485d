"""Chooses the code for each module call: the simplest form that is known to be right."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from hp_explore.capture.record import is_operator
from hp_explore.codegen.attempts import Selection, can_be_wrapped, rewrite_of, simplest_form
from hp_explore.codegen.emit.listing import Form, Rewrite
from hp_explore.codegen.emit.namespace import Namespace
from hp_explore.codegen.modules.cache_key import cache_key
from hp_explore.codegen.modules.call_tree import CallTree
from hp_explore.codegen.modules.containers import holds_tensors, is_plain, leaves
from hp_explore.codegen.modules.dead_calls import failing_dead_call
from hp_explore.codegen.modules.module_call import Item, ModuleCall, needed_items
from hp_explore.codegen.modules.signature import declared_signature
from hp_explore.codegen.patcher.source_rules import (
    ModuleRules,
    inside_wrapper,
    refusal,
    rules_by_module,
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
    """The selections for a program under any plan: an edit leaves most modules as they were."""
    return {}


class Selector:
    """Selects forms lazily, so that previewing one module does not pay for the others."""

    def __init__(self, ranks: RankProgram, namespace: Namespace) -> None:
        self.ranks, self.namespace = ranks, namespace
        self.calls = CallTree(ranks)
        self.source_rules = rules_by_module(self.calls)
        self._selections: dict[ModuleCall, Selection] = {}
        self._printable: dict[ModuleCall, bool] = {}
        self._rewrites: dict[ModuleCall, Rewrite] = {}
        self._keys: dict[ModuleCall, Hashable] = {}
        self._conflicts: dict[int, bool] = {}
        self._check_rules()

    @functools.cached_property
    def _calls_of(self) -> dict[int, list[ModuleCall]]:
        found = defaultdict(list)
        for call in self.calls:
            found[id(call.module)].append(call)
        return found

    def why_inlined(self, call: ModuleCall) -> str:
        """Why this call of a module can have no forward of its own; "" if it can."""
        assert call.module is not None
        if call.why_inlined:
            return call.why_inlined
        if has_forward_hooks(call.module):
            return "it has a forward hook, which would run on shards that it was not written for"
        if id(call.module) not in self._conflicts:
            calls = [each for each in self._calls_of[id(call.module)] if not each.why_inlined]
            distinct = {self.key(each): each for each in calls} if len(calls) > 1 else {}
            texts = {self.rewrite(each).text for each in distinct.values()}
            self._conflicts[id(call.module)] = len(texts) > 1
        return "its calls need different code" if self._conflicts[id(call.module)] else ""

    def host(self, call: ModuleCall) -> ModuleCall:
        """The call whose code holds this one's steps: itself, unless it is inlined."""
        if call.parent is None:
            return call
        host = self.host(call.parent)
        if self._can_be_printed_as_call(call):
            return call
        is_as_written = host is call.parent and self._form(host) is not Form.PRINTED
        return call if is_as_written else host

    def _form(self, call: ModuleCall) -> Form:
        has_rules = call.region.name in self.source_rules
        return (self.rewrite(call) if has_rules else self.select(call)).form

    def is_printed(self, call: ModuleCall) -> bool:
        """Whether printed lines replace the call's own Python code."""
        return self.host(call) is not call or self.select(call).form is Form.PRINTED

    def _can_be_printed_as_call(self, call: ModuleCall) -> bool:
        if call not in self._printable:
            arguments = leaves((call.region.args, call.region.kwargs))
            self._printable[call] = all(_is_printable(leaf) for _, leaf in arguments)
        return not self.why_inlined(call) and self._printable[call]

    def printed_items(self, call: ModuleCall) -> Iterator[Item]:
        for item in call.items:
            if isinstance(item, ModuleCall) and not self._can_be_printed_as_call(item):
                yield from self.printed_items(item)
            else:
                yield item

    def _printed_updates(self, call: ModuleCall) -> dict[Value, ShardedValue]:
        inline = [child for child in call.children if not self._can_be_printed_as_call(child)]
        inside = {v: last for child in inline for v, last in self._printed_updates(child).items()}
        return inside | call.updates

    def key(self, call: ModuleCall) -> Hashable:
        """The cache key, which is equal for calls that get the same code."""
        if call not in self._keys:
            stored = [local.layout for local in call.stored]
            steps = cache_key(call, self._can_be_printed_as_call)
            self._keys[call] = call.parent is None, steps, *stored
        return self._keys[call]

    def in_use(self) -> Iterator[tuple[ModuleCall, ModuleCall]]:
        """Each call whose own code runs, with the first call that has the same key."""
        firsts: dict[Hashable, ModuleCall] = {}
        stack = [self.calls.root]
        while stack:
            call = stack.pop()
            first = firsts.setdefault(
                (self.key(call), self.source_rules.get(call.region.name)), call
            )
            yield call, first
            is_printed = self.rewrite(first).form is Form.PRINTED
            items = self.printed_items(call) if is_printed else call.items
            called = [item for item in items if isinstance(item, ModuleCall)]
            stack += reversed([child for child in called if not self.why_inlined(child)])

    def select(self, call: ModuleCall) -> Selection:
        if call not in self._selections:
            self._selections[call] = self._select(call)
        return self._selections[call]

    def _select(self, call: ModuleCall) -> Selection:
        if why := self.why_only_printed(call):
            return Selection(Form.PRINTED, why)
        known, key = _selections_of(self.ranks.program), self.key(call)
        if (selection := known.get(key)) is None:
            if len(known) >= _MOST_SELECTIONS:
                known.clear()
            selection = known[key] = simplest_form(call)
        return selection

    def rewrite(self, call: ModuleCall) -> Rewrite:
        if call not in self._rewrites:
            rules = self.source_rules.get(call.region.name)
            self._rewrites[call] = (
                self._with_rules(call, rules) if rules else self._without_rules(call)
            )
        return self._rewrites[call]

    def _without_rules(self, call: ModuleCall) -> Rewrite:
        selection = self.select(call)
        if selection.form is Form.PRINTED:
            return self.printed(call, selection.why)
        return rewrite_of(selection, call, self.namespace)

    def _with_rules(self, call: ModuleCall, rules: ModuleRules) -> Rewrite:
        if call.parent is None and self.ranks.pipeline:
            raise refusal(call, "each pipeline stage runs only a part of it")
        if rules.has_body or can_be_wrapped(self.select(call), call):
            return under_rule(call, rules, self.namespace)
        return inside_wrapper(self._without_rules(call), rules, self.namespace)

    def _check_rules(self) -> None:
        """Refuses a source rule for a module that is inlined in its caller."""
        for call in self.calls if self.source_rules else ():
            if call.region.name in self.source_rules and self.host(call) is not call:
                raise refusal(call, self.why_inlined(call) or "its caller is printed with it")

    def printed(self, call: ModuleCall, because: str = "") -> Rewrite:
        items, updates = list(self.printed_items(call)), self._printed_updates(call)
        if call.parent is None and self.ranks.pipeline:
            lines = print_stages(self.ranks, call, items, updates, self.namespace)
        else:
            lines = print_forward(call, items, updates, self.namespace)
        return Rewrite(Form.PRINTED, f"Printed from the graph, because {because}.", tuple(lines))

    def why_only_printed(self, call: ModuleCall) -> str:
        """Why the module's own source cannot be kept in any form, if it cannot."""
        region, module = call.region, call.module
        if is_operator(region.callee):
            return "an operator has no source to edit"
        if call.parent is None and self.ranks.pipeline:
            return "each pipeline stage runs only a part of it"
        if module is not None and (has_forward_hooks(module) or "forward" in vars(module)):
            return "its forward is hooked or replaced"
        if not declared_signature(call) or not inspect.isfunction(call.unbound_forward):
            return "it is not a plain function of its arguments"
        if module is None and call.children:
            return "the modules that a function closes over cannot be given other forwards"
        for child in call.children:
            if why := self.why_inlined(child):
                name = call.path_of(child) or child.region.name
                return f"it takes over the work of {module_words(name)}: {why}"
        for item in needed_items(call.items, call.kept):
            if why := self._why_not_as_written(item):
                return why
        if dead := failing_dead_call(call):
            return f"nothing uses the result of its {dead.op.name}, which could fail on shards"
        passed = [(each.region.args, each.region.kwargs) for each in (call, *call.children)]
        for _, leaf in leaves([*passed, region.result]):
            if not _is_printable(leaf) and holds_tensors(leaf):
                return (
                    f"tensors pass through a {type(leaf).__name__}, which tracing does not follow "
                    "(for a cache, trace with use_cache=False)"
                )
        for _, leaf in leaves([child.region.result for child in call.children]):
            if not _is_printable(leaf):
                return f"a module returns a {type(leaf).__name__} to it"
        return ""

    def _why_not_as_written(self, item: Item) -> str:
        if isinstance(item, Control):
            return "it has a torch.cond or torch.while_loop"
        if isinstance(item, Reshard) and item.offsets:
            return "it sends each token to the rank that has its expert"
        for local in item.reads:
            if local.value.data is not None and self.calls.is_closed_over(local.value):
                return f"it uses {local.value.name}, which belongs to no module of the model"
        if not isinstance(item, Compute):
            return ""
        op = item.recorded_call.op
        if not item.results or op.shapes_depend_on_data:
            return "it depends on a tensor's values, which must be checked on every call"
        if item.part_of or item.communicates or item.local.fn not in (op.fn, torch.reshape):
            return f"on shards, {op.name} takes other calls than the one written"
        return f"some ranks have nothing to do in {op.name}" if item.idle else ""


def _is_printable(leaf: Any) -> bool:
    return isinstance(leaf, Value) or is_plain(leaf)
