"""Reads torchtitan's TOML and the flags that override it, as its `job_config.py` has them."""

import dataclasses
import functools
import math
import re
import tomllib
from collections.abc import Mapping
from typing import Any

from hp_explore.errors import PlanError
from hp_explore.importers.trainers.job import TrainerJob
from hp_explore.importers.trainers.launch import Launch, decoded
from hp_explore.importers.trainers.settings import Settings
from hp_explore.plan.fields import short
from hp_explore.plan.precision import Precision
from hp_explore.planning.standard.decoder import TORCHTITAN_FLAVORS

SECTIONS = ("job", "model", "training", "parallelism", "activation_checkpoint")
SCHEDULES = {
    "1F1B": "1f1b",
    "GPipe": "gpipe",
    "Interleaved1F1B": "interleaved",
    "InterleavedZeroBubble": "zero_bubble",
}
ATTENTION = {"allgather": "all_gather", "alltoall": "ring"}
RECIPES = (
    "It is for torchtitan 0.3 or later, whose jobs are Python functions. Only TOML, as up to "
    "0.2.2, is read: give the same degrees to hp.preset."
)
# Those that no plan has, with the nearest that it does.
_OTHER_SCHEDULES = {
    "LoopedBFS": "gpipe",
    "ZBVZeroBubble": "zero_bubble",
    "DualPipeV": "zero_bubble",
}
_DTYPES = {"bfloat16": "bfloat16", "float32": "float32"}
# Where releases before 0.1 kept what is now under other names.
_OLD_DEGREES = re.compile(
    r"(?:training|experimental)\.(\w+_parallel_\w+|fsdp_reshard\w+|\w+_(?:loss|tensor)_parallel)"
)
_OLD_NAMES = {
    "training.batch_size": "training.local_batch_size",
    "training.compile": "compile.enable",
}
_IRRELEVANT = """
    job.* profiling.* metrics.* lr_scheduler.* checkpoint.* validation.* comm.* debug.*
    memory_estimation.* model.hf_assets_path model.tokenizer_path model.print_after_conversion
    model.norm_type optimizer.lr optimizer.beta? optimizer.eps optimizer.weight_decay
    training.dataset* training.dataloader.* training.max_norm training.steps training.warmup_steps
    training.gc_* training.seed training.deterministic compile.components compile.backend
    experimental.custom_import activation_checkpoint.preserve_rng_state activation_checkpoint.debug
    activation_checkpoint.determinism_check activation_checkpoint.selective_ac_option
    parallelism.pipeline_parallel_*_less_layers parallelism.pipeline_parallel_microbatch_size
    parallelism.pipeline_parallel_schedule *float8.filter_fqns *float8.precompute_* *float8.fqns
"""
_ASSUMED = {
    "optimizer.name": ("AdamW", "Adam"),
    "optimizer.implementation": ("fused",),
    "optimizer.early_step_in_backward": (False,),
    "training.enable_cpu_offload": (False,),
    "training.mixed_precision_reduce": ("float32",),
    "parallelism.disable_loss_parallel": (False,),
    "parallelism.enable_async_tensor_parallel": (False,),
    "parallelism.context_parallel_load_balancer": ("headtail",),
    "parallelism.expert_parallel_comm_backend": ("standard",),
    "parallelism.pipeline_parallel_schedule_csv": ("",),
    "quantize.linear.float8.enable_fsdp_float8_all_gather": (False,),
    "float8.enable_fsdp_float8_all_gather": (False,),
    "fault_tolerance.enable": (False,),
}


def toml_data(text: str, name: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError, ValueError) as error:
        raise PlanError(f"{name}: This is not valid TOML: {error!s:.300}.") from None


def torchtitan_job_of_data(name: str, data: Mapping[str, Any]) -> TrainerJob:
    settings = Settings()
    settings.add_data(data, lambda keys: name)
    return _job(name, settings, None)


