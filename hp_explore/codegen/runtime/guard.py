"""The guard before each call: it checks the model, its arguments, its state and the mode."""

import functools
import inspect
import itertools
import types
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist

from hp_explore.codegen.runtime.current_call import CALL, in_call
from hp_explore.codegen.runtime.install import CONSTANTS, FIRST_NAMES, KEPT, STORED
from hp_explore.codegen.runtime.mesh import MESH
from hp_explore.codegen.runtime.value_checks import require
from hp_explore.graph.state_values import UNSET, any_like, state_at, summary
from hp_explore.graph.torch_private import version_of

AGAIN = "or trace and export again."
NONE: Mapping[str, Any] = types.MappingProxyType({})


class TracedCall(NamedTuple):
    """The facts of the traced call, and how far another call may differ from it."""

    arguments: dict[str, Any]  # Any other must be at its default.
    modules: Mapping[str, Sequence[str]] = NONE  # By kind.
    sizes: Mapping[str, range] = NONE  # On a rank.
    why_fixed: str = ""
    equal_on: Sequence[str] = ()  # The axes along which all ranks need the same sizes.
    frozen: Sequence[str] = ()
    tied: Sequence[Sequence[str]] = ()
    training: bool | None = None  # The mode of all modules but those in `other_mode`.
    other_mode: Container[str] = ()
    state: Sequence[tuple[Sequence[str], str, Any]] = ()  # Modules, a path in each, its value.
    caches: Sequence[tuple[Sequence[str], str, Any]] = ()  # These are emptied before each call.
    unchecked: Mapping[str, str] = NONE  # Condition: module.
    autocast: str = ""  # If its casts are written out: its dtype around the call, or "off".
    others: Sequence[Any] = ()  # Records of calls with other arguments, which the file takes too.


def require_model(model: Any, traced: TracedCall) -> None:
    """Raises unless `model` has the traced modules, and the same tied parameters."""
    if "parallel_plan" in getattr(model, "__dict__", ()):
        raise ValueError("This model is parallelized already. Pass an unsharded one.")
    if not isinstance(model, torch.nn.Module):
        return
    modules = dict(model.named_modules(remove_duplicate=False))
    for kind, names in traced.modules.items():
        for name in names:
            if (got := summary(modules.get(name, UNSET))) != kind:
                raise ValueError(
                    f"{name or 'The model'} is {got}, but was {kind} when it was traced. "
                    f"Pass the model that this file was made for, {AGAIN}"
                )
    require_ties(dict(model.named_parameters(remove_duplicate=False)), traced.tied)


def require_ties(params: Mapping[str, torch.Tensor], tied: Sequence[Sequence[str]]) -> None:
    firsts = {name: names[0] for names in tied for name in names}
    names: dict[int, str] = {}
    for name, param in params.items():
        first = firsts.get(name, name)
        if params.get(first) is not param:
            raise ValueError(
                f"{name} and {first} were one tensor when traced, and are now two. to_empty() and "
                f"load_state_dict(assign=True) undo ties: tie them again, {AGAIN}"
            )
        if names.setdefault(id(param), first) != first:
            raise ValueError(
                f"{name} is tied to {names[id(param)]}, but was not when traced. Untie it, {AGAIN}"
            )


