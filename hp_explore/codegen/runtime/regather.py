"""FSDP (ZeRO 3): an all-gathered parameter is freed after use, and gathered again in backward."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hp_explore.codegen.runtime.autograd import Hop, along, redistribute
from hp_explore.codegen.runtime.collectives import all_gather


class Regathered:
    """An all-gathered parameter that is freed, and gathered again when backward needs it."""

    def __init__(self, part: torch.Tensor, hops: Sequence[Hop]) -> None:
        self.part, self.hops = part.detach(), hops
        self.gathered: torch.Tensor | None = None

    def fetch(self) -> torch.Tensor:
        if self.gathered is None:
            self.gathered = along(self.hops, self.part)
        return self.gathered

    def release(self, grad: torch.Tensor) -> torch.Tensor:
        self.fetch()  # Other ranks may have needed it, even if this one did not.
        self.gathered = None
        return grad


GATHERED: weakref.WeakKeyDictionary[torch.UntypedStorage, Regathered] = weakref.WeakKeyDictionary()


def redistribute_twice(
    part: torch.Tensor, *hops: Hop, backward: Sequence[Hop] = ()
) -> torch.Tensor:
    """As `redistribute`, but the result is freed, and `hops` run again in the backward pass."""
    again = Regathered(part, hops)
    gathered = redistribute(part, *hops, backward=[again.release, *backward])
    if gathered.numel():
        GATHERED[gathered.untyped_storage()] = again
    return gathered


def all_gather_twice(part: torch.Tensor, *, backward: Any, **options: Any) -> torch.Tensor:
    """As `all_gather`, but the result is freed, and gathered again in the backward pass."""
    there, back = (functools.partial(hop, **options) for hop in (all_gather, backward))
    return redistribute_twice(part, there, backward=[back])


def regathering(forward: Callable[..., Any]) -> Callable[..., Any]:
    def pack(x: torch.Tensor) -> Any:
        again = GATHERED.get(x.untyped_storage()) if x.layout == torch.strided else None
        return (again, x.shape, x.stride(), x.storage_offset()) if again else x.detach()

    def unpack(saved: Any) -> torch.Tensor:
        return saved[0].fetch().as_strided(*saved[1:]) if isinstance(saved, tuple) else saved

    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return forward(*args, **kwargs)

    return call
