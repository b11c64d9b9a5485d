"""The exported files: plain local tensors, or DTensors on torch's own engine."""

import contextlib
from collections.abc import Sequence

from torch import nn

from hp_explore.capture.calls.shape_prop import trials_shared
from hp_explore.capture.patches import patches_kept
from hp_explore.codegen.emit.namespace import Namespace
from hp_explore.codegen.file.assemble import file_text
from hp_explore.codegen.file.contents import Contents, ExportedCall
from hp_explore.codegen.file.storage import StorageLines
from hp_explore.codegen.file.torch_storage import TorchStorage
from hp_explore.codegen.file.training import StepText
from hp_explore.codegen.guards.accepted_calls import EarlierChecks, accepted_calls
from hp_explore.codegen.guards.other_calls import calls_to_export, on_one_microbatch
from hp_explore.codegen.select import Selector
from hp_explore.errors import ExploreError
from hp_explore.graph.gc_pause import collector_paused
from hp_explore.inference.steps import RankProgram
from hp_explore.schedule.on_torch import for_torch, not_in_any_file, unlike_the_plan, zero_stage


def python_file(ranks: RankProgram) -> str:
    with patches_kept(), trials_shared(), collector_paused():
        calls = _with_guards(_selected(calls_to_export(ranks)))
        notes = list(not_in_any_file(ranks))
        if ranks.plan.precision:
            notes.append("It keeps master weights where the plan keeps weights, and casts them.")
        return file_text(_contents(ranks, calls, notes))


def torch_file(ranks: RankProgram, *, as_traced: bool = False) -> str:
    """The generated forwards on DTensors. `as_traced` takes no other call, and is quicker."""
    if not isinstance(ranks.program.root.callee, nn.Module):
        return python_file(ranks)  # A function has no parameters to make DTensors of.
    with patches_kept(), trials_shared(), collector_paused():
        ungathered: set[str] = set()
        while True:
            left = for_torch(ranks, [ranks.program.params[name] for name in ungathered])
            calls = _selected([left] if as_traced else calls_to_export(left))
            inlined = {name for each in calls for name in each.inlined}
            called = {call.region.name for call in calls[0].selector.calls} - inlined
            storage = TorchStorage(ranks, [x.selector.ranks for x in calls], called.__contains__)
            if not (more := storage.ungathered()):
                break
            ungathered |= more
        if as_traced:
            return file_text(Contents(calls, zero_stage(ranks), on_torch=storage))
        contents = _contents(
            ranks, _with_guards(calls), [*unlike_the_plan(ranks), *storage.notes()]
        )
        contents.on_torch = storage
        return file_text(contents)


def _contents(ranks: RankProgram, calls: Sequence[ExportedCall], notes: list[str]) -> Contents:
    contents = Contents(calls, zero_stage(ranks))
    if isinstance(ranks.program.root.callee, nn.Module):
        contents.step = StepText([each.selector.ranks for each in calls])
        contents.notes = [*notes, *contents.step.notes(contents.host)]
    return contents


def _selected(programs: Sequence[RankProgram]) -> list[ExportedCall]:
    """The calls that store and reduce the weights as the first does. They share their globals."""
    namespace = Namespace()
    calls = [ExportedCall(Selector(ranks, namespace)) for ranks in programs]
    return [each for each in calls if each is calls[0] or _is_stored_alike(each, calls[0])]


def _is_stored_alike(one: ExportedCall, other: ExportedCall) -> bool:
    ours, theirs = (StorageLines(each.selector.calls) for each in (one, other))
    return ours.arrangement() == theirs.arrangement()


def _with_guards(calls: Sequence[ExportedCall]) -> list[ExportedCall]:
    """The calls with what each accepts, and again at a microbatch's size where that is needed."""
    found, small, checked = list[ExportedCall](), list[ExportedCall](), EarlierChecks()
    for call in reversed(calls):  # The traced call may be the start of another, and so comes last.
        try:
            call.accepted = accepted_calls(call.selector, checked)
        except ExploreError:
            if call is calls[0]:
                raise
            continue
        found.insert(0, call)
        ranks = call.selector.ranks
        if ranks.plan.microbatches > 1 and not call.accepted.takes_microbatches:
            with contextlib.suppress(ExploreError):
                selector = Selector(on_one_microbatch(ranks), call.selector.namespace)
                small.insert(
                    0, ExportedCall(selector, accepted_calls(selector, checked, fixed=("batch",)))
                )
    return found + [each for each in small if _is_stored_alike(each, calls[0])]
