"""Refusals of calls that the generated code is not known to be right for."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

READS = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "equal", "allclose")


class Like:
    """Stands for a tensor of this dtype and shape. None is any size, and so is any dtype."""

    def __init__(self, dtype: torch.dtype | None, *shape: int | None, grad: bool = True) -> None:
        self.dtype, self.shape, self.grad = dtype, shape, grad

    def __repr__(self) -> str:
        sizes = ", ".join("any" if size is None else str(size) for size in self.shape)
        return f"a tensor of shape [{sizes}]" + (f" and {self.dtype}" if self.dtype else "")

    def fits(self, got: Any) -> bool:
        return (
            isinstance(got, torch.Tensor)
            and self.dtype in (None, got.dtype)
            and len(got.shape) == len(self.shape)
            and all(want in (None, size) for size, want in zip(got.shape, self.shape, strict=True))
        )


def require(name: str, got: Any, want: Any) -> None:
    """Raise unless `got` is what was traced. `...` stands for an object that is not compared."""
    if isinstance(want, Like):
        same = want.fits(got)
        if same and not want.grad and got.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, but did not when it was traced, so the plan does "
                "not complete its gradient. Detach it, or trace and export again."
            )
    elif isinstance(want, dict):
        held = got if isinstance(got, Mapping) else getattr(got, "__dict__", None)
        same = held is not None and set(held) == set(want)
        for key in want if held and same else ():
            require(f"{name}[{key!r}]", held[key], want[key])
    elif isinstance(want, tuple | list):
        same = isinstance(got, tuple | list) and len(got) == len(want)
        for index in range(len(want) if same else 0):
            require(f"{name}[{index}]", got[index], want[index])
    elif want is ...:
        same = got is not None
    else:
        same = not isinstance(got, torch.Tensor) and (got == want or repr(got) == repr(want))
    if not same:
        shown = Like(got.dtype, *got.shape) if isinstance(got, torch.Tensor) else got
        raise ValueError(
            f"{name} is {shown!r:.200} on this rank, but this file was made for {want!r:.200}. "
            "Pass that, or trace and export again."
        )


def guard(**arguments: tuple[Any, Any]) -> None:
    """Each is given as (what it is now, what it was when traced)."""
    for name, (got, want) in arguments.items():
        require(name, got, want)


def same_as_traced(got: Any, want: Any, where: str) -> None:
    """Python read a tensor's value while it was traced, and went on by what it read."""
    if got != want and repr(got) != repr(want):
        raise ValueError(
            f"{where}Python read {want!r:.80} here when this was traced, and these inputs give "
            f"{got!r:.80}. Trace and export again with them."
        )


def reading(values: list[Any], where: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which must read these values from tensors. `...` stands for any."""

    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kw: Any = None) -> Any:
            got = func(*args, **kw or {})
            if getattr(func, "__name__", "") in READS:
                want = next(expected, "nothing")
                same_as_traced(got, got if want is ... else want, where)
            return got

    def call(*args: Any, **kwargs: Any) -> Any:
        with Reads():
            return function(*args, **kwargs)

    expected = iter(values)
    return call


def checked(
    forward: Callable[..., Any], traced: dict[str, Any], training: bool | None = None
) -> Callable[..., Any]:
    """`forward`, for arguments like `traced`, the others at their defaults, and that mode."""
    signature = inspect.signature(forward)
    parameters = signature.parameters.values()
    nothing = {inspect.Parameter.VAR_POSITIONAL: (), inspect.Parameter.VAR_KEYWORD: {}}
    defaults = {p.name: nothing.get(p.kind, p.default) for p in parameters}
    by_position = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    wanted = {name: v for name, v in defaults.items() if v is not inspect.Parameter.empty} | traced

    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(by_position, args, strict=False)) | kwargs
        if len(args) > len(by_position) or any(name not in defaults for name in kwargs):
            given = dict(signature.bind(*args, **kwargs).arguments)
        for name, want in wanted.items():
            if name in given or name in traced:
                require(name, given.get(name, defaults[name]), want)
        if training is not None and args[0].training != training:
            raise ValueError(
                f"This file was made for {'train' if training else 'eval'}() mode, and the model "
                "takes other steps in the other one. Switch back, or trace and export again."
            )
        return forward(*args, **kwargs)

    return call
