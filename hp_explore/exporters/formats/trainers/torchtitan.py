"""A job config for torchtitan, as TOML."""

import dataclasses
import itertools
import json
from typing import Any

from hp_explore.exporters.formats.trainers.common import Runnable, language_model, runnable
from hp_explore.exporters.formats.trainers.torchtitan_model import titan_model
from hp_explore.importers.trainers.torchtitan import ATTENTION, SCHEDULES
from hp_explore.inference import RankProgram
from hp_explore.planning.standard.limits import LIMITS, every_layer_recomputed

# Ring attention has a setting, so it is written, with a note. A search does not choose it.
_LIMITS = dataclasses.replace(LIMITS["torchtitan"], attention=tuple(ATTENTION.values()))
_RING = (
    "torchtitan 0.2.2 reads context_parallel_rotate_method but does not pass it on, so it gathers "
    "keys and values where the plan has ring attention."
)
_NO_MASTER_WEIGHTS = (
    "Without FSDP, torchtitan has no mixed precision beside tensor or pipeline parallelism, so "
    "this trains wholly in bfloat16, without master weights."
)


def torchtitan_config(ranks: RankProgram) -> str:
    decoder = language_model(ranks.program, "torchtitan")
    run = runnable(ranks, "torchtitan", _LIMITS)
    standard, precision = run.standard, run.precision
    model = titan_model(decoder, run.tokens, bool(standard.pipeline))
    notes, stored = [*model.notes, *[_RING] * (standard.attention == "ring")], precision.stored
    if (standard.tensor or standard.pipeline) and not standard.zero and stored != precision.compute:
        notes, stored = [*notes, _NO_MASTER_WEIGHTS], precision.compute
    tables: dict[str, dict[str, Any]] = {
        "model": {
            "name": model.name,
            "flavor": model.flavor,
            "hf_assets_path": "./assets/hf/tokenizer",
            **({"converters": ["quantize.linear.float8"]} if precision.fp8 else {}),
        },
        "training": {
            "global_batch_size": run.batch,
            "local_batch_size": run.microbatch
            * (standard.microbatches if standard.pipeline else 1),
            "seq_len": run.tokens,
            "dtype": stored,
            "mixed_precision_param": precision.compute,
            "dataset": "c4",
        },
        "parallelism": _parallelism(run),
        "activation_checkpoint": _recomputation(run),
        "compile": {"enable": True, "components": ["model", "loss"]},
        "quantize.linear.float8": {"filter_fqns": ["output"]} if precision.fp8 else {},
        "experimental": {"custom_import": model.module} if model.source else {},
    }
    nodes, each = run.nodes
    usage = [
        "Set hf_assets_path to the tokenizer's folder, and the dataset. Then, on each node:",
        f"  torchrun --nnodes {nodes} --nproc_per_node {each} --rdzv_backend c10d "
        "--rdzv_endpoint HOST:29500 \\",
        "    -m torchtitan.train --job.config_file THIS_FILE",
        *([f"{model.module}.py:"] if model.source else []),
        *(f"  {line}" for line in model.source.splitlines()),
    ]
    return run.header("torchtitan 0.2.2", usage, notes) + "".join(
        f"\n[{name}]\n" + "".join(f"{key} = {_toml(value)}\n" for key, value in table.items())
        for name, table in tables.items()
        if table
    )


def _toml(value: Any) -> str:
    if isinstance(value, list) and isinstance(value[0], list):
        return "[\n" + "".join(f"    {_toml(each)},\n" for each in value) + "]"
    return json.dumps(value, ensure_ascii=False)


def _parallelism(run: Runnable) -> dict[str, Any]:
    standard = run.standard
    shards = run.data_degree if standard.zero else 1
    table: dict[str, Any] = {
        "data_parallel_replicate_degree": standard.replicas // shards,
        "data_parallel_shard_degree": shards,
        "tensor_parallel_degree": standard.degree("tensor"),
        "context_parallel_degree": standard.degree("context"),
        "pipeline_parallel_degree": standard.degree("pipeline"),
    }
    if standard.context:
        table["context_parallel_rotate_method"] = _name_of(standard.attention, ATTENTION)
    if standard.expert:
        table["expert_parallel_degree"] = standard.degree("expert")
        table["expert_tensor_parallel_degree"] = run.expert_tensor_degree
    if standard.pipeline:
        borders = itertools.pairwise(itertools.accumulate(run.stage_layers, initial=0))
        parts = [[f"layers.{at}" for at in range(*border)] for border in borders]
        parts[0], parts[-1] = ["tok_embeddings", *parts[0]], [*parts[-1], "norm", "output"]
        table["pipeline_parallel_schedule"] = _name_of(standard.schedule, SCHEDULES)
        table["pipeline_parallel_microbatch_size"] = run.microbatch
        table["module_fqns_per_model_part"] = parts
    return table


def _name_of(ours: str, names: dict[str, str]) -> str:
    return next(theirs for theirs, meaning in names.items() if meaning == ours)


def _recomputation(run: Runnable) -> dict[str, Any]:
    if not run.standard.recompute:
        return {"mode": "none"}
    if (every := every_layer_recomputed(run.standard, run.program) or 1) == 1:
        return {"mode": "full"}
    return {"mode": "selective", "selective_ac_option": str(every)}
