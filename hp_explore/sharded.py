"""`Sharded`, a program under a plan, and `infer`, which makes one."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from hp_explore.display import Drawn
from hp_explore.graph.program import Program
from hp_explore.inference import Collective, RankProgram, list_collectives, partition
from hp_explore.layout import Layout
from hp_explore.plan import Plan
from hp_explore.rules.from_plans import as_traced

if TYPE_CHECKING:
    from hp_explore.cost import Cost
    from hp_explore.cost.hardware import HardwareSpec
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
        """The stored layout of each parameter, by name. A tied weight has all of its names."""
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

    def cost(
        self,
        hardware: "HardwareSpec" = "h100",
        *,
        training: bool = True,
        recompute: bool | str | Sequence[str] | None = None,
        optimizer: str = "adam",
        trainer: str = "torch",
    ) -> "Cost":
        """Estimate the time and memory of one step on `hardware`: a name, a file or figures.

        `training=False` is one forward pass. `recompute` takes the place of the plan's own.
        `optimizer` is "adam", "momentum" or "sgd". `trainer` is the stack that runs the plan:
        "torch" (the exported file), "torchtitan", "megatron", "nanotron" or "fsdp".
        """
        from hp_explore.cost import estimate

        return estimate(
            self._rank_program,
            hardware,
            training=training,
            recompute=recompute,
            optimizer=optimizer,
            trainer=trainer,
        )

    def run(
        self,
        args: Sequence[Any] | torch.Tensor | None = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        target: str = "local",
        backward: bool = False,
        seed: int = 0,
        device: str | torch.device | None = None,
        memory_limit: float | None = None,
        allow_imports: bool = False,
        progress: Callable[[float, str], None] | None = None,
        **options: Any,
    ) -> "Run":
        """Run every rank's shards on `target`, and compare them with the unsharded answer.

        - `args` and `kwargs` replace the traced example, and must have its shapes and dtypes.
        - `backward=True` compares every gradient too.
        - `seed` decides dropout and all other random values.
        - `device` is "cpu", "cuda" or one GPU. The default is every GPU, or else the CPU.
        - `memory_limit` is in bytes, by default 80% of what is free. Past it, a scaled-down model
          is run.
        - `allow_imports=True` lets the run import the code that the plan's source rules name.
        - `progress(fraction, text)` is called now and then. What it raises cancels the run.
        - `options` are the target's own, such as `timeout` for "distributed".
        """
        from hp_explore.targets import run

        return run(
            self._rank_program,
            args,
            kwargs,
            target=target,
            backward=backward,
            seed=seed,
            device=device,
            memory_limit=memory_limit,
            allow_imports=allow_imports,
            progress=progress,
            **options,
        )

    def export(
        self,
        path: str | os.PathLike[str],
        format: str | None = None,
        *,
        script: str | os.PathLike[str] | None = None,
        hardware: "HardwareSpec" = "h100",
        training: bool = True,
        recompute: bool | str | Sequence[str] | None = None,
        optimizer: str = "adam",
        trainer: str = "torch",
    ) -> None:
        """Write the plan as code or in another tool's format, or raise `PlanError` if it cannot be.

        Without `format`, the ending decides: .py, .yaml, .json, .ipynb or .html. The others are
        "torch", "torchtitan" (.toml), "megatron" (.sh), "accelerate", "transformers",
        "hyperparallel", "tensor-maps", "jax" and "perfetto". A report, notebook or trace gives
        the estimates that `cost` gives for the other arguments.

        To train, take "torch". `script="train.py"` writes a script for torchrun beside it.
        """
        from hp_explore.exporters import export

        step = {"training": training, "recompute": recompute, "optimizer": optimizer}
        export(self._rank_program, path, format, script, hardware=hardware, trainer=trainer, **step)

    def __repr__(self) -> str:
        count = len(self.collectives)
        return f"<Sharded {self.program.name} on {self.plan.mesh}: {count} collectives>"


def infer(program: Program, plan: Plan, *, strict: bool = False) -> Sharded:
    """Give every tensor of `program` a layout under `plan`.

    With `strict=True`, raise `LayoutError` where the forward pass would have to communicate.
    """
    return Sharded(partition(program, plan, strict=strict))


def rank_program_of(sharded: Sharded) -> RankProgram:
    """The per-rank program, for the package's widgets and commands. It is not public."""
    return sharded._rank_program
