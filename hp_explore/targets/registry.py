"""Targets: ways to turn a per-rank program into something that runs."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from hp_explore.errors import RunError, suggest
from hp_explore.inference.steps import RankProgram
from hp_explore.targets.job import Runnable

ENTRY_POINTS = "hp_explore.targets"
_PHASES = ("expand", "schedule", "compile")


@dataclass(frozen=True, kw_only=True)
class Target:
    """Any of three phases; a phase left out is that of the target named `base`.

    - `expand(rank_program)` rewrites steps that the target lacks into ones that it has.
    - `schedule(rank_program)` orders, merges and overlaps them.
    - `compile(rank_program)` makes the runnable, a function from a job to its outcome.

    A hook that names the parameter `device` ("cpu" or "cuda") or `options` is given it.
    """

    expand: Callable[..., RankProgram] | None = None
    schedule: Callable[..., RankProgram] | None = None
    compile: Callable[..., Runnable] | None = None
    base: str | None = "local"
    description: str = ""

    def __post_init__(self) -> None:
        for phase in _PHASES:
            hook = getattr(self, phase)
            if hook is not None and not callable(hook):
                raise RunError(f"A target's {phase} is a function, not {hook!r:.80}.")


_registered: dict[str, Target] = {}
# Other packages' targets are imported only when they are asked for.
_advertised: dict[str, list[metadata.EntryPoint]] = {}
_started = False


def register(name: str, target: Target) -> None:
    """Make `target` available to `Sharded.run` and the explorer's menu."""
    if not isinstance(name, str) or not name or not isinstance(target, Target):
        raise RunError("Register a target by name, as in register('mine', Target(schedule=f)).")
    if name in names():
        raise RunError(f"There is already a target {name!r}. Unregister it, or use another name.")
    _registered[name] = target


def names() -> list[str]:
    """The built-in targets, then the others."""
    if not _started:
        reset()
    return list(dict.fromkeys([*_registered, *_advertised]))


def get(name: str) -> Target:
    known = names()
    if name not in known:
        raise RunError(
            f"There is no target {name!r}; the targets are {', '.join(known)}."
            + suggest(str(name), known)
        )
    if name in _advertised:
        _registered[name] = _load(name, _advertised[name])
        del _advertised[name]
    return _registered[name]


def description(name: str) -> str:
    """For a menu, so it imports no other package's target."""
    return _registered[name].description if name in _registered else "From another package."


def unregister(name: str) -> None:
    if name not in names():
        get(name)  # Raises, with the names that exist.
    _registered.pop(name, None)
    _advertised.pop(name, None)


def reset() -> None:
    """Go back to the built-in targets and those that installed packages advertise."""
    global _started
    from hp_explore.targets.built_in import BUILT_IN

    _registered.clear()
    _advertised.clear()
    _started = True
    for name, target in BUILT_IN.items():
        register(name, target)
    for point in metadata.entry_points(group=ENTRY_POINTS):
        _advertised.setdefault(point.name, []).append(point)


def _load(name: str, points: list[metadata.EntryPoint]) -> Target:
    claims = [point.value for point in points] + ["hp_explore"] * (name in _registered)
    if len(claims) > 1:
        raise RunError(
            f"The target {name!r} is claimed by {' and '.join(claims)}. Uninstall one of them."
        )
    try:
        target = points[0].load()
    except Exception as error:
        raise RunError(f"Cannot load the target {name!r} from {claims[0]}: {error}") from error
    if not isinstance(target, Target):
        raise RunError(f"{claims[0]} is advertised as the target {name!r}, but is no Target.")
    return target


def lower(
    name: str, rank_program: RankProgram, device: str, options: Mapping[str, Any]
) -> Runnable:
    """Take `rank_program` through the three phases of the target `name`."""
    hooks = _hooks(name)
    wanted = {phase: inspect.signature(hook).parameters for phase, hook in hooks.items()}
    if options and not any("options" in parameters for parameters in wanted.values()):
        raise RunError(f"The target {name!r} takes no options, but got {', '.join(options)}.")
    offered = {"device": device, "options": dict(options)}
    result: Any = rank_program
    for phase, hook in hooks.items():
        result = hook(result, **{key: offered[key] for key in offered if key in wanted[phase]})
        if not (callable(result) if phase == "compile" else isinstance(result, RankProgram)):
            kind = "a function" if phase == "compile" else "the per-rank program"
            raise RunError(
                f"The {phase} of target {name!r} must return {kind}, not {result!r:.80}."
            )
    return result


def _hooks(name: str) -> dict[str, Callable[..., Any]]:
    line = {name: get(name)}
    while (base := line[next(reversed(line))].base) is not None:
        if base in line:
            raise RunError(f"Targets inherit in a circle: {' -> '.join([*line, base])}.")
        line[base] = get(base)
    hooks = {}
    for phase in _PHASES:
        if found := [hook for target in line.values() if (hook := getattr(target, phase))]:
            hooks[phase] = found[0]
    if "compile" not in hooks:
        raise RunError(f"The target {name!r} has no compile phase and no base to take it from.")
    return hooks
