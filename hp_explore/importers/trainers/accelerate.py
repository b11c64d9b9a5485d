"""Reads accelerate's config, `accelerate launch`, and the flags of transformers' `Trainer`."""

import dataclasses
from collections.abc import Mapping

from hp_explore.errors import PlanError
from hp_explore.importers.trainers.deepspeed import STAGES, read_deepspeed
from hp_explore.importers.trainers.job import TrainerJob
from hp_explore.importers.trainers.launch import Files, Launch
from hp_explore.importers.trainers.settings import Settings
from hp_explore.importers.trainers.torchtitan import ATTENTION
from hp_explore.plan.document import Document
from hp_explore.plan.precision import PRECISIONS, Precision

SIGNS = ("distributed_type", "compute_environment")
TRAINER_SIGNS = ("per_device_train_batch_size", "deepspeed", "deepspeed_config", "fsdp")
_KINDS = ("NO", "MULTI_GPU", "MULTI_CPU", "MULTI_NPU", "MULTI_XPU", "FSDP", "DEEPSPEED")
_PRECISIONS = PRECISIONS | dict.fromkeys(("no", "False"), PRECISIONS["fp32"])
# Each of FSDP's strategies: its ZeRO stage, and whether it shards within a node only.
_STRATEGIES = {
    "FULL_SHARD": (3, False),
    "SHARD_GRAD_OP": (2, False),
    "NO_SHARD": (0, False),
    "HYBRID_SHARD": (3, True),
    "HYBRID_SHARD_ZERO2": (2, True),
}
_NUMBERED = dict(zip("12345", _STRATEGIES.values(), strict=True))
_IRRELEVANT = """
    compute_environment debug machine_rank main_process_* main_training_function rdzv_* role tee
    same_network gpu_ids use_cpu enable_cpu_affinity downcast_bf16 tpu_* mpirun_* max_restarts
    monitor_interval num_cpu_threads_per_process module quiet log_dir
    fsdp_state_dict_type fsdp_sync_module_states fsdp_use_orig_params fsdp_forward_prefetch
    fsdp_cpu_ram_efficient_loading fsdp_transformer_layer_cls_to_wrap fsdp_min_num_params
    deepspeed_hostfile deepspeed_multinode_launcher deepspeed_*_filter gradient_clipping zero3_*
    parallelism_config_*_backend parallelism_config_sp_seq_* parallelism_config_sp_attn_*
"""
_TRAINER_IRRELEVANT = """
    model_name* config_name tokenizer_* dataset* data_* *_file do_* output_dir overwrite_* run_name
    learning_rate lr_* warmup_* weight_decay adam_* max_grad_norm num_train_epochs max_steps seed
    logging_* log_* report_to save_* eval* per_device_eval_batch_size dataloader_* cache_dir
    preprocessing_* resume_from_checkpoint push_to_hub hub_* trust_remote_code tf32 ddp_timeout
    remove_unused_columns local_rank attn_implementation packing
"""
_ASSUMED = {
    "fsdp_offload_params": (False,),
    "fsdp_activation_checkpointing_offload": (False,),
    "fsdp_auto_wrap_policy": ("TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP"),
    "fsdp_backward_prefetch": ("BACKWARD_PRE",),
    "fsdp_backward_prefetch_policy": ("BACKWARD_PRE",),
    "offload_optimizer_device": ("none",),
    "offload_param_device": ("none",),
    "dynamo_backend": ("no", False),
}


def document_settings(raw: bytes, name: str) -> Settings:
    document, settings = Document(raw, name), Settings()
    if not isinstance(document.data, Mapping):
        raise PlanError(f"{name}: Expected keys and values.")
    settings.add_data(document.data, document.place)
    return settings


def accelerate_job_of_launch(
    name: str, launch: Launch, config: Settings | None = None
) -> TrainerJob:
    """`config` stands for the file that `accelerate launch` names."""
    options, is_own = launch.options, launch.launcher == "accelerate"
    if config is None and is_own and "config_file" in options:
        config = document_settings(*launch.files.named_by(options, "config_file"))
    config = config or Settings()
    if is_own:
        options.discard("config_file", *["num_processes"] * (launch.devices is None))
        config.rename(_as_option)
        config.update(options)
    return accelerate_job(name, config, launch.files, launch.settings, launch.devices, launch.nodes)


