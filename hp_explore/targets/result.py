"""`Run`: what a run found, and the shards that it made."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

from hp_explore.cost import estimate
from hp_explore.display import Drawn
from hp_explore.errors import RunError, suggest
from hp_explore.graph.program import Value
from hp_explore.inference.steps import RankProgram, ShardedValue, all_steps
from hp_explore.layout import Layout
from hp_explore.targets.check.verdict import Verdict
from hp_explore.targets.common.profile import Profile, profile_of
from hp_explore.targets.job import Outcome, Timing
from hp_explore.targets.ranks import Shards

Key = int | str | Value | ShardedValue


class Run(Drawn):
    """The verdict of `Sharded.run`, with every rank's tensors.

    `outcome` is "matches", "wrong" or "not checked", and `summary` says why. `max_error` is the
    largest absolute difference from the unsharded answer, `mismatch` the first thing that is
    wrong, and `notes` say what the run could not check exactly.
    """

    def __init__(
        self,
        rank_program: RankProgram,
        outcome: Outcome | None,
        look_up: Callable[[ShardedValue], Shards],
        *,
        target: str,
        device: str,
        backward: bool,
        verdict: Verdict,
        notes: Sequence[str],
        seconds: float,
        is_twin: bool,
    ) -> None:
        self._rank_program, self._outcome, self._look_up = rank_program, outcome, look_up
        self.target, self.device, self.backward = target, device, backward
        self.max_error, self.mismatch = verdict.max_error, verdict.mismatch
        self._verdict, self.notes = verdict, tuple(notes)
        self.seconds, self.is_twin = seconds, is_twin

    @property
    def outcome(self) -> Literal["matches", "wrong", "not checked"]:
        return self._verdict.outcome

    @property
    def ok(self) -> bool:
        return self.outcome == "matches"

    @property
    def peak_memory(self) -> int | None:
        """Bytes on the fullest GPU, for all the ranks that share it; None on the CPU."""
        return self._outcome.peak_memory if self._outcome else None

    @functools.cached_property
    def timings(self) -> list[Timing]:
        """The measured time of each call and collective, in the order in which they ran."""
        return self._outcome.timings() if self._outcome else []

    def profile(self, hardware: Any = "h100") -> Profile:
        """The timings and the peak memory, beside the estimates for `hardware`."""
        cost = estimate(self._rank_program, hardware, training=self.backward, recompute=False)
        return profile_of(self._rank_program, cost, self.timings, self.device, self.peak_memory)

    @property
    def summary(self) -> str:
        start = "On a scaled-down model: " if self.is_twin else ""
        if self.mismatch:
            return f"{start}{self.mismatch}"
        if not self.ok:
            return f"{start}{self._verdict.why_unchecked}"
        count = self._rank_program.mesh.size
        ranks = "1 rank matches" if count == 1 else f"{count} ranks match"
        what = "result and gradients" if self._outcome and self._outcome.gradients else "result"
        error = f"largest error {self.max_error:.2g}"
        if self._verdict.microbatches > 1:
            error += f", also in {self._verdict.microbatches} microbatches"
        return f"{start}{ranks} the unsharded {what} on {self.device}, {error}."

    def fetch(self, key: Key) -> list[torch.Tensor | None]:
        """A tensor on each rank, in the order of `mesh.ranks`; None where a rank holds none.

        `key` is an output's index or name, the name of an input, parameter or intermediate value,
        or a value of the program.
        """
        return _copies(self._look_up(self._local(key)))

    def layout(self, key: Key) -> Layout:
        """The layout of what `fetch(key)` gives."""
        return self._local(key).layout

    def fetch_grad(self, key: str | Value) -> list[torch.Tensor | None]:
        """The reduced gradient of an input or parameter on each rank."""
        outcome, value = self._differentiated(key)
        return _copies(outcome.gradients[value])

    def grad_layout(self, key: str | Value) -> Layout:
        """The layout of what `fetch_grad(key)` gives."""
        outcome, value = self._differentiated(key)
        return outcome.gradient_layouts[value]

    def _differentiated(self, key: str | Value) -> tuple[Outcome, Value]:
        if not self.backward:
            raise RunError("This run has no gradients. Run it again with backward=True.")
        if self._outcome is None:
            raise RunError(f"The run stopped before it had gradients. {self.mismatch}")
        value = self._local(key).value
        if value not in self._outcome.gradients:
            raise RunError(
                f"{value.name} has no gradient: it is no input or parameter that requires one."
            )
        return self._outcome, value

    def _local(self, key: Key) -> ShardedValue:
        program, outputs = self._rank_program.program, self._rank_program.outputs
        if isinstance(key, int):
            if not -len(outputs) <= key < len(outputs):
                raise RunError(f"There is no output {key}: {program.name} has {len(outputs)}.")
            return outputs[key]
        if not isinstance(key, str | Value | ShardedValue):
            raise RunError(f"Fetch an output's index, a name or a value, not {key!r:.80}.")
        if key in self._locals:
            return self._locals[key]
        if isinstance(key, str):
            known = [name for name in self._locals if isinstance(name, str)]
            raise RunError(f"{program.name} has no value named {key!r}." + suggest(key, known))
        name = key.name if isinstance(key, Value) else key.value.name
        raise RunError(
            f"The value {name} belongs to another program or plan than the one that ran here. "
            "Fetch it from its own run, or by name."
        )

    @functools.cached_property
    def _locals(self) -> dict[Key, ShardedValue]:
        rank_program = self._rank_program
        made = [source.local for source in rank_program.sources.values()]
        made += [local for step in all_steps(rank_program.steps) for local in step.makes]
        outputs = zip(rank_program.program.outputs, rank_program.outputs, strict=True)
        found: dict[Key, ShardedValue] = dict(outputs)
        for local in made:
            value = local.value
            keys: list[Key] = [local, value, value.name, *value.other_names]
            for key in keys:
                found.setdefault(key, local)
        return found

    def __repr__(self) -> str:
        notes = "".join(f"\n  {note}" for note in self.notes)
        word = "ok" if self.ok else self.outcome.upper()
        return f"<Run {word} ({self.target}): {self.summary}{notes}>"


def _copies(shards: Shards) -> Shards:
    """Clones of the shards, since equal ones share memory inside a run."""
    return [None if shard is None else shard.detach().clone() for shard in shards]