def torchtitan_job_of_launch(name: str, launch: Launch) -> TrainerJob:
    flags, settings = launch.settings, Settings()
    if "module" in flags or "MODULE" in launch.variables:
        raise PlanError(f"{name}: {RECIPES}")
    raw, file = None, launch.variables.get("CONFIG_FILE", "")
    if "job.config_file" in flags:
        raw, file = launch.files.named_by(flags, "job.config_file")
    elif file and (raw := launch.files.find(file)) is None:
        raise PlanError(f"{name}: There is no file {short(file)}. Put it beside this one.")
    if raw is not None:
        settings.add_data(toml_data(decoded(raw, file), file), lambda keys: file)
    for key in ("compile.no_enable", "training.no_compile"):
        if flags.flag(key):
            settings.add_data({"compile": {"enable": False}}, lambda keys: name)
    flags.discard("compile.no_enable", "training.no_compile")
    settings.update(flags)
    return _job(name, settings, launch.devices)


def _job(name: str, settings: Settings, devices: int | None) -> TrainerJob:
    def degree(role: str) -> int:
        return settings.count(f"parallelism.{role}_degree") or 1

    settings.rename(lambda key: _OLD_DEGREES.sub(r"parallelism.\1", _OLD_NAMES.get(key, key)))
    job = TrainerJob(name, "torchtitan", devices, sequence=True, model=_model(settings))
    job.degrees = {
        "pipeline": degree("pipeline_parallel"),
        "replicate": degree("data_parallel_replicate"),
        "data": settings.count("parallelism.data_parallel_shard_degree", open_words=["-1"]),
        "context": degree("context_parallel"),
        "tensor": degree("tensor_parallel"),
    }
    job.expert, job.expert_tensor = degree("expert_parallel"), degree("expert_tensor_parallel")
    policies = {"default": 3, "always": 3, "never": 2}
    job.zero = settings.choice(key := "parallelism.fsdp_reshard_after_forward", policies, 3)
    if degree("pipeline_parallel") > 1:  # There its default is to keep the gathered weights.
        job.zero = 3
        settings.assume(key, "default", "never")
    key = "parallelism.context_parallel_rotate_method"
    job.attention = settings.choice(key, ATTENTION, "all_gather")
    job.precision, job.tokens = _precision(settings), settings.count("training.seq_len") or 2048
    job.batch = settings.count("training.global_batch_size", open_words=["-1"])
    job.microbatch, job.microbatches = settings.count("training.local_batch_size") or 8, 1
    if degree("pipeline_parallel") > 1:
        _read_pipeline(job, settings, degree("pipeline_parallel"), job.microbatch)
    _read_recomputation(job, settings)
    for key, usual in _ASSUMED.items():
        settings.assume(key, *usual)
    if not settings.flag("compile.enable"):
        settings.notes.append("The estimate assumes compiled layers; compile.enable is false.")
    job.notes = [*settings.notes, *settings.unread(_IRRELEVANT)]
    job.with_degrees = _with_degrees
    return job


def _with_degrees(job: TrainerJob, degrees: dict[str, int]) -> TrainerJob:
    job = dataclasses.replace(job, notes=list(job.notes))
    replicas, passes = degrees["data"] * degrees["replicate"], job.microbatches or 1
    if degrees["pipeline"] > 1 and (job.batch or 0) > replicas * passes * (job.microbatch or 1):
        job.notes.append(
            "It empties the pipeline after each local batch, and the plan only after the global "
            "one, so the estimate has too small a bubble."
        )
    is_split = degrees["tensor"] > 1 or degrees["pipeline"] > 1
    if is_split and degrees["data"] == degrees["context"] == 1 and job.precision:
        # Without FSDP, torchtitan has mixed precision only under plain data parallelism.
        stored = job.precision.stored
        job.precision = Precision(stored, stored, stored, job.precision.fp8)
    return job


def _model(settings: Settings) -> dict[str, int]:
    key = str(settings.value("model.name") or "llama3"), str(settings.value("model.flavor"))
    flavor = TORCHTITAN_FLAVORS.get(key)
    return {name: size for name, size in flavor.items() if size} if flavor else {}


