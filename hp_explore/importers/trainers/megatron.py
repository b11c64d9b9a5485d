"""Reads the flags of Megatron-LM's `pretrain_gpt.py`, as its `training/arguments.py` has them."""

import functools
import re

from hp_explore.errors import PlanError
from hp_explore.importers.trainers.job import TrainerJob
from hp_explore.importers.trainers.settings import Settings
from hp_explore.plan.precision import Precision
from hp_explore.planning.standard.limits import PIPELINE_INSIDE_DATA

SIGNS = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "num_attention_heads")
ATTENTION = {"p2p": "ring", "a2a": "ulysses", "all_gather": "all_gather", "allgather": "all_gather"}
_FSDP_STAGES = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
_LONGEST_LAYOUT = 20_000

# Data, learning rates, logs and checkpoints; the model, which comes from the trace; and the
# kernels that the estimate of this trainer assumes.
_IRRELEVANT = """
    data_path data_cache_path data_args_path *_data_path per_split_* split mock_data data_impl
    dataloader_* num_workers num_dataset_builder_threads no_mmap_bin_files eod_mask_loss reset_*
    no_create_attention_mask_in_dataloader tokenizer_* tiktoken_* vocab_* merge_file
    padded_vocab_size make_vocab_size_divisible_by trust_remote_code
    lr lr_* min_lr decoupled_* *weight_decay* clip_grad adam_* seed init_method_* train_iters
    train_samples exit_* *loss_scale* hysteresis calculate_per_token_loss *opt_param_scheduler
    log_* no_log_* logging_level timing_log_* tensorboard_* wandb_* profile* *one_logger*
    eval_* save save_* load no_save_* no_load_* ckpt_* no_ckpt_* dist_ckpt_* use_dist_ckpt finetune
    auto_detect_ckpt_format use_checkpoint_args pretrained_checkpoint async_save manual_gc*
    distributed_backend distributed_timeout_* local_rank empty_unused_memory_level rerun_mode
    no_check_for_nan_in_loss_and_grad use_cpu_initialization no_initialization
    use_mcore_models max_position_embeddings position_embedding_type no_position_embedding rotary_*
    use_rotary_position_embeddings use_rope_scaling rope_* normalization norm_epsilon swiglu
    squared_relu openai_gelu *_dropout disable_bias_linear add_qkv_bias qk_layernorm kv_channels
    untie_embeddings_and_output_weights apply_layernorm_1p window_size multi_latent_attention
    *_lora_rank *_head_dim mscale* attention_softmax_in_fp32 apply_query_key_layer_scaling
    moe_router_* moe_aux_loss_coeff moe_z_loss_coeff moe_layer_freq moe_per_layer_logging
    moe_shared_expert_intermediate_size moe_shared_expert_gate moe_grouped_gemm moe_permute_fusion
    use_flash_attn no_masked_softmax_fusion cross_entropy_* fp8_amax_* fp8_margin fp8_recipe
    overlap_grad_reduce overlap_param_gather
"""
_ASSUMED = {
    "optimizer": ("adam",),
    "transformer_impl": ("transformer_engine",),
    "attention_backend": ("auto", "flash", "fused"),
    "moe_token_dispatcher_type": ("alltoall",),
    "recompute_modules": ("core_attn",),
}


def megatron_job(name: str, settings: Settings, devices: int | None) -> TrainerJob:
    job = TrainerJob(name, "megatron", devices, model=_model(settings))
    pipeline = settings.count("pipeline_model_parallel_size") or 1
    job.degrees = {
        "pipeline": pipeline,
        "replicate": settings.count("num_distributed_optimizer_instances") or 1,
        "data": None,
        "context": settings.count("context_parallel_size") or 1,
        "tensor": settings.count("tensor_model_parallel_size", "model_parallel_size") or 1,
    }
    job.expert = settings.count("expert_model_parallel_size") or 1
    job.expert_tensor = settings.count("expert_tensor_parallel_size")
    job.order = PIPELINE_INSIDE_DATA if settings.flag("use_tp_pp_dp_mapping") else job.order
    job.sequence, job.zero = settings.flag("sequence_parallel"), _zero(settings)
    job.attention, job.precision = _attention(settings), _precision(settings)
    job.microbatch = settings.count("micro_batch_size")
    job.batch, job.tokens = settings.count("global_batch_size"), settings.count("seq_length")
    job.microbatches = None if job.batch or not job.microbatch else 1
    _read_stages(job, settings, pipeline)
    _read_recomputation(job, settings)
    for key, usual in _ASSUMED.items():
        settings.assume(key, *usual)
    job.notes = [*settings.notes, *settings.unread(_IRRELEVANT)]
    overlaps = ("overlap_grad_reduce", *["overlap_param_gather"] * (job.zero == 1))
    if lacks := [f"--{key}".replace("_", "-") for key in overlaps if key not in settings]:
        job.notes.append(f"The estimate assumes {' and '.join(lacks)}, which the job lacks.")
    return job


def _model(settings: Settings) -> dict[str, int]:
    heads, width = settings.count("num_attention_heads"), settings.count("ffn_hidden_size")
    groups, experts = settings.count("num_query_groups"), settings.count("num_experts")
    sizes = {
        "layers": settings.count("num_layers"),
        "hidden": settings.count("hidden_size"),
        "heads": heads,
        "kv_heads": groups if settings.flag("group_query_attention") else heads,
        "ffn": None if experts else width,
        "experts": experts,
        "expert_ffn": settings.count("moe_ffn_hidden_size") or (experts and width),
        "top_k": experts and settings.count("moe_router_topk"),
    }
    return {name: size for name, size in sizes.items() if size}