class Guard:
    """The guard that `parallelize` keeps on a model. It finds modules by name, in a copy too."""

    def __init__(self, model: Any, traced: TracedCall, engine: Any) -> None:
        self.traced, self.engine, self.grid = traced, engine, MESH.grid
        self.constants, self.kept, self.frozen = dict(CONSTANTS), dict(KEPT), set(traced.frozen)
        self.function = None if isinstance(model, torch.nn.Module) else model
        modules = () if self.function else model.named_modules(remove_duplicate=False)
        names: dict[str, int] = {}
        for name, module in modules:
            vars(module).setdefault("traced_as", []).append(name)
            names[name] = len(names)
        firsts: dict[torch.Tensor, str] = {}
        for members in () if self.function else (model.named_parameters, model.named_buffers):
            for name, tensor in members(remove_duplicate=False):
                FIRST_NAMES[name] = firsts.setdefault(tensor, name)
        own = [name for name in STORED if STORED[name].is_weight and name not in CONSTANTS]
        self.weights = sorted(own, key=lambda name: names.get(name.rpartition(".")[0], 0))
        self.needed = [name for each in traced.modules.values() for name in each if name in names]

    def __deepcopy__(self, memo: Any) -> Self:
        made = object.__new__(type(self))
        vars(made).update(vars(self), engine=self.engine.unattached())
        return made

    def __reduce__(self) -> Any:
        raise TypeError("A parallelized model cannot be pickled. Save its state_dict() instead.")

    def modules(self, model: Any) -> dict[str, Any]:
        """The model's modules by their traced names, whatever has wrapped them since."""
        if self.function:
            return {"": self.function}
        found = {name: each for each in model.modules() for name in vars(each).get("traced_as", ())}
        if gone := next((name for name in self.needed if name not in found), None):
            raise ValueError(f"{gone} was replaced after parallelize(). Put it back, {AGAIN}")
        return found

    def engine_for(self, model: Any) -> Any:
        self.engine.reshard(model)
        self.follow_weights(model, self.modules(model))
        return self.engine

    def follow_weights(self, model: Any, modules: Mapping[str, Any]) -> None:
        """Checks the weights that the model has now, and hooks their gradient reductions."""

        def current(names: Iterable[str]) -> dict[str, torch.Tensor]:
            places = ((name, name.rpartition(".")) for name in names)
            return {n: getattr(modules[at], key) for n, (at, _, key) in places if at in modules}

        weights = {
            name: x
            for name, x in self.constants.items()
            if name in STORED and STORED[name].is_weight
        }
        weights |= current(self.weights)
        for name, weight in weights.items():
            STORED[name].require(name, weight)
            if weight.requires_grad and STORED[name].is_here and name in self.frozen:
                raise ValueError(
                    f"{name} was frozen when the model was traced, so the plan does not reduce "
                    f"its gradient. Freeze it, {AGAIN}"
                )
        require_ties(weights | current(itertools.chain(*self.traced.tied)), self.traced.tied)
        known = set(weights.values())
        for name, param in () if self.function else model.named_parameters():
            if param.requires_grad and param not in known:
                raise ValueError(
                    f"{name} is no parameter of the traced model, so the plan does not "
                    f"reduce its gradient. Remove or freeze it, {AGAIN}"
                )
        self.engine.attach(weights)

    def before_call(self, model: Any, pairs: Callable[[TracedCall], Any]) -> dict[str, int]:
        """Runs every check, and gives the facts of the call. `pairs` has arguments and patterns."""
        if not torch.equal(MESH.grid, self.grid):
            raise ValueError(
                "parallelize() has since been called with other ranks, and a file serves one "
                "mesh. Import a copy of the file for each mesh."
            )
        CONSTANTS.update(self.constants)
        facts = closest_call(pairs, [self.traced, *self.traced.others])
        self.engine.before_call()
        modules = self.modules(model)
        self.follow_weights(model, modules)
        require_state(modules, self.traced)
        require_autocast(self.traced)
        require_conditions(model, self.traced)
        for name, (original, version) in self.kept.items():
            if version_of(original) != version:
                raise ValueError(
                    f"{name} was changed after parallelize() had copied it. Change "
                    f"CONSTANTS[{name!r}] instead, or make it a buffer of the model."
                )
        return facts


def closest_call(pairs: Callable[[TracedCall], Any], calls: list[TracedCall]) -> dict[str, int]:
    """Which of the traced calls this one is like, and its sizes. It raises if it is like none."""

    def unlike(traced: TracedCall) -> int:
        return sum((got is None) != (want is None) for got, want in flat(pairs(traced)))

    def flat(given: Mapping[str, Any]) -> Iterable[tuple[Any, Any]]:
        for got, want in given.values():
            is_dict = isinstance(got, dict) and isinstance(want, dict)
            yield from ((got.get(k), want.get(k)) for k in got | want) if is_dict else [(got, want)]

    errors = []
    for traced in sorted(calls, key=unlike) if calls[1:] else calls:
        try:
            sizes = require_arguments(pairs(traced), traced)
        except ValueError as error:
            errors.append(error)
            continue
        if traced.equal_on and not CALL.sizes_agree:
            require_equal_shards(sizes, traced)
        require_sizes(sizes, traced)
        return {"like": [*map(id, calls)].index(id(traced)), **sizes}
    raise errors[0]


def require_arguments(given: dict[str, tuple[Any, Any]], traced: TracedCall) -> dict[str, int]:
    seen: dict[str, int] = {}
    for name, (got, want) in given.items():
        require(name, got, want, seen, traced.why_fixed)
    return seen


def require_equal_shards(seen: dict[str, int], traced: TracedCall) -> None:
    own = [seen[name] for name in traced.sizes]
    ends = torch.tensor([own, [-size for size in own]], device=MESH.device)
    for axis in traced.equal_on:
        dist.all_reduce(ends, dist.ReduceOp.MAX, MESH.groups[axis].process_group)
    for name, most, least in zip(traced.sizes, *ends.tolist(), strict=True):
        if most != -least:
            raise ValueError(
                f"The {name} size is {-least} on one rank and {most} on another, but this "
                "plan needs equal shards. Pad the batch, or drop an uneven last one."
            )


