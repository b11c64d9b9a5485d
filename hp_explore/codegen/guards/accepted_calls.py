"""Collects what an exported file accepts besides the traced call, or refuses the model."""

import functools
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from hp_explore.capture.record import is_operator
from hp_explore.codegen.file.contents import AcceptedCalls
from hp_explore.codegen.guards.conditions import unchecked_conditions
from hp_explore.codegen.guards.equal_shards import axes_needing_equal_shards
from hp_explore.codegen.guards.first_layers import first_layers
from hp_explore.codegen.guards.other_sizes import OtherSizes, Validated, steps_of_sizes
from hp_explore.codegen.guards.size_formulas import SizeFormulas
from hp_explore.codegen.guards.size_ranges import Ranges, SizeRanges
from hp_explore.codegen.guards.state_guards import StateGuards
from hp_explore.codegen.modules.containers import holds_tensors, is_plain, leaves
from hp_explore.codegen.select import Selector
from hp_explore.errors import PlanError
from hp_explore.graph.program import Program, StateRead, Value


class _Checked(NamedTuple):
    sizes: Ranges
    why_fixed: str
    any_mode: bool
    formulas: SizeFormulas
    reads: list[StateRead]  # At those other sizes, and in the other mode.


@dataclass
class EarlierChecks:
    """The checks of a file's other calls, which spare the next one work. It adds its own."""

    sizes: list[OtherSizes] = field(default_factory=list)
    validated: Validated = field(default_factory=dict)
    conditions: dict[Hashable, list[str]] = field(default_factory=dict)


def accepted_calls(
    selector: Selector, earlier: EarlierChecks, fixed: Collection[str] = ()
) -> AcceptedCalls:
    program = selector.ranks.program
    if is_operator(program.root.callee):
        return AcceptedCalls()
    _refuse_tensors_in_objects(program)
    whole = OtherSizes(selector, earlier.validated, fixed)
    state, checked = StateGuards(selector, whole), None
    if first := first_layers(selector):
        short = OtherSizes(first.selector, earlier.validated, fixed)
        if short.with_state_tracked(()) and short.decided == whole.decided:
            checked = _checked(short, earlier.sizes)
            reads = first.in_every_layer(checked.reads)
            checked = None if reads is None else checked._replace(reads=reads)
    sizes, why_fixed, any_mode, formulas, reads = checked or _checked(whole, earlier.sizes)
    edit: Callable[[str], str] = functools.partial(formulas.for_any_size, ranges=sizes)
    names = {
        value: {dim: name for dim, name in enumerate(named) if name and name in sizes}
        for value, named in whole.names.items()
    }
    return AcceptedCalls(
        names,
        sizes,
        why_fixed,
        axes_needing_equal_shards(selector, names, formulas.varying()),
        any_mode,
        state.settings(reads),
        state.caches(),
        state.unset(),
        unchecked_conditions(selector, earlier.conditions),
        whole.traced.get("batch", 0) / selector.ranks.plan.microbatches in sizes.get("batch", ()),
        functools.partial(first.edited, edit) if first and checked else edit,
    )


def _checked(other: OtherSizes, earlier: list[OtherSizes]) -> _Checked:
    for longer in earlier:
        other.follow(longer)
    earlier.append(other)
    formulas, ranks = other.formulas, other.ranks
    ranges = SizeRanges(other.traced, other.sample, ranks.mesh.size, steps_of_sizes(ranks))
    sizes = ranges.widest()
    if formulas.varying() and not (ranges.holds_inside(sizes) and formulas.are_whole(sizes)):
        sizes = {}
    any_mode = other.other_mode_holds()
    reads = [read for program in other.accepted for read in program.state.reads]
    return _Checked(sizes, ranges.why_fixed(sizes), any_mode, formulas, reads)


def _refuse_tensors_in_objects(program: Program) -> None:
    """Refuses objects such as a KV cache: its tensors would be constants, and updates lost."""
    root = program.root
    returned = {id(leaf) for _, leaf in leaves(root.result) if not is_plain(leaf)}
    for _, leaf in leaves((root.args, root.kwargs)):
        if not isinstance(leaf, Value) and (holds_tensors(leaf) or id(leaf) in returned):
            raise PlanError(
                f"Cannot export {program.name}: it takes a {type(leaf).__name__} with tensors in "
                "it, which the generated code would neither read nor update. Pass tensors in "
                "tuples, lists, dicts or dataclasses; for a KV cache, trace with use_cache=False "
                "and no past_key_values."
            )
