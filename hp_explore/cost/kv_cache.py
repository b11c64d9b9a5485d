"""The memory of a KV cache, which holds the entire batch for as long as the step lasts."""

from collections.abc import Callable

from hp_explore.cost.roofline import shard_elements
from hp_explore.cost.step_costs import StepCosts
from hp_explore.inference.steps import Compute, ShardedValue


def cached_tensors(
    costs: StepCosts, base: Callable[[ShardedValue], ShardedValue]
) -> dict[ShardedValue, str]:
    """Find what the cache holds, each with its module. `base` gives what a view keeps alive.

    The new keys and values replace the given ones. In training they are saved activations.
    """
    cache, sources = costs.ranks.program.kv_cache, costs.ranks.sources
    held = set(cache.before if costs.settings.training else cache.after)
    found = {source.local: "" for value, source in sources.items() if value in held}
    for step in costs.steps if held else ():
        for local in step.results if isinstance(step, Compute) else ():
            if local.value in held:
                whole = base(local)
                found[whole if whole.value.kind == "result" else local] = step.region.name
    return found


def cached_bytes(local: ShardedValue) -> int:
    tensor = local.value.type
    return shard_elements(tensor.shape, local.layout) * tensor.dtype.itemsize
