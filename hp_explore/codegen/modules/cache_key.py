"""The key under which module calls with the same steps and layouts share their code."""

from collections.abc import Callable, Hashable
from typing import Any

from hp_explore.capture.state.reads import value_of
from hp_explore.codegen.modules.containers import is_plain, leaves
from hp_explore.codegen.modules.module_call import Item, ModuleCall
from hp_explore.graph.program import StateRead, Value
from hp_explore.graph.state_values import summary
from hp_explore.inference.steps import Compute, Reshard, ShardedValue


def cache_key(call: ModuleCall, is_called: Callable[[ModuleCall], bool]) -> Hashable:
    """The key holds no step, so it matches across plans. Inlined submodules are part of it."""
    numbers: dict[ShardedValue, int] = {}

    def held(local: ShardedValue) -> Hashable:
        if local in numbers:
            return numbers[local]
        numbers[local] = len(numbers)
        value = local.value
        is_passed = value.data is None or value in call.arguments
        where = None if is_passed else call.attribute(value) or value
        return where, value.type, local.layout, local.grad is None

    def tree(given: Any, locals_: dict[Value, ShardedValue]) -> Hashable:
        def leaf(item: Any) -> Hashable:
            if isinstance(item, Value):
                return held(locals_[item]) if item in locals_ else None
            return repr(item) if is_plain(item) else id(item)

        return id(type(given)), *[(path, leaf(item)) for path, item in leaves(given)]

    def step(item: Item) -> Hashable:
        if isinstance(item, Compute):
            made = (*map(held, item.operands), *map(held, item.results))
            return item.call.op, _local(item), item.split, *made, *map(id, item.call.spans)
        if isinstance(item, Reshard):
            return item.forward, item.backward, item.regather, held(item.source), held(item.target)
        if not isinstance(item, ModuleCall):
            return item
        region = item.region
        given = tree((region.args, region.kwargs), item.arguments), *map(id, region.spans[:1])
        inside = None if is_called(item) else (*map(step, item.items), updated(item))
        returned = tree(region.result, item.results)
        return call.path_of(item), given, id(type(item.module)), inside, returned

    def updated(each: ModuleCall) -> Hashable:
        return (*[(call.attribute(v) or v, held(last)) for v, last in each.updates.items()],)

    function, region = call.forward, call.region
    return (
        id(type(region.callee)),
        id(getattr(function, "__func__", function)),
        tree((region.args, region.kwargs), call.arguments),
        *map(step, call.items),
        tree(call.result, call.results),
        updated(call),
        region.training,
        *map(_state, region.state),
    )


def _local(step: Compute) -> Hashable:
    """Layers that were inferred apart have equal local calls, which are not the same object."""
    local = step.local
    is_as_traced = local.args is step.call.op.args and local.kwargs is step.call.op.kwargs
    return local.fn, None if is_as_traced else repr((local.args, local.kwargs))


def _state(read: StateRead) -> Hashable:
    """Python state is in the key, since `x / (self.width or x.shape[1])` hides a branch."""
    value = value_of(read)
    is_opaque = read.value == summary(object()) or callable(value)
    return read.key, repr(read.value), is_opaque and id(getattr(value, "__func__", value))
