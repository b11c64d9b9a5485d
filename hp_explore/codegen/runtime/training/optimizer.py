"""The optimizer, clipping and loss scaling, for gradients that are spread over the ranks."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from hp_explore.codegen.runtime.mesh import MESH
from hp_explore.codegen.runtime.training.engine import engine_of, local, reduced, weights_of
from hp_explore.codegen.runtime.training.precision import compute_in, store_as
from hp_explore.codegen.runtime.training.settings import MASTER_DTYPE


def sharded_optimizer(
    model: torch.nn.Module,
    optimizer: Callable[..., torch.optim.Optimizer],
    *,
    options_of: Callable[[str], dict[str, Any]] | None = None,
    **options: Any,
) -> torch.optim.Optimizer:
    """`optimizer(params, **options)`, with its state sharded as the plan says.

    `options_of(name)` gives a parameter's own options, such as no weight decay. Trained 16-bit
    weights become float32 master weights, and the model goes on computing in 16 bits.
    """
    engine = engine_of(model)
    for dtype in (torch.bfloat16, torch.float16) if MASTER_DTYPE else ():
        if narrow := [p for p in model.parameters() if p.requires_grad and p.dtype == dtype]:
            store_as(model, MASTER_DTYPE or dtype, list(narrow))
            compute_in(model, dtype, list(narrow))

    def make(named: dict[str, Any]) -> torch.optim.Optimizer:
        groups: dict[Any, dict[str, Any]] = {}
        for name, param in named.items():
            own = options_of(name) if options_of and isinstance(name, str) else {}
            # A fused step takes DTensors of one mesh at a time.
            key = repr(own), getattr(param, "device_mesh", None)
            groups.setdefault(key, {"params": [], **own})["params"].append(param)
        is_plain = len(groups) == 1 and not options_of
        return optimizer([*named.values()] if is_plain else [*groups.values()], **options)

    return engine.optimizer(model, make)


@torch.no_grad()
def clip_grad_norm_(model: Any, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
    """Clips by the norm of the unsharded model's gradient, and returns that on every rank."""
    engine, grads, parts = engine_of(model), [], [torch.zeros((), device=MESH.device).double()]
    is_max = (norm_type := float(norm_type)) == math.inf
    for name, param in weights_of(model):
        if param.numel() and (grad := (stepped := engine.stepped(param)).grad) is not None:
            if hasattr(grad, "placements"):  # A stock style may leave it as a partial sum.
                grad = stepped.grad = grad.redistribute(placements=stepped.placements)
            if (own := local(grad)).numel():
                wide = torch.promote_types(own.dtype, torch.float32)
                norm = torch.linalg.vector_norm(own, norm_type, dtype=wide).double()
                parts.append(norm if is_max else norm**norm_type / engine.copies(name, param))
                grads.append(own)
    if is_max:
        total = reduced(torch.stack(parts).max(), MESH.shape, dist.ReduceOp.MAX)
    else:
        total = reduced(torch.stack(parts).sum(), MESH.shape) ** (1 / norm_type)
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for grad in grads:
        grad.mul_(factor)
    return total.float()


class GradScaler(torch.amp.GradScaler):
    """torch's loss scaler, with which all ranks skip a step if a gradient overflows on any."""

    @torch.no_grad()
    def _share_overflow(self, optimizer: torch.optim.Optimizer) -> None:
        params = (param for group in optimizer.param_groups for param in group["params"])
        grads = [local(p.grad) for p in params if p.grad is not None and local(p.grad).numel()]
        overflows = sum((~grad.isfinite().all() for grad in grads), torch.zeros(()))
        if self.is_enabled() and reduced(overflows, MESH.shape) and grads:
            grads[0].fill_(math.inf)

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        self._share_overflow(optimizer)
        super().unscale_(optimizer)

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        self._share_overflow(optimizer)  # A fused optimizer unscales by itself.
        return super().step(optimizer, *args, **kwargs)