def accelerate_job(
    name: str,
    config: Settings,
    files: Files,
    flags: Settings | None = None,
    devices: int | None = None,
    nodes: int | None = None,
) -> TrainerJob:
    """`flags` are those of the training script."""
    config.rename(_as_option)
    flags, stated = flags or Settings(), config.count("num_processes", open_words=["-1"])
    job = TrainerJob(name, "accelerate", devices or stated, degrees={"data": None})
    nodes = config.count("num_machines") or nodes or 1
    kinds = {kind: kind for kind in _KINDS} | {"False": "NO"}
    kind = config.choice("distributed_type", kinds, "MULTI_GPU")
    job.devices = job.devices or (1 if kind == "NO" else None)
    job.precision = config.choice("mixed_precision", _PRECISIONS, None)
    job.microbatches = config.count("gradient_accumulation_steps", open_words=["auto"])
    _read_trainer_flags(job, flags)
    config.flag("multi_gpu", "use_parallelism_config")
    json_keys = [key for key in ("deepspeed", "deepspeed_config") if flags.words(key)]
    if config.flag("use_fsdp") or kind == "FSDP" or "fsdp" in flags:
        _read_fsdp(job, config, flags, nodes)
    elif config.flag("use_deepspeed") or kind == "DEEPSPEED" or json_keys:
        job.zero = config.choice("zero_stage", STAGES, 2)
        job.precision = _reducing_in_compute_dtype(job.precision)
        flags.words("deepspeed")
        for settings, key in ((config, "deepspeed_config_file"), *((flags, k) for k in json_keys)):
            if settings.words(key) not in ([], ["none"]):
                read_deepspeed(job, document_settings(*files.named_by(settings, key)))
    else:
        job.is_autocast = True
    _read_degrees(job, config)
    for key, usual in _ASSUMED.items():
        config.assume(key, *usual)
    job.notes += [*config.notes, *config.unread(_IRRELEVANT), *flags.unread(_TRAINER_IRRELEVANT)]
    return job


def _as_option(key: str) -> str:
    """Give the option of `accelerate launch` that a key of its file sets."""
    section, dot, name = key.partition(".")
    prefix = {"fsdp_config": "fsdp_", "fp8_config": "fp8_", "dynamo_config": "dynamo_"}.get(section)
    if prefix and dot:
        return prefix + name.removeprefix(prefix)
    return name if dot and section in ("deepspeed_config", "parallelism_config") else key


def _read_trainer_flags(job: TrainerJob, flags: Settings) -> None:
    job.microbatch = flags.count("per_device_train_batch_size")
    job.microbatches = flags.count("gradient_accumulation_steps") or job.microbatches
    job.microbatches = job.microbatches or (job.microbatch and 1)
    job.tokens = flags.count("max_seq_length", "max_length", "block_size", "model_max_length")
    job.recompute = ("layers",) * flags.flag("gradient_checkpointing")
    for name in ("bf16", "fp16"):
        job.precision = PRECISIONS[name] if flags.flag(name) else job.precision
    flags.assume("optim", "adamw_torch", "adamw_torch_fused", "adamw_hf")


def _read_fsdp(job: TrainerJob, config: Settings, flags: Settings, nodes: int) -> None:
    strategies = _STRATEGIES | _NUMBERED
    strategy = config.choice("fsdp_sharding_strategy", strategies, (3, False))
    truths = {"true": (3, False), "false": (2, False)}
    if config.choice("fsdp_version", {"1": 1, "2": 2}, 1) == 1:
        truths = dict.fromkeys(truths, strategy)
    strategy = config.choice("fsdp_reshard_after_forward", strategies | truths, strategy)
    for word in flags.words("fsdp"):
        strategy = _STRATEGIES.get(word.upper(), strategy)
        if word.upper() not in (*_STRATEGIES, "AUTO_WRAP", "TRUE"):
            job.notes.append(f"--fsdp: {word:.60} is not understood, and so is left out.")
    job.zero, is_hybrid = strategy
    if is_hybrid:
        job.degrees["replicate"] = nodes
    job.recompute = ("layers",) if config.flag("fsdp_activation_checkpointing") else job.recompute
    job.precision = _reducing_in_compute_dtype(job.precision)


def _reducing_in_compute_dtype(precision: Precision | None) -> Precision | None:
    return precision and dataclasses.replace(precision, reduce=precision.compute)


def _read_degrees(job: TrainerJob, config: Settings) -> None:
    roles = {"dp_replicate": "replicate", "dp_shard": "data", "cp": "context", "tp": "tensor"}
    given = {role: config.count(f"parallelism_config_{key}_size") for key, role in roles.items()}
    job.attention = config.choice("parallelism_config_cp_comm_strategy", ATTENTION, job.attention)
    if (given["context"] or 1) > 1 and "parallelism_config_cp_comm_strategy" not in config:
        job.attention = "all_gather"
    if (ulysses := config.count("parallelism_config_sp_size") or 1) > 1:
        job.degrees["context"], job.attention = ulysses, "ulysses"
    elif any(size and size > 1 for size in given.values()):
        job.degrees = {role: size or 1 for role, size in given.items()}
    if (job.degrees.get("tensor") or 1) > 1:
        job.notes.append(
            "Its tensor parallelism is read as the preset's. The model's own tp_plan may keep the "
            "embedding replicated and gather the logits."
        )
