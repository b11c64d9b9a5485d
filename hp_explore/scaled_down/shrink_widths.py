"""A narrower copy of a module, on the meta device. Counts of heads and experts stay as they are.

Which numbers are widths is guessed from their names. The copy is traced and compared with the
original afterwards, so a wrong guess costs an attempt and nothing else.
"""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hp_explore.capture.example_inputs import resized
from hp_explore.capture.hub.load import build_on_meta, is_config, is_hub_model
from hp_explore.graph.torch_private import own_tensors

SMALLEST_CHANGED = 32
_VOCABULARY = 256
_COUNT = re.compile(r"heads?$|experts?$|groups?$|layers?$|top_?k|stride|_idx$|_index$|_id$|seed")
_WIDTH = re.compile(r"(^|_)(sizes?|dims?|width|rank|channels|embd|inner)($|_)|^d_")
_NO_WIDTH = re.compile(r"image|patch|kernel|window|chunk|block|bucket|group|cache|num_channels")


def congruent(size: int, multiple: int, least: int) -> int:
    """The smallest size from `least` up that leaves the same remainder; never a larger one."""
    least = max(least, multiple)
    return min(size, least + (size - least) % multiple)


@dataclass(frozen=True)
class Scale:
    """How sizes shrink. Widths are divided by `factor`, so their sums and ratios still hold."""

    factor: int
    multiple: int  # One that does not divide keeps its remainder by this number of ranks.
    tokens: tuple[int, int] = (1, 1)  # The sequence length, before and after.

    def width(self, size: int) -> int:
        if size < SMALLEST_CHANGED or size < 2 * self.factor:
            return size
        if size % self.factor == 0:
            return size // self.factor
        return congruent(size, self.multiple, size // self.factor)

    def setting(self, name: str, setting: Any) -> Any:
        """The value of a config's field in the narrower model."""
        if isinstance(setting, list | tuple) and all(type(item) is int for item in setting):
            return type(setting)(self.setting(name, item) for item in setting)
        if type(setting) is not int:
            return setting
        if "vocab_size" in name:
            return congruent(setting, self.multiple, _VOCABULARY)
        if re.search("sliding_window$|attention_chunk", name) and 0 < setting <= self.tokens[0]:
            return max(2, setting * self.tokens[1] // self.tokens[0])  # Its mask is still made.
        return self.width(setting) if _is_width(name) else setting


def _is_width(name: str) -> bool:
    return bool(_WIDTH.search(name)) and not (_NO_WIDTH.search(name) or _COUNT.search(name))


def narrowest_width(model: Any) -> int | None:
    """The smallest width that scaling would change, which is often the size of a head."""
    sizes = []
    for holder in _holders(model):
        fields = {name: size for name, size in vars(holder).items() if type(size) is int}
        sizes += [size for name, size in fields.items() if _is_width(name)]
    sizes += [size for weight in model.parameters() for size in weight.shape]
    return min((size for size in sizes if size >= SMALLEST_CHANGED), default=None)


def rebuilt(model: Any, scale: Scale) -> nn.Module | None:
    """A Hugging Face model from its narrowed config, with the original's modes and dtypes."""
    if not is_hub_model(model):
        return None
    config = copy.deepcopy(model.config)
    parts = list(_configs(config))
    for part in parts:
        vars(part).update({name: scale.setting(name, item) for name, item in vars(part).items()})
    vocabulary = getattr(config.get_text_config(), "vocab_size", None) or 0
    for part in parts if vocabulary else ():
        for name, token in vars(part).items():
            if re.search("_token_(id|index)$", name) and type(token) is int and token > 0:
                vars(part)[name] = token % vocabulary
    small = build_on_meta(type(model), config)
    for name, module in small.named_modules():
        original = model.get_submodule(name)
        module.training = original.training
        for tensors, originals in zip(own_tensors(module), own_tensors(original), strict=True):
            for key, tensor in tensors.items():
                if tensor is not None:
                    tensor.requires_grad = False
                    tensor.data = tensor.data.to(originals[key].dtype)
                    tensor.requires_grad = originals[key].requires_grad
    return small


def copied(model: nn.Module, scale: Scale) -> nn.Module:
    """A copy of any module, with narrower tensors and size attributes. No weight is read."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        params, buffers = own_tensors(module)
        for tensor in (*params.values(), *buffers.values(), *vars(module).values()):
            if isinstance(tensor, torch.Tensor):
                memo[id(tensor)] = _narrowed(tensor, scale)
    small = copy.deepcopy(model, memo)
    widths = {size for weight in model.parameters() for size in weight.shape}

    def narrowed(item: Any) -> Any:
        if type(item) in (tuple, list, torch.Size) and all(type(size) is int for size in item):
            return type(item)(map(narrowed, item))
        is_width = type(item) is int and item > 0 and any(width % item == 0 for width in widths)
        return scale.width(item) if is_width else item

    for holder in _holders(small):
        fields = vars(holder)
        fields |= {key: narrowed(item) for key, item in fields.items() if not _COUNT.search(key)}
        if isinstance(holder, nn.Embedding) and holder.padding_idx:
            holder.padding_idx %= len(holder.weight)
    return small


def _narrowed(tensor: torch.Tensor, scale: Scale) -> torch.Tensor:
    shape = [scale.width(size) for size in tensor.shape]
    if isinstance(tensor, nn.Parameter):
        empty = torch.empty(shape, dtype=tensor.dtype, device="meta")
        return nn.Parameter(empty, tensor.requires_grad)
    smaller = resized(tensor, shape)
    return smaller if smaller.is_meta else smaller.cpu()


def _configs(config: Any) -> Iterator[Any]:
    yield config
    for part in vars(config).values():
        if is_config(part):
            yield from _configs(part)


def _holders(model: nn.Module) -> list[Any]:
    """The modules, and the objects with settings that they keep, each once."""
    found: dict[int, Any] = {}
    for module in model.modules():
        found[id(module)] = module
        for item in vars(module).values():
            if hasattr(item, "__dict__") and not (callable(item) or torch.is_tensor(item)):
                found[id(item)] = item
    return list(found.values())
