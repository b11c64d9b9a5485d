"""What every validation by retracing shares: of one generated `forward`, or of a hooked model."""

import copy
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from hp_explore.capture.record import record
from hp_explore.errors import TraceError
from hp_explore.graph.program import Op, Operand, Program, Region
from hp_explore.graph.pytree import substitute
from hp_explore.inference.steps import ShardedValue
from hp_explore.layout.split import Coordinates
from hp_explore.rules.per_rank import Extent, LocalCall


class Rejected(Exception):
    """Code cannot be written, or does not do what the per-rank program does. The text says why."""


def copy_modules(
    module: nn.Module,
    regions: Iterable[Region] = (),
    tensor: Callable[[torch.Tensor], Any] = lambda tensor: tensor,
    deep: bool = False,
) -> dict[int, nn.Module]:
    """Copies a module tree, in the modes that `regions` were traced in. Keys are originals' ids.

    The copies hold `tensor(x)` for each tensor `x`. A shallow copy shares all other objects, and
    never fails. A `deep` one also rebinds the methods and callables that modules hold.
    """
    copies: dict[int, Any] = {}

    def copied(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return tensor(item)
        if not isinstance(item, nn.Module):
            return item
        if id(item) not in copies:
            copies[id(item)] = made = object.__new__(type(item))
            own = vars(made)
            for name, held in vars(item).items():
                if type(held) in (dict, OrderedDict, defaultdict, Counter):
                    own[name] = entries = held.copy()
                    for key, each in held.items():
                        entries[key] = copied(each)
                else:
                    own[name] = [*map(copied, held)] if type(held) is list else copied(held)
        return copies[id(item)]

    if deep:
        copies.update({id(x): tensor(x) for x in (*module.parameters(), *module.buffers())})
        copy.deepcopy(module, copies)
    else:
        copied(module)
    for region in (region for region in regions if id(region.callee) in copies):
        copies[id(region.callee)].training = bool(region.training)
    return copies


def local_shape(local: ShardedValue, at: Coordinates | None = None) -> tuple[int, ...]:
    """The shape of the shard on the rank at `at`, or on the first rank."""
    splits = zip(local.value.type.shape, local.layout.dims, strict=True)
    return tuple(Extent(n, split).at(at or defaultdict(int)) if split else n for n, split in splits)


def trace_on_shards(
    callee: Any, args: Any, kwargs: Mapping[str, Any], *, located: bool = False, **options: Any
) -> Program:
    """As `record`, but a failure raises `Rejected`. If `located`, it names the module and line."""
    try:
        return record(callee, args, kwargs, **options)
    except TraceError as error:
        if isinstance(error.__cause__, Rejected):
            raise error.__cause__ from None
        if located:
            raise Rejected(f"The model's own code fails on shards: {error}") from None
        said = str(error.__cause__ or error).strip().partition("\n")[0][:160].rstrip(".")
        raise Rejected(f"its own code fails on shards ({said})") from None


def call_key(call: Op | LocalCall, operands: Sequence[int], at: Coordinates | None = None) -> Any:
    """A call's function and arguments, equal for a traced call and the planned call that it is.

    `operands` numbers the tensors. With `at`, a size that differs between ranks is that rank's.
    """

    def key(leaf: Any) -> Hashable:
        if isinstance(leaf, Operand):
            return operands[leaf.index]
        return repr(leaf.at(at) if at and isinstance(leaf, Extent) else leaf)

    return call.fn, substitute((call.args, sorted(call.kwargs.items())), key)
