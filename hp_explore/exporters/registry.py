"""The table of formats that the Export menu, `Sharded.export` and the command line read.

It loads no torch, so that the command line's help is quick; each writer is imported when used.
"""

from __future__ import annotations

import os
import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hp_explore.errors import PlanError, suggest
from hp_explore.plan.writing import write_file

if TYPE_CHECKING:
    from hp_explore.inference import RankProgram


@dataclass(frozen=True, slots=True)
class Format:
    name: str
    title: str
    description: str
    filename: str
    writer: str  # A function in this package that takes a `RankProgram`, and then `options`.
    options: tuple[str, ...] = ()


# In the menu's order. An ending stands for the first format that has it, except for .py.
_FORMATS = (
    Format(
        "plan",
        "Plan (YAML)",
        "The mesh and the pins, to review and load again.",
        "plan.yaml",
        "native:yaml_plan",
    ),
    Format("json", "Plan (JSON)", "The same plan as JSON.", "plan.json", "native:json_plan"),
    Format(
        "torch",
        "PyTorch, for training",
        "DTensors, fully_shard and pipelining, with train_step and checkpoints. Recommended.",
        "parallel_torch.py",
        "formats.torch_script:torch_script",
    ),
    Format(
        "train",
        "Training script",
        "A train.py for torchrun, which trains a language model with the file above.",
        "train.py",
        "formats.train_script:train_script",
    ),
    Format(
        "python",
        "Standalone Python",
        "The generated code on plain tensors, with exactly the listed collectives.",
        "parallel.py",
        "native:generated_code",
    ),
    Format(
        "torchtitan",
        "torchtitan job",
        "Its TOML config, with the degrees, the batch and the stages.",
        "torchtitan.toml",
        "formats.trainers.torchtitan:torchtitan_config",
    ),
    Format(
        "megatron",
        "Megatron-LM job",
        "A script that starts pretrain_gpt.py with the model's and the plan's flags.",
        "megatron.sh",
        "formats.trainers.megatron:megatron_script",
    ),
    Format(
        "accelerate",
        "accelerate config",
        "For accelerate launch: DDP, DeepSpeed or FSDP2.",
        "accelerate.yaml",
        "formats.trainers.accelerate:accelerate_config",
    ),
    Format(
        "transformers",
        "transformers tp_plan",
        "A DistributedConfig with a tp_plan, for from_pretrained.",
        "distributed_config.json",
        "formats.transformers_plan:distributed_config",
    ),
    Format(
        "hyperparallel",
        "HyperParallel plan_overrides",
        "Each module's placements, for a HyperParallel training config.",
        "plan_overrides.yaml",
        "formats.hyperparallel:plan_overrides",
    ),
    Format(
        "tensor-maps",
        "HyperParallel tensor maps",
        "The tensor map of each input, parameter and output.",
        "tensor_maps.yaml",
        "formats.tensor_tables:tensor_maps",
    ),
    Format(
        "jax",
        "JAX PartitionSpecs",
        "The mesh, and a PartitionSpec for each parameter and input.",
        "partition_specs.py",
        "formats.tensor_tables:partition_specs",
    ),
    Format(
        "notebook",
        "Notebook",
        "Rebuilds the model, the plan, the pictures and the check.",
        "plan.ipynb",
        "notebook.cells:notebook_text",
        ("source", "cost"),
    ),
    Format(
        "report",
        "HTML report",
        "One page for a colleague without Python. It needs no network.",
        "report.html",
        "native:report",
        ("cost",),
    ),
    Format(
        "perfetto",
        "Perfetto trace",
        "The estimated timeline of a step, to open at ui.perfetto.dev.",
        "trace.json",
        "formats.perfetto:perfetto_trace",
        ("cost",),
    ),
)
FORMATS = {each.name: each for each in _FORMATS}


def export_text(
    rank_program: RankProgram, format: str, *, source: str | None = None, **cost: Any
) -> str:
    """The file's text. `source` is the `file.py:function` that made the model, if one did.

    `cost` has the arguments of `estimate`, for the formats that give estimates.
    """
    chosen, given = _named(format), {"source": source, "cost": cost}
    write = pkgutil.resolve_name(f"{__package__}.{chosen.writer}")
    return write(rank_program, **{option: given[option] for option in chosen.options})


def export(
    rank_program: RankProgram,
    path: str | os.PathLike[str],
    format: str | None = None,
    script: str | os.PathLike[str] | None = None,
    **options: Any,
) -> None:
    """Writes each file in one step. A refusal or a failure leaves what was there."""
    name = format_for(path, format).name
    training = script and script_text(rank_program, name, path, script)
    write_file(path, export_text(rank_program, name, **options))
    if script and training:
        write_file(script, training)


def script_text(
    rank_program: RankProgram, format: str, path: str | os.PathLike[str], script: Any
) -> str:
    """The training script that imports the file at `path`."""
    from hp_explore.exporters.formats.train_script import train_script

    file, own = Path(path).absolute(), Path(script).absolute()
    if format not in ("torch", "python") or file.suffix != ".py":
        raise PlanError("A training script goes with a .py file of the format torch or python.")
    if file.parent != own.parent or file == own:
        raise PlanError(f"The script imports {file.name}, so it is another file in its folder.")
    return train_script(rank_program, file.stem)


def format_for(path: str | os.PathLike[str], format: str | None = None) -> Format:
    """The format that is asked for, or else the one that the file's ending stands for."""
    ending = Path(path).suffix.lower()
    if format is not None and _named(format).name not in ("plan", "json"):
        return FORMATS[format]
    if format is not None:  # `Plan.load` goes by the ending, so the text must.
        return FORMATS["json" if ending == ".json" else "plan"]
    for each in (FORMATS["python"], *_FORMATS):
        if Path(each.filename).suffix == {".yml": ".yaml", ".htm": ".html"}.get(ending, ending):
            return each
    raise PlanError(
        f"The ending of {os.fspath(path)!r} does not tell the format. Use .yaml, .json, .py, "
        f".ipynb or .html, or name one of {', '.join(FORMATS)}."
    )


def _named(format: str) -> Format:
    if format not in FORMATS:
        raise PlanError(
            f"There is no format {format!r}; the formats are {', '.join(FORMATS)}."
            + suggest(str(format).lower(), FORMATS)
        )
    return FORMATS[format]
