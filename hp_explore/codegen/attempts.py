"""Tries the untouched, edited and wrapped forms in turn, and validates each by retracing."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hp_explore.codegen.emit.listing import Form, Line, Rewrite, text_of
from hp_explore.codegen.emit.namespace import Borrowed, Namespace
from hp_explore.codegen.emit.reshard_calls import reshard_text
from hp_explore.codegen.modules.module_call import ModuleCall
from hp_explore.codegen.modules.reshard_trees import ReshardTrees
from hp_explore.codegen.patcher.function_source import FunctionSource
from hp_explore.codegen.patcher.insert_collectives import CollectiveInserter
from hp_explore.codegen.patcher.local_sizes import Resize, SizeFactors, own_devices, streams
from hp_explore.codegen.patcher.original import calls_by_line
from hp_explore.codegen.patcher.splice import Edit, EditedLines, Insert, Wrap
from hp_explore.codegen.patcher.value_map import ValueMap
from hp_explore.codegen.patcher.wrap import BodyWrapper
from hp_explore.codegen.printer.local_calls import stream_of
from hp_explore.codegen.validate.compare import (
    Maker,
    RetraceOnShards,
    kinds_of_rank,
    reshard_stub,
    validate,
)
from hp_explore.codegen.validate.on_shards import Rejected
from hp_explore.inference.steps import Compute


@dataclass(frozen=True)
class Selection:
    """The form chosen for all calls with one cache key. `make` builds its forward."""

    form: Form
    why: str
    make: Maker | None = None
    source: FunctionSource | None = None
    edits: Sequence[Edit] = ()
    resizes: Sequence[Resize] = ()


def simplest_form(call: ModuleCall) -> Selection:
    """The first form that passes validation. For `PRINTED`, `why` is the bare reason."""
    if call.region.has_autocast:
        return Selection(Form.PRINTED, "its source leaves the casts to torch.autocast")
    trees = ReshardTrees(call)
    attempts: list[Callable[[ReshardTrees], Selection]] = [_edited]
    draws = any(isinstance(x, Compute) and stream_of(x) for x in trees.items)
    if not (trees.reshards or draws or call.region.named_devices):
        attempts.insert(0, _untouched)
    because = ""
    for attempt in attempts:
        try:
            return attempt(trees)
        except Rejected as failure:
            because = str(failure)
    try:
        return _wrapped(trees, because)
    except Rejected:
        return Selection(Form.PRINTED, because)


def _untouched(trees: ReshardTrees) -> Selection:
    forward = trees.module_call.unbound_forward
    why = "Untouched: as written, it already does each rank's part."
    validate(trees.module_call, make := lambda names: forward)
    return Selection(Form.UNTOUCHED, why, make)


def _edited(trees: ReshardTrees) -> Selection:
    source = FunctionSource(trees.module_call)
    list(source.relocation_edits(Namespace(), ""))  # This may raise Rejected.
    values = ValueMap(trees.module_call, source)
    placed: list[Edit] | None = None
    failure = None
    for early in (True, False):
        try:
            before, placed = placed, CollectiveInserter(trees, values, source.taken, early).edits
            if placed != before:
                return _with_calls_edited(trees, source, values, placed)
        except Rejected as error:
            failure = failure or error
    assert failure is not None
    raise failure


def _with_calls_edited(
    trees: ReshardTrees, source: FunctionSource, values: ValueMap, placed: list[Edit]
) -> Selection:
    call, drawn = trees.module_call, list(streams(trees, values))
    devices = list(own_devices(call.region, source.method))
    placed = [*devices, *placed]

    def maker(*edits: Edit) -> Maker:
        lines = EditedLines(source.method, call, reshard_stub).lines([*edits, *drawn, *placed], {})
        return functools.partial(source.compiled, source.parsed(text_of(lines)))

    factors = SizeFactors(trees, values)
    if factors.edits:
        run = RetraceOnShards(call, kinds_of_rank(call)[0])
        run.run(maker(*factors.edits)(run.names | {"force_size": factors.force_size}))
    resizes = factors.resizes
    make = maker(*(edit for each in resizes for edit in each.edits(lambda _, n: str(n))))
    validate(call, make)
    used = {text.function for reshard in trees.reshards if (text := reshard_text(reshard))}
    if source.variables & used:
        raise Rejected("one of its variables has the name of a collective")
    inserted = {edit.reshards[0] for edit in placed if isinstance(edit, Wrap | Insert)}
    done = [
        _counted(len(inserted), "reshard", "inserted"),
        _counted(len(resizes), "size argument", "made local"),
        _counted(len(devices), "device", "made this rank's"),
        _counted(len(drawn), "random call", "seeded by shard"),
    ]
    why = f"Edited: its own source with {' and '.join(filter(None, done))}, checked by retracing."
    return Selection(Form.EDITED, why, make, source, [*drawn, *placed], resizes)


def _counted(count: int, noun: str, rest: str) -> str:
    return f"{count} {noun}{'s' * (count > 1)} {rest}" if count else ""


def _wrapped(trees: ReshardTrees, because: str) -> Selection:
    wrapper, body = BodyWrapper(trees), trees.module_call.unbound_forward
    if wrapper.inner or not trees.reshards or trees.module_call.region.named_devices:
        raise Rejected("it reshards values inside")
    namespace = Namespace()
    text = text_of(wrapper.lines(lambda _: "original_body", reshard_stub, namespace.refer))
    scope = {name: binding.value for name, binding in namespace.bindings.items()}

    def make(names: dict[str, Any]) -> Any:
        exec(text, found := scope | names | {"original_body": body, "torch": torch})
        return found["forward"]

    validate(trees.module_call, make)
    return Selection(Form.WRAPPED, f"Wrapped around the original forward, because {because}.", make)


def can_be_wrapped(selection: Selection, call: ModuleCall) -> bool:
    """Whether the original forward does the call's work once its arguments are resharded."""
    if selection.form is not Form.EDITED:
        return selection.form is not Form.PRINTED
    try:
        return bool(_wrapped(ReshardTrees(call), ""))
    except Rejected:
        return False


def rewrite_of(selection: Selection, call: ModuleCall, namespace: Namespace) -> Rewrite:
    """The lines of an untouched, edited or wrapped forward for one module call."""
    lines: list[Line] = []
    if source := selection.source:
        edits = [*source.relocation_edits(namespace, call.region.name)]
        edits += [edit for each in selection.resizes for edit in each.edits(namespace.constant)]
        edits += selection.edits
        calls = calls_by_line(call.region, source.function)
        lines = EditedLines(source.method, call, reshard_text).lines(edits, calls)
    elif selection.form is Form.WRAPPED:
        body = functools.partial(_original_body, call, namespace)
        lines = BodyWrapper(ReshardTrees(call)).lines(body, reshard_text, namespace.refer)
    return Rewrite(selection.form, selection.why, tuple(lines))


def _original_body(call: ModuleCall, namespace: Namespace, owner: str) -> str:
    if call.module is not None:
        return f"type({owner}).forward"
    return namespace.bind("original", call.region.callee, Borrowed("", ""))