def _zero(settings: Settings) -> int:
    stage = int(settings.flag("use_distributed_optimizer"))
    if settings.flag("use_megatron_fsdp", "use_custom_fsdp"):
        return settings.choice("data_parallel_sharding_strategy", _FSDP_STAGES, 3)
    if settings.flag("use_torch_fsdp2"):
        return 2 if settings.flag("torch_fsdp2_no_reshard_after_forward") else 3
    # Megatron-DeepSpeed's flag.
    return settings.choice("zero_stage", {str(n): n for n in range(4)}, stage)


def _attention(settings: Settings) -> str:
    first, *others = settings.words("cp_comm_type") or ["p2p"]
    if first not in ATTENTION or set(others) - {first}:
        settings.remark("cp_comm_type", "A plan has one kind of attention; it is read as p2p.")
        return "ring"
    return ATTENTION[first]


def _precision(settings: Settings) -> Precision:
    is_fp8, is_fp16 = settings.value("fp8_format") is not None, settings.flag("fp16")
    is_wide = settings.flag("accumulate_allreduce_grads_in_fp32")
    if settings.flag("bf16"):
        if is_fp16:
            raise settings.error("fp16", "The job has --bf16 too. Leave one of them.")
        reduce = "bfloat16" if settings.flag("grad_reduce_in_bf16") else "float32"
        return Precision("bfloat16", reduce=reduce, fp8=is_fp8)
    if is_fp16:
        return Precision("float16", reduce="float32" if is_wide else "float16", fp8=is_fp8)
    return Precision("float32", fp8=is_fp8)


def _read_stages(job: TrainerJob, settings: Settings, ranks: int) -> None:
    if (layout := settings.value(key := "pipeline_model_parallel_layout")) is not None:
        counts = _layout(settings, key, str(layout))
        job.layers_by_stage = lambda layers: counts
        return
    job.layers_by_stage = functools.partial(
        _even_stages,
        ranks=ranks,
        size=settings.count("num_layers_per_virtual_pipeline_stage"),
        virtual=settings.count("num_virtual_stages_per_pipeline_rank"),
        first=settings.count("decoder_first_pipeline_num_layers"),
        last=settings.count("decoder_last_pipeline_num_layers"),
        embedding=settings.flag("account_for_embedding_in_pipeline_split"),
        loss=settings.flag("account_for_loss_in_pipeline_split"),
    )


def _layout(settings: Settings, key: str, text: str) -> list[int]:
    """Count each stage's layers in a layout such as `Et*3|(tt|)*29,m|L`."""
    text, budget = text.replace(",", "").replace("\\", ""), _LONGEST_LAYOUT

    def repeated(found: re.Match[str]) -> str:
        nonlocal budget
        budget -= len(found[1]) * int(found[2][:9])
        return found[1] * int(found[2]) if budget >= 0 else "?"

    for pattern in (r"\(([^()]+)\)\*([0-9]+)", r"(.)\*([0-9]+)"):
        text = re.sub(pattern, repeated, text)
    if not re.fullmatch(r"E[tm|]*L", text):
        raise settings.error(key, "Expected a layout such as 'Et*3|t*4|t*4|t*3L'.")
    if "m" in text:
        settings.remark(key, "Its layers for multi-token prediction are left out.")
    counts = [stage.count("t") for stage in text.split("|")]
    if 0 in counts[1:-1]:
        raise settings.error(key, "Only a plan's first and last stage can be without layers.")
    return counts


def _even_stages(
    layers: int,
    ranks: int,
    size: int | None,
    virtual: int | None,
    first: int | None,
    last: int | None,
    embedding: bool,
    loss: bool,
) -> list[int]:
    ends = {at: count for at, count in ((0, first), (ranks - 1, last)) if count}
    others, total = ranks - len(ends), layers + embedding + loss
    each, rest = divmod(total - sum(ends.values()), max(others, 1))
    virtual = virtual or (each // size if size else 1)
    own = [ends.get(rank, each) for rank in range(ranks)]
    if rest or not 0 < virtual <= total or any(count % (size or virtual) for count in own):
        raise PlanError(
            f"Its pipeline of {ranks} ranks does not divide {total} layers into equal stages"
            + (f" of {size}." if size else ".")
        )
    counts = [count // virtual for count in own] * virtual
    counts[0] -= embedding
    counts[-1] -= loss
    return counts


def _read_recomputation(job: TrainerJob, settings: Settings) -> None:
    kinds = {"selective": "attention", "full": "layers"}
    kind = settings.choice("recompute_granularity", kinds, None)
    is_block = settings.choice("recompute_method", {"uniform": False, "block": True}, False)
    count = settings.count("recompute_num_layers", least=0)
    if settings.flag("recompute_activations") or kind == "attention":
        modules = settings.words("recompute_modules") or ["core_attn"]
        job.recompute = ("attention",) * ("core_attn" in modules)
    elif kind and is_block:
        job.recomputes_first = count or 0
    elif kind or settings.flag("checkpoint_activations"):
        job.recompute = ("layers",)
        if count and count > 1:
            settings.remark("recompute_num_layers", "The plan recomputes one layer at a time.")
