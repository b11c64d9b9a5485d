"""Collects what an exported file accepts besides the traced call, or refuses the model."""

import functools
from collections.abc import Collection

from hp_explore.capture.record import is_operator
from hp_explore.codegen.file.contents import AcceptedCalls
from hp_explore.codegen.guards.conditions import unchecked_conditions
from hp_explore.codegen.guards.equal_shards import axes_needing_equal_shards
from hp_explore.codegen.guards.other_sizes import OtherSizes, steps_of_sizes
from hp_explore.codegen.guards.size_ranges import SizeRanges
from hp_explore.codegen.guards.state_guards import StateGuards
from hp_explore.codegen.modules.containers import holds_tensors, is_plain, leaves
from hp_explore.codegen.select import Selector
from hp_explore.errors import PlanError
from hp_explore.graph.program import Program, Value


def accepted_calls(
    selector: Selector, earlier: list[OtherSizes], fixed: Collection[str] = ()
) -> AcceptedCalls:
    """`earlier` has the checks of the file's other calls, which spare it work. It adds its own."""
    program = selector.ranks.program
    if is_operator(program.root.callee):
        return AcceptedCalls()
    _refuse_tensors_in_objects(program)
    other_sizes = OtherSizes(selector, earlier[0].validated if earlier else {}, fixed)
    state = StateGuards(selector, other_sizes)
    for longer in earlier:
        other_sizes.follow(longer)
    earlier.append(other_sizes)
    formulas, ranks = other_sizes.formulas, selector.ranks
    ranges = SizeRanges(
        other_sizes.traced, other_sizes.sample, ranks.mesh.size, steps_of_sizes(ranks)
    )
    sizes = ranges.widest()
    if formulas.varying() and not (ranges.holds_inside(sizes) and formulas.are_whole(sizes)):
        sizes = {}
    names = {
        value: {dim: name for dim, name in enumerate(named) if name and name in sizes}
        for value, named in other_sizes.names.items()
    }
    any_mode = other_sizes.other_mode_holds()
    return AcceptedCalls(
        names,
        sizes,
        ranges.why_fixed(sizes),
        axes_needing_equal_shards(selector, names, formulas.varying()),
        any_mode,
        state.settings(other_sizes.accepted),
        state.caches(),
        state.unset(),
        unchecked_conditions(selector),
        other_sizes.traced.get("batch", 0) / ranks.plan.microbatches in sizes.get("batch", ()),
        functools.partial(formulas.for_any_size, ranges=sizes),
    )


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
