"""A config for `accelerate launch`: DDP, DeepSpeed for ZeRO 1 and 2, and FSDP2 for ZeRO 3."""

from collections.abc import Iterator
from typing import Any

import yaml

from hp_explore.exporters.formats.trainers.common import Runnable, runnable
from hp_explore.graph.repeats import numbered_modules
from hp_explore.inference import RankProgram

_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "no"}
_STRATEGIES = {"all_gather": "allgather", "ring": "alltoall"}


def accelerate_config(ranks: RankProgram) -> str:
    run = runnable(ranks, "accelerate")
    standard, (nodes, _) = run.standard, run.nodes
    kind = ("MULTI_GPU", "DEEPSPEED", "DEEPSPEED", "FSDP")[standard.zero]
    config: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": kind if standard.mesh.size > 1 else "NO",
        "mixed_precision": _PRECISIONS[run.precision.compute],
        "num_machines": nodes,
        "num_processes": standard.mesh.size,
    }
    if kind == "DEEPSPEED":
        config["deepspeed_config"] = {
            "zero_stage": standard.zero,
            "gradient_accumulation_steps": standard.microbatches,
            **({"deepspeed_multinode_launcher": "standard"} if nodes > 1 else {}),
        }
    elif kind == "FSDP":
        config["fsdp_config"] = _fsdp(run)
    if kind == "FSDP" and (standard.replicate or standard.context):
        config["parallelism_config"] = _degrees(run)
    flags = (
        f"--per_device_train_batch_size {run.microbatch} "
        f"--gradient_accumulation_steps {standard.microbatches}"
        + " --gradient_checkpointing"
        * (bool(standard.recompute) and kind != "FSDP")
    )
    machine = " --machine_rank RANK --main_process_ip HOST --main_process_port 29500" * (nodes > 1)
    usage = (
        "The batch is the training script's to set. With the flags of transformers' Trainer:",
        f"  accelerate launch --config_file THIS_FILE{machine} train.py {flags}",
    )
    header = run.header("accelerate 1.16", usage, list(_notes(run)))
    return header + yaml.safe_dump(config, sort_keys=False)


def _fsdp(run: Runnable) -> dict[str, Any]:
    stacks = numbered_modules(run.program).values()
    layers = sorted({type(each.callee).__name__ for each in max(stacks, key=len, default=[])})
    wrapping = {"fsdp_transformer_layer_cls_to_wrap": ",".join(layers)} if layers else {}
    return {
        "fsdp_version": 2,
        "fsdp_reshard_after_forward": True,
        "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP" if layers else "NO_WRAP",
        **wrapping,
        "fsdp_activation_checkpointing": bool(run.standard.recompute),
        "fsdp_state_dict_type": "SHARDED_STATE_DICT",
    }


def _degrees(run: Runnable) -> dict[str, Any]:
    standard = run.standard
    degrees: dict[str, Any] = {
        "dp_replicate_size": standard.degree("replicate"),
        "dp_shard_size": standard.degree("data"),
        "cp_size": standard.degree("context"),
    }
    if standard.context:
        degrees["cp_comm_strategy"] = _STRATEGIES[standard.attention]
    return {f"parallelism_config_{name}": value for name, value in degrees.items()}


def _notes(run: Runnable) -> Iterator[str]:
    standard, precision = run.standard, run.standard.precision
    own = precision and (precision.compute if standard.zero else "float32")
    if precision and precision.reduce != own and standard.mesh.size > 1:
        where = (
            "a communication hook for DDP",
            *["data_types.grad_accum_dtype in a DeepSpeed config"] * 2,
            "mixed_precision_policy in a FullyShardedDataParallelPlugin",
        )[standard.zero]
        yield (
            f"Under this file gradients are reduced in {own}, and the plan has {precision.reduce}. "
            f"For that, give {where}."
        )