def require_sizes(seen: dict[str, int], traced: TracedCall) -> None:
    for name, allowed in traced.sizes.items():
        if seen[name] not in allowed:
            raise ValueError(
                f"The {name} size is {seen[name]} on this rank, but this file is known to be "
                f"right only from {allowed[0]} to {allowed[-1]}, in steps of {allowed.step}. "
                "Trace and export again at this size."
            )


def require_state(modules: Mapping[str, Any], traced: TracedCall) -> None:
    for name, module in modules.items() if traced.training is not None else ():
        if module.training != (training := traced.training != (name in traced.other_mode)):
            raise ValueError(
                f"This file was made with {name or 'the model'} in "
                f"{'train' if training else 'eval'}() mode, and is not known to be right in "
                f"the other. Switch back, {AGAIN}"
            )
    for names, path, empty in traced.caches:
        for name in filter(modules.__contains__, names):
            inside, _, key = path.rpartition(".")
            owner = state_at(modules[name], inside)
            if empty == {}:
                state_at(owner, key).clear()
            elif empty is None:
                setattr(owner, key, None)
            else:
                vars(owner).pop(key, None)
    for names, path, want in traced.state:
        for name in filter(modules.__contains__, names):
            got = summary(value := state_at(modules[name], path))
            if want not in (got, any_like(value)) and repr(got) != repr(want):
                raise ValueError(
                    f"{name}{'.' * bool(name)}{path} is {got!r:.200}, but the traced code read "
                    f"{want!r:.200} there. Set it back, {AGAIN} A number that is to change "
                    "belongs in a buffer."
                )


def require_autocast(traced: TracedCall) -> None:
    if traced.autocast and torch.is_autocast_enabled(MESH.device.type):
        dtype = torch.get_autocast_dtype(MESH.device.type)
        if str(dtype) != traced.autocast:
            raise ValueError(
                f"Autocast is {dtype} around this call, and was {traced.autocast} around the "
                f"traced one, whose casts are written out. Leave the autocast block, {AGAIN}"
            )


def require_conditions(model: Any, traced: TracedCall) -> None:
    """Raises under a dtype, device or grad mode in which some module makes other calls."""
    if not traced.unchecked:
        return
    weights = model.parameters() if isinstance(model, torch.nn.Module) else ()
    dtypes = {vars(model).get("runs_in_dtype") or weight.dtype for weight in weights}
    now = {MESH.device.type, *map(str, dtypes)}
    if torch.is_autocast_enabled(MESH.device.type) and not traced.autocast:
        now.add(str(torch.get_autocast_dtype(MESH.device.type)))
    if not torch.is_grad_enabled():
        now.add("no_grad")
    for condition in now & traced.unchecked.keys():
        raise ValueError(
            f"With {condition}, {traced.unchecked[condition]} makes other calls than it did when "
            "it was traced. Run it as it was traced, or trace and export again like this."
        )


def guarded(model: Any, forward: Any, traced: TracedCall, engine: Any) -> Any:
    """The model, or the traced function's `forward`, with the check before each call."""
    guard = Guard(model, traced, engine)
    signature = inspect.signature(forward)

    def check(owner: Any, args: Any, kwargs: Any) -> dict[str, int]:
        given = signature.bind_partial(*args, **kwargs).arguments

        def pairs(like: TracedCall) -> dict[str, tuple[Any, Any]]:
            found = {}
            for name in like.arguments | given:
                parameter = signature.parameters[name]
                nothing: dict[Any, Any] = {parameter.VAR_POSITIONAL: (), parameter.VAR_KEYWORD: {}}
                unset = None if parameter.default is parameter.empty else parameter.default
                default = nothing.get(parameter.kind, unset)
                found[name] = given.get(name, default), like.arguments.get(name, default)
            return found

        return owner.parallel_plan.before_call(owner, pairs)

    body: Callable[..., Any] = forward if guard.function else forward.__func__

    @functools.wraps(body)
    def call(*args: Any, **kwargs: Any) -> Any:
        eager = torch.compiler.disable(check) if torch.compiler.is_compiling() else check
        owner, given = (call, args) if guard.function else (args[0], args[1:])
        with in_call(**eager(owner, given, kwargs), is_running=True):
            if not traced.autocast:
                return body(*args, **kwargs)
            with torch.autocast(MESH.device.type, enabled=False):
                return body(*args, **kwargs)

    result = call if guard.function else model
    vars(result)["parallel_plan"] = guard
    if not guard.function:
        model.forward = types.MethodType(call, model)
    guard.follow_weights(result, guard.modules(result))
    return result
