"""Reads DeepSpeed's JSON, as its `runtime/config.py` has it."""

from hp_explore.errors import PlanError
from hp_explore.importers.trainers.job import TrainerJob
from hp_explore.importers.trainers.settings import Settings
from hp_explore.plan.precision import Precision

SIGNS = ("zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu", "bf16", "fp16")
STAGES = {str(stage): stage for stage in range(4)}
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "bfp16": "bfloat16", "fp16": "float16"}
_AUTO = ("auto",)
# Learning rates, logs and checkpoints, and the sizes of buckets.
_IRRELEVANT = """
    optimizer.params.* scheduler.* gradient_clipping steps_per_print wall_clock_breakdown dump_state
    memory_breakdown tensorboard.* wandb.* comet.* csv_monitor.* flops_profiler.* comms_logger.*
    checkpoint.* fp16.*loss_scale* fp16.initial_scale_power fp16.*hysteresis fp16.auto_cast
    prescale_gradients gradient_predivide_factor zero_allow_untested_optimizer
    zero_optimization.*bucket_size zero_optimization.contiguous_gradients
    zero_optimization.allgather_partitions zero_optimization.round_robin_gradients
    zero_optimization.sub_group_size zero_optimization.*_on_model_save
    zero_optimization.*param_persistence_threshold zero_optimization.*max_live_parameters
    zero_optimization.*max_reuse_distance zero_optimization.offload_*.pin_memory
"""
_ASSUMED = {
    "optimizer.type": ("Adam", "AdamW", "FusedAdam"),
    "zero_optimization.overlap_comm": (True,),
    "zero_optimization.reduce_scatter": (True,),
    "zero_optimization.offload_optimizer.device": ("none",),
    "zero_optimization.offload_param.device": ("none",),
    "zero_optimization.zero_hpz_partition_size": (0, 1),
}


def read_deepspeed(job: TrainerJob, settings: Settings) -> None:
    """Apply a DeepSpeed config to the job. What it leaves to "auto" stays as it is."""
    if settings.value("zero_optimization.stage") != "auto":
        default = int(settings.flag("zero_optimization"))  # In old files it is a truth.
        job.zero = settings.choice("zero_optimization.stage", STAGES, default)
    job.degrees.setdefault("data", None)
    if shards := settings.count("zero_optimization.mics_shard_size", open_words=["-1", "0"]):
        job.degrees |= {"replicate": None, "data": shards}
    if tensor := settings.count("tensor_parallel.autotp_size", open_words=["0"]):
        job.degrees["tensor"] = tensor
    if context := settings.count("sequence_parallel_size"):
        job.degrees["context"], job.attention = context, "ulysses"
    _read_batch(job, settings)
    _read_precision(job, settings)
    for key, usual in _ASSUMED.items():
        settings.assume(key, *usual)
    job.notes += [*settings.notes, *settings.unread(_IRRELEVANT)]


def _read_batch(job: TrainerJob, settings: Settings) -> None:
    job.batch = settings.count("train_batch_size", open_words=_AUTO)
    size = settings.count("train_micro_batch_size_per_gpu", open_words=_AUTO)
    count = settings.count(key := "gradient_accumulation_steps", open_words=_AUTO)
    if key not in settings and not (job.batch and size) and (job.batch or size):
        count = 1
    job.microbatch, job.microbatches = size or job.microbatch, count or job.microbatches
    if job.batch and size and count:
        replicas, rest = divmod(job.batch, size * count)
        others = (job.degrees.get("tensor") or 1) * (job.degrees.get("context") or 1)
        if rest or job.devices not in (None, replicas * others):
            raise PlanError(
                f"{job.name}: train_batch_size is {job.batch:,}, which is not {size} samples × "
                f"{count} steps × {'any number of' if rest else job.devices} devices."
            )
        job.devices = replicas * others


def _read_precision(job: TrainerJob, settings: Settings) -> None:
    switches = {"bfloat16": ("bf16.enabled", "bfloat16.enabled"), "float16": ("fp16.enabled",)}
    chosen = [dtype for dtype, keys in switches.items() if settings.flag(*keys)]
    is_open = any(settings.value(*keys) == "auto" for keys in switches.values())
    if len(chosen) > 1:
        raise settings.error("fp16.enabled", "bf16 is enabled too. Leave one of them.")
    if not chosen and is_open and job.precision is None:
        return
    compute = chosen[0] if chosen else job.precision.compute if job.precision else "float32"
    reduce = settings.choice("data_types.grad_accum_dtype", _DTYPES, compute)
    reduce = settings.choice("communication_data_type", _DTYPES, reduce)
    job.precision = Precision(compute, reduce=reduce)