def _precision(settings: Settings) -> Precision:
    stored = settings.choice("training.dtype", _DTYPES, "float32")
    compute = settings.choice("training.mixed_precision_param", _DTYPES, "bfloat16")
    converters = [word for word in settings.words("model.converters") if word]
    fp8 = [word for word in converters if word in ("float8", "quantize.linear.float8")]
    if others := [word for word in converters if word not in fp8]:
        settings.remark("model.converters", f"{', '.join(others):.200} is left out.")
    is_fp8 = settings.flag("float8.enable_float8_linear") or bool(fp8)
    return Precision(stored if stored == "bfloat16" else compute, stored, fp8=is_fp8)


def _read_pipeline(job: TrainerJob, settings: Settings, ranks: int, local_batch: int) -> None:
    def key(name: str) -> str:
        return f"parallelism.pipeline_parallel_{name}"

    job.schedule = settings.choice(key("schedule"), SCHEDULES | _OTHER_SCHEDULES, "1f1b")
    typed = str(settings.value(key("schedule")) or "1F1B").lower()
    if typed in ("zbvzerobubble", "dualpipev"):
        settings.remark(key("schedule"), "No plan has V-shaped stages; it is read as interleaved.")
    job.microbatch = settings.count(key("microbatch_size")) or 1
    if count := settings.count(key("microbatches")):
        job.microbatch = local_batch // count or 1
    job.microbatches, rest = divmod(local_batch, job.microbatch)
    if rest:
        raise PlanError(
            f"{job.name}: Microbatches of {job.microbatch} do not divide its local batch of "
            f"{local_batch}."
        )
    parts = settings.value(fqns := "parallelism.module_fqns_per_model_part")
    if parts is not None:
        if not isinstance(parts, list) or not all(isinstance(part, list) for part in parts):
            raise settings.error(fqns, "Expected a list of module names for each stage.")
        counts = [sum(str(name).startswith("layers.") for name in part) for part in parts]
        job.layers_by_stage = lambda layers: counts or [0]
    elif points := settings.words(key("split_points")):
        if not all(re.fullmatch(r"layers\.[0-9]{1,9}", point) for point in points):
            raise settings.error(key("split_points"), "Expected names such as layers.8.")
        starts = [int(point.partition(".")[2]) for point in points]
        job.layers_by_stage = lambda layers: [
            end - start for start, end in zip([0, *starts], [*starts, layers], strict=True)
        ]
    else:
        ends = (
            settings.count(key(f"{end}_stage_less_layers"), least=0) for end in ("first", "last")
        )
        job.layers_by_stage = functools.partial(
            _even_stages,
            stages=ranks * (1 if typed in ("1f1b", "gpipe") else 2),
            size=settings.count(key("layers_per_stage")),
            less=[1 if count is None else count for count in ends],
        )


def _even_stages(layers: int, stages: int, size: int | None, less: list[int]) -> list[int]:
    """The embedding and the head count as `less` layers, and earlier stages get the remainder."""
    total = layers + sum(less)
    stages = math.ceil(total / size) if size else stages
    if stages > layers + 2:
        raise PlanError(f"Its {stages:,} stages are too many for {layers} layers.")
    counts = [total // stages + (stage < total % stages) for stage in range(stages)]
    counts[0] -= less[0]
    counts[-1] -= less[1]
    return counts


def _read_recomputation(job: TrainerJob, settings: Settings) -> None:
    key, option = "activation_checkpoint.mode", "activation_checkpoint.selective_ac_option"
    modes = {mode: mode for mode in ("none", "full", "selective", "memory_budget")}
    mode = settings.choice(key, modes, "selective")
    if mode == "full":
        job.recompute = ("layers",)
    elif mode == "memory_budget":
        settings.remark(key, "The compiler then chooses what to recompute; the plan has nothing.")
    elif mode == "selective" and settings.value(option) == "op":
        job.recompute = ("pointwise",)
        settings.remark(option, "It is read as recompute='pointwise', which keeps every product.")
    elif mode == "selective":
        every = settings.count(option, least=0)
        job.recomputes_every = 2 if every is None else max(every, 1)
