"""Finds the Python state that an exported file must compare with the traced values.

A number may change to another number if the code only passes it to torch calls, in source that the
file keeps, and their layouts do not depend on it. All else that was read is compared on each call.
"""

from collections.abc import Iterable
from typing import Any

from hp_explore.capture.state.reads import value_of
from hp_explore.capture.watch import ArgumentUse
from hp_explore.codegen.file.contents import StateValue
from hp_explore.codegen.guards.other_sizes import OtherSizes
from hp_explore.codegen.select import Selector
from hp_explore.errors import PlanError
from hp_explore.graph.program import Call, StateRead
from hp_explore.graph.state_values import UNSET, any_like
from hp_explore.inference.steps import Compute, steps_of_kind

_ARITHMETIC = frozenset({"mul", "div", "rdiv", "add", "sub", "rsub", "pow"})
_SIZED_BY_FLOATS = ("interpolate", "upsample", "arange", "range", "fractional_max_pool")


class StateGuards:
    def __init__(self, selector: Selector, other_sizes: OtherSizes) -> None:
        self.selector, self.program = selector, selector.ranks.program
        calls = selector.calls
        self.printed = {call.region.name for call in calls if selector.is_printed(call)}
        self.printed |= {region.name for region in selector.calls.in_control}
        self.reads = [read for read in self.program.state.reads if not self._is_replaced(read)]
        self.free: set[StateRead] = set()
        self.keys: dict[StateRead, set[Any]] = {}
        self._watch(other_sizes)
        self._refuse_changes()

    def _is_replaced(self, read: StateRead) -> bool:
        """Whether a source rule replaces the module, which may then have other attributes."""
        names = (name for name, rules in self.selector.source_rules.items() if rules.replacement)
        return any(not name or f"{read.module}.".startswith(f"{name}.") for name in names)

    def _watch(self, other_sizes: OtherSizes) -> None:
        again = other_sizes.with_state_tracked([read for read in self.reads if not read.is_cache])
        if self.program.state.draws and (again is None or again.program.state.draws):
            raise PlanError(
                f"Cannot export {self.program.name}: it draws random numbers from Python or "
                "numpy, so it may do something else on each call and on each rank. Draw them "
                "with torch, and use them as tensors, as in torch.where(torch.rand(()) < p, a, b)."
            )
        if again is None:
            if not other_sizes.is_repeatable():
                raise PlanError(
                    f"Cannot export {self.program.name}: it makes other calls each time that it "
                    "is traced, as code does that reads a clock or a new random generator. Pass "
                    "what varies as a tensor."
                )
            return
        log = again.watch.log
        steps = steps_of_kind(Compute, self.selector.ranks.steps)
        by_call = {step.recorded_call: step for step in steps}
        counterparts = dict(zip(again.program.calls, self.program.calls, strict=True))
        held = {
            use.read for use in again.watch.uses if not self._may_vary(use, counterparts, by_call)
        }
        held |= self._copied_by_edits()
        unread = again.tracked - log.decided_by - held
        self.free = unread - log.keys.keys()
        self.keys = {read: keys for read, keys in log.keys.items() if read in unread}

    def _copied_by_edits(self) -> set[StateRead]:
        """The global and closure numbers that an edited forward copies when it is installed."""
        calls = (x for x in self.selector.calls if self.selector.select(x).source)
        reads = (read for call in calls for read in call.region.state)
        numbers = (read for read in reads if type(read.value) in (int, float))
        return {read for read in numbers if not hasattr(read.holder, "__dict__")}

    def _may_vary(
        self, use: ArgumentUse, counterparts: dict[Call, Call], steps: dict[Call, Compute]
    ) -> bool:
        if use.module in self.printed:
            return False
        if use.call is None:  # Such as dropout in eval(), which draws in train() unless p is 0.
            return bool(use.value)
        if (step := steps.get(counterparts.get(use.call, use.call))) is None:
            return False
        name = step.call.op.name
        if name in _ARITHMETIC:
            is_scaled = name in ("mul", "div") and all(how == "sum" for _, how in step.passed)
            return is_scaled or not step.passed
        is_partial = step.passed or any(local.layout.partials for local in step.results)
        if type(use.value) is not float or not use.value or name.startswith(_SIZED_BY_FLOATS):
            return False
        return name == "dropout" or not is_partial

    def _refuse_changes(self) -> None:
        for read in self.reads:
            if read.changed and not read.is_cache and read not in self.free:
                name = ".".join(filter(None, (read.module, read.path)))
                raise PlanError(
                    f"Cannot export {self.program.name}: its forward changes {name} and depends "
                    "on it, so a later call may do what was never traced. Keep it in a buffer, "
                    "and compute with it as a tensor. If it is a cache, call the model once "
                    "before tracing it."
                )

    def settings(self, others: Iterable[StateRead]) -> list[StateValue]:
        """The state to compare, with what was read at other sizes or in the other mode."""
        found = {(read.module, read.path): read for read in self.reads}
        for read in others:
            if not (read.changed or self._is_replaced(read)):
                found.setdefault((read.module, read.path), read)
        guarded = [read for read in found.values() if not read.is_cache]
        return [setting for read in guarded for setting in self._settings_of(read)]

    def _settings_of(self, read: StateRead) -> list[StateValue]:
        """The values to compare for one read. Of a dict, only the entries that were read."""
        if read in self.free and ".".join(filter(None, (read.module, read.path))) in self.unset():
            return []
        if read in self.free:
            return [StateValue(read.module, read.path, any_like(value_of(read)))]
        keys = self.keys.get(read, {None})
        if isinstance(read.value, dict) and all(type(k) is str and k.isidentifier() for k in keys):
            paths = {f"{read.path}.{key}": read.value.get(key, UNSET) for key in sorted(keys)}
            return [StateValue(read.module, path, value) for path, value in paths.items()]
        return [StateValue(read.module, read.path, read.value)]

    def caches(self) -> list[StateValue]:
        return [StateValue(x.module, x.path, x.value) for x in self.reads if x.is_cache]

    def unset(self) -> list[str]:
        """The attributes that a printed module's own code would update."""
        caches = {(read.module, read.path) for read in self.reads if read.is_cache}
        written = [place for place in self.program.state.writes if place not in caches]
        own = [place for place in written if place[0] in self.printed and "." not in place[1]]
        return [".".join(filter(None, place)) for place in own]
