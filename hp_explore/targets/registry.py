"""Targets: ways to turn a per-rank program into something that runs."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from hp_explore.errors import RunError, suggest
from hp_explore.inference.steps import RankProgram
from hp_explore.inference.verify import read_too_early
from hp_explore.targets.job import Runnable

ENTRY_POINTS = "hp_explore.targets"
_PHASES = ("expand", "schedule", "compile")


@dataclass(frozen=True, kw_only=True)
class Target:
    """A way to run plans, in three phases. One that is left out is inherited from `base`.

    - `expand(rank_program)` rewrites steps that the target lacks into ones that it has.
    - `schedule(rank_program)` orders, merges and overlaps them.
    - `compile(rank_program)` makes the runnable, a function from a job to its outcome.

    A hook that names the parameter `device` ("cpu" or "cuda") or `options` is given it. The phases
    share one dict of options: pop your own, since the built-in ones refuse what they do not know.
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


class Registry:
    """The targets by name: the built-in ones, those of installed packages, and your own."""

    def __init__(self) -> None:
        self._targets: dict[str, Target] = {}
        # Other packages' targets are imported only when they are asked for.
        self._advertised: dict[str, list[metadata.EntryPoint]] = {}
        self._has_started = False

    def register(self, name: str, target: Target) -> None:
        """Make `target` available to `Sharded.run` and the explorer's menu."""
        if not isinstance(name, str) or not name or not isinstance(target, Target):
            raise RunError("Register a target by name, as in register('mine', Target(schedule=f)).")
        if name in self.names():
            raise RunError(
                f"There is already a target {name!r}. Unregister it, or use another name."
            )
        self._targets[name] = target

    def names(self) -> list[str]:
        """The built-in targets, then the others."""
        if not self._has_started:
            self.reset()
        return list(self._targets | self._advertised)

    def get(self, name: str) -> Target:
        self._require(name)
        if name in self._advertised:
            self._targets[name] = self._load(name)
            del self._advertised[name]
        return self._targets[name]

    def describe(self, name: str) -> str:
        """The target's line in a menu. This imports no other package's target."""
        self._require(name)
        return self._targets[name].description if name in self._targets else "From another package"

    def unregister(self, name: str) -> None:
        self._require(name)
        self._targets.pop(name, None)
        self._advertised.pop(name, None)

    def reset(self) -> None:
        """Go back to the built-in targets and those that installed packages advertise."""
        from hp_explore.targets.built_in import BUILT_IN

        self._targets, self._advertised, self._has_started = dict(BUILT_IN), {}, True
        for point in metadata.entry_points(group=ENTRY_POINTS):
            self._advertised.setdefault(point.name, []).append(point)

    def _require(self, name: str) -> None:
        if name not in (known := self.names()):
            raise RunError(
                f"There is no target {name!r}; the targets are {', '.join(known)}."
                + suggest(str(name), known)
            )

    def _load(self, name: str) -> Target:
        points = self._advertised[name]
        claims = [point.value for point in points] + ["hp_explore"] * (name in self._targets)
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


target_registry = Registry()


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
    if len(hooks) > 1:  # A hook may reorder the steps in place, and the user's stay as they are.
        result = dataclasses.replace(rank_program, steps=list(rank_program.steps))
    for phase, hook in hooks.items():
        result = hook(result, **{key: offered[key] for key in offered if key in wanted[phase]})
        if not (callable(result) if phase == "compile" else isinstance(result, RankProgram)):
            kind = "a function" if phase == "compile" else "the per-rank program"
            raise RunError(
                f"The {phase} of target {name!r} must return {kind}, not {result!r:.80}."
            )
        if phase != "compile" and (early := read_too_early(result)):
            raise RunError(
                f"The {phase} of target {name!r} gives a program that reads {early.value.name} as "
                f"{early.layout} before a step has made it."
            )
    return result


def lineage(name: str) -> dict[str, Target]:
    """The target `name`, its base, and so on."""
    line = {name: target_registry.get(name)}
    while (base := line[next(reversed(line))].base) is not None:
        if base in line:
            raise RunError(f"Targets inherit in a circle: {' -> '.join([*line, base])}.")
        line[base] = target_registry.get(base)
    return line


def _hooks(name: str) -> dict[str, Callable[..., Any]]:
    line = lineage(name)
    hooks = {}
    for phase in _PHASES:
        if found := [hook for target in line.values() if (hook := getattr(target, phase))]:
            hooks[phase] = found[0]
    if "compile" not in hooks:
        raise RunError(f"The target {name!r} has no compile phase and no base to take it from.")
    return hooks
