"""Memory and first values for a model that was built on the meta device."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from hp_explore.codegen.runtime.mesh import MESH
from hp_explore.codegen.runtime.rng_streams import next_seed, seeded
from hp_explore.codegen.runtime.training.checkpoint import fill
from hp_explore.codegen.runtime.training.engine import engine_of, reduced

Places = list[tuple[str, Any, str]]  # Each name of one tensor, with its module and attribute.


def places_of_tensors(model: Any) -> dict[torch.Tensor, Places]:
    places: dict[torch.Tensor, Places] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for members in (module.named_parameters, module.named_buffers):
            for key, tensor in members(recurse=False, remove_duplicate=False):
                places.setdefault(tensor, []).append((f"{prefix}.{key}".lstrip("."), module, key))
    return places


def put(places: Places, like: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    is_parameter = isinstance(like, torch.nn.Parameter)
    tensor = torch.nn.Parameter(data, like.requires_grad) if is_parameter else data
    for _, module, key in places:
        setattr(module, key, tensor)
    return tensor


def unwritten(like: torch.Tensor) -> torch.Tensor:
    """Memory with a value that no weight has, so that one which is never written shows."""
    is_integer = not (like.is_floating_point() or like.is_complex() or like.dtype == torch.bool)
    made = torch.empty_like(like.detach(), device=MESH.device)
    return made.fill_(torch.iinfo(like.dtype).max if is_integer else math.nan)


def initialise(model: Any, names: list[str], init: Any) -> None:
    """Runs what sets a tensor in an unsharded model: the code of each module around it."""
    paths = {name.rsplit(".", n)[0] for name in names for n in range(1, name.count(".") + 1)}
    around = [(path, model.get_submodule(path)) for path in sorted({"", *paths}, reverse=True)]
    for _, module in around:
        getattr(module, "reset_parameters", getattr(module, "_reset_parameters", lambda: None))()
    for path, module in around:  # A transformers model initialises the modules inside it.
        outer = [x for p, x in around if f"{path}.".startswith(f"{p}.".lstrip("."))]
        if owner := next((x for x in outer if hasattr(type(x), "_init_weights")), None):
            owner._init_weights(module)
    for _, module in around:
        for adapter in module.lora_A if hasattr(module, "reset_lora_parameters") else ():
            module.reset_lora_parameters(adapter, True)
    for _, module in around if callable(init) else ():
        init(module)


@torch.no_grad()
def materialize(model: Any, init: Callable[[torch.nn.Module], Any] | bool | None = None) -> None:
    """Gives memory to this rank's tensors that are on meta, and computes those of no checkpoint.

    Without `init`, the others are NaN until they are loaded. `init=True` draws them as the model
    does, and a function is then applied as by `model.apply`. Each tensor is drawn whole, one at a
    time, from the first rank's seed: copies agree and shards differ. After the same
    `torch.manual_seed`, every mesh and plan gets the same model.
    """
    engine, places = engine_of(model), places_of_tensors(model)
    seed = torch.tensor(next_seed() * (not any(MESH.here.values())))
    seed = reduced(seed, MESH.shape, dist.ReduceOp.MAX)
    saved = {*model.state_dict()}
    own = {x: put(at, x, unwritten(x)) if x.is_meta else x for x, at in places.items()}
    described = {x: engine.described(at[0][0], own[x]) for x, at in places.items()}
    shapes = {x: engine.whole_shape(at[0][0], x) for x, at in places.items()}
    try:
        # The others stay on meta meanwhile, where drawing them costs nothing.
        for x, at in places.items():
            put(at, x, torch.empty(shapes[x], dtype=x.dtype, device="meta"))
        for index, (x, at) in enumerate(sorted(places.items(), key=lambda each: each[1][0][0])):
            name, is_new = at[0][0], x.is_meta or isinstance(x, torch.nn.Parameter)
            if described[x] is None or not (is_new if init else x.is_meta and name not in saved):
                continue
            meta = getattr(*at[0][1:])
            put(at, x, unwritten(meta))
            with seeded(int(seed) + index):
                initialise(model, [name for name, _, _ in at], init)
            whole = getattr(*at[0][1:])
            if whole.is_meta or whole.isnan().any() or (x.numel() and whole.equal(unwritten(meta))):
                raise ValueError(
                    f"Nothing gives {name} a value. Set it in materialize(model, init), or, if it "
                    "is a buffer, make it with device='cpu'."
                )
            fill(name, described[x], whole)
            put(at, x, meta)
    finally:
        for x, at in places.items():
            for _, module, key in at:
                setattr(module, key, own[x])
