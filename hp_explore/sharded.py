"""`Sharded`: the user's handle on a program under a plan."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hp_explore.display import Drawn
from hp_explore.graph.program import Program
from hp_explore.inference import Collective, RankProgram, list_collectives, partition
from hp_explore.layout import Layout
from hp_explore.plan import Plan
from hp_explore.rules.from_plans import as_traced

if TYPE_CHECKING:
    from hp_explore.cost import Cost
    from hp_explore.targets import Run


class Sharded(Drawn):
    """A program with a layout for every tensor. Made by `infer`."""

    def __init__(self, rank_program: RankProgram) -> None:
        self._rank_program = rank_program

    @property
    def program(self) -> Program:
        return as_traced(self._rank_program.program)

    @property
    def plan(self) -> Plan:
        return self._rank_program.plan

    @property
    def inputs(self) -> list[Layout]:
        """A layout per input tensor, in pytree order."""
        sources = self._rank_program.sources
        return [sources[value].local.layout for value in self._rank_program.program.inputs.values()]

    @property
    def outputs(self) -> list[Layout]:
        """A layout per output tensor, in pytree order."""
        return [local.layout for local in self._rank_program.outputs]

    @functools.cached_property
    def params(self) -> dict[str, Layout]:
        """Parameter name to stored layout. A tied weight stands under each of its names."""
        return {
            name: self._rank_program.sources[value].local.layout
            for value in self._rank_program.program.params.values()
            for name in (value.name, *value.other_names)
        }

    @functools.cached_property
    def collectives(self) -> list[Collective]:
        """Every collective of the forward and then the backward pass, in order."""
        return list_collectives(self._rank_program)

    @functools.cached_property
    def code(self) -> str:
        """The generated forward code."""
        from hp_explore.codegen import generate

        return generate(self._rank_program).text

    def cost(self, hardware: Any = "h100", **options: Any) -> "Cost":
        """Estimated time and memory."""
        from hp_explore.cost import estimate

        return estimate(self._rank_program, hardware, **options)

    def run(
        self,
        args: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        target: str = "local",
        backward: bool = False,
        **options: Any,
    ) -> "Run":
        """Run the shards and compare them with the unsharded answer.

        Without `args` and `kwargs` it runs the traced example. `backward=True` compares every
        gradient too. `options` are `seed`, `device`, `memory_limit`, `allow_imports`, `progress`
        and those of the target.
        """
        from hp_explore.targets import run

        return run(self._rank_program, args, kwargs, target=target, backward=backward, **options)

    def export(
        self,
        path: str | os.PathLike[str],
        format: str | None = None,
        *,
        hardware: Any = "h100",
        training: bool = True,
        recompute: bool | str | Sequence[str] = False,
        optimizer: str = "adam",
    ) -> None:
        """Write the plan as code or in another tool's form; `PlanError` lists what that cannot say.

        Without `format`, the ending decides: .py, .yaml, .json, .ipynb or .html. The others are
        "torch", "transformers", "hyperparallel", "tensor-maps" and "jax". A report or notebook
        gives the estimates that `cost` gives for the other arguments.
        """
        from hp_explore.exporters import export

        step = {"training": training, "recompute": recompute, "optimizer": optimizer}
        export(self._rank_program, path, format, hardware=hardware, **step)

    def __repr__(self) -> str:
        count = len(self.collectives)
        return f"<Sharded {self.program.name} on {self.plan.mesh}: {count} collectives>"


def infer(program: Program, plan: Plan, *, strict: bool = False) -> Sharded:
    """Give every tensor of `program` a layout under `plan`.

    With `strict=True`, raise `LayoutError` where the forward pass would have to communicate.
    """
    return Sharded(partition(program, plan, strict=strict))


def rank_program_of(sharded: Sharded) -> RankProgram:
    """The per-rank program, for the package's own shells. It is not public."""
    return sharded._rank_program
