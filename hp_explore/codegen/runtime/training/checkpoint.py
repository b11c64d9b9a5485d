"""The state of a model and its optimizer, as `torch.distributed.checkpoint` takes it."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from hp_explore.codegen.runtime.training.engine import engine_of, local, weights_of


def pieces_held(tensor: Any) -> Iterator[tuple[tuple[slice, ...], torch.Tensor]]:
    """Each block that this rank holds of a tensor: where it lies in the whole, and its data."""
    if not hasattr(tensor, "__create_chunk_list__"):
        yield (), tensor.detach()
        return
    for chunk in tensor.__create_chunk_list__():
        if chunk.sizes.numel():
            ends = zip(chunk.offsets, chunk.sizes, strict=True)
            data = tensor.blocks[chunk.offsets] if hasattr(tensor, "blocks") else local(tensor)
            yield tuple(slice(start, start + size) for start, size in ends), data.detach()


@torch.no_grad()
def fill(name: str, tensor: Any, source: Any) -> None:
    """Copies this rank's part of `source`, which is whole or sharded as `tensor` is."""
    shape = source.get_shape() if hasattr(source, "get_shape") else list(source.shape)
    if shape != list(tensor.shape):
        raise ValueError(f"{name} has shape {shape} there, and {list(tensor.shape)} in the model.")
    if local(tensor).is_meta:
        raise ValueError(f"{name} is on the meta device. Call materialize(model) first.")
    is_sharded = hasattr(source, "__create_chunk_list__")
    theirs = {repr(place): data for place, data in pieces_held(source)} if is_sharded else {}
    for place, data in pieces_held(tensor):
        if is_sharded and repr(place) not in theirs:
            raise ValueError(f"{name} is sharded in another way. Load it with dcp.load.")
        data.copy_(theirs[repr(place)] if is_sharded else source[place or ...])


def optimizer_entries(model: Any, optimizer: Any) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    engine = engine_of(model)
    groups = {param: group for group in optimizer.param_groups for param in group["params"]}
    for name, param in weights_of(model):
        if param.requires_grad and (stepped := engine.stepped(param)) in groups:
            yield name, stepped, groups[stepped]


def blank_states(optimizer: Any, params: list[Any]) -> dict[Any, dict[str, Any]]:
    """The state that the optimizer would make for these parameters, by a step that moves none."""
    if not params:
        return {}
    every = [param for group in optimizer.param_groups for param in group["params"]]
    grads, rates = [p.grad for p in every], [group["lr"] for group in optimizer.param_groups]
    for param in every:
        param.grad = None
    for param in params:
        param.grad = torch.zeros_like(param)
    for group in optimizer.param_groups:
        group["lr"] = group["lr"] * 0
    optimizer.step()
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
    for param, grad in zip(every, grads, strict=True):
        param.grad = grad
    return {param: optimizer.state.pop(param, {}) for param in params}


def state_dict(model: Any, optimizer: Any = None) -> dict[str, Any]:
    """The model's tensors by name, and the optimizer's under `optimizer.`. All ranks call it.

    `dcp.save` writes it, and `dcp.load` fills it from a checkpoint of any mesh or plan.
    """
    engine = engine_of(model)
    entries = list(optimizer_entries(model, optimizer)) if optimizer else []
    blank = blank_states(optimizer, [p for _, p, _ in entries if not optimizer.state.get(p)])
    state = {name: engine.described(name, x) for name, x in model.state_dict().items()}
    for name, param, group in entries:
        for key, value in blank.get(param, optimizer.state.get(param)).items():
            if isinstance(value, torch.Tensor) and value.shape == param.shape:
                value = engine.described(name, value, of_optimizer=True)
            state[f"optimizer.{name}.{key}"] = value
        options = {key: value for key, value in group.items() if key != "params"}
        state[f"optimizer.{name}"] = (param not in blank, options)  # dcp keeps a tuple whole.
    return {name: value for name, value in state.items() if value is not None}


def load_state_dict(model: Any, state: Mapping[str, Any], optimizer: Any = None) -> None:
    """Takes what `state_dict` gave and `dcp.load` filled, or the whole tensors of a model."""
    own = state_dict(model)
    known = {*own, *dict(model.named_parameters(remove_duplicate=False))}
    known |= {*dict(model.named_buffers(remove_duplicate=False))}
    extra = [name for name in state if name not in known and not name.startswith("optimizer.")]
    entries = list(optimizer_entries(model, optimizer)) if optimizer else []
    needed = [*own, *(f"optimizer.{name}" for name, _, _ in entries)]
    if (missing := [name for name in needed if name not in state]) or extra:
        raise ValueError(f"The state lacks {missing[:5]}, and has {extra[:5]} in excess.")
    for name, tensor in own.items():
        fill(name, tensor, state[name])
    blank = blank_states(optimizer, [p for _, p, _ in entries if not optimizer.state.get(p)])
    for name, param, group in entries:
        has_stepped, options = state[f"optimizer.{name}"]
        group.update(options)
        kept = blank[param] if param in blank else optimizer.state.pop(param)
        for key, value in kept.items():
            saved = state.get(f"optimizer.{name}.{key}")
            if not isinstance(value, torch.Tensor):
                kept[key] = saved
            elif value.shape == param.shape:
                fill(name, engine_of(model).described(name, value, of_optimizer=True), saved)
            else:
                fill(name, value, saved)
        if has_stepped:
            optimizer.state[param] = kept
