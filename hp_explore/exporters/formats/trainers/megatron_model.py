"""The flags from which Megatron-LM builds a transformers model's architecture."""

from collections.abc import Iterator

from hp_explore.planning.standard.decoder import Decoder

_LIKE_LLAMA = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
_FAMILIES = (*_LIKE_LLAMA, "deepseek_v3", "gpt2")


def model_notes(decoder: Decoder) -> Iterator[str]:
    config, rope = decoder.config, decoder.rope.get("rope_type", "default")
    if decoder.family not in _FAMILIES:
        yield (
            f"MODEL_ARGS has only the sizes of this {decoder.family} model. Add the flags for its "
            "norms, activation, biases and positions, or Megatron-LM builds a GPT-2."
        )
    elif rope not in ("default", "llama3"):
        yield f"MODEL_ARGS lacks this model's {rope} scaling of rotary positions. Add it."
    if decoder.family in _LIKE_LLAMA and (
        config.hidden_act != "silu"
        or getattr(config, "attention_bias", False)
        or getattr(config, "mlp_bias", False)
        or len(set(getattr(config, "layer_types", None) or ())) > 1
    ):
        yield "MODEL_ARGS has SwiGLU, the usual biases and like layers; this model differs."


def model_flags(decoder: Decoder, tokens: int) -> Iterator[str]:
    config, family = decoder.config, decoder.family
    yield f"--num-layers {decoder.layers}"
    yield f"--hidden-size {decoder.hidden}"
    yield f"--ffn-hidden-size {decoder.ffn}"
    yield f"--num-attention-heads {decoder.heads}"
    if decoder.kv_heads != decoder.heads:
        yield from ("--group-query-attention", f"--num-query-groups {decoder.kv_heads}")
    positions = getattr(config, "max_position_embeddings", None) or 0
    yield f"--max-position-embeddings {max(int(positions), tokens)}"
    yield from ["--untie-embeddings-and-output-weights"] * (not decoder.is_tied)
    if family == "deepseek_v3":
        yield from _latent_attention(decoder)
    else:
        yield f"--kv-channels {decoder.head_size}"
    if family == "gpt2":
        yield f"--norm-epsilon {float(config.layer_norm_epsilon)}"
        yield f"--attention-dropout {float(config.attn_pdrop)}"
        yield f"--hidden-dropout {float(config.resid_pdrop)}"
    elif family in _FAMILIES:
        yield from _like_llama(decoder, tokens)
    if decoder.experts:
        yield from _experts(decoder)


def _like_llama(decoder: Decoder, tokens: int) -> Iterator[str]:
    config = decoder.config
    yield from ("--swiglu", "--disable-bias-linear", "--normalization RMSNorm")
    yield f"--norm-epsilon {float(config.rms_norm_eps)}"
    yield from ["--add-qkv-bias"] * decoder.family.startswith("qwen2")
    yield from ["--qk-layernorm"] * decoder.family.startswith(("qwen3", "deepseek"))
    yield "--position-embedding-type rope"
    yield f"--rotary-base {int(decoder.rope.get('rope_theta', 10000))}"
    if decoder.rope.get("rope_type") == "llama3":
        yield from ("--use-rope-scaling", f"--rope-scaling-factor {float(decoder.rope['factor'])}")
    if (window := getattr(config, "sliding_window", None)) and window < tokens:
        yield f"--window-size {int(window) - 1},0"
    yield from (f"--attention-dropout {float(config.attention_dropout)}", "--hidden-dropout 0.0")


def _latent_attention(decoder: Decoder) -> Iterator[str]:
    yield from ("--multi-latent-attention", "--rope-type rope")
    flags = {
        "q-lora-rank": "q_lora_rank",
        "kv-lora-rank": "kv_lora_rank",
        "qk-head-dim": "qk_nope_head_dim",
        "qk-pos-emb-head-dim": "qk_rope_head_dim",
        "v-head-dim": "v_head_dim",
    }
    for flag, name in flags.items():
        if size := getattr(decoder.config, name):
            yield f"--{flag} {int(size)}"


def _experts(decoder: Decoder) -> Iterator[str]:
    config = decoder.config
    yield f"--num-experts {decoder.experts}"
    yield f"--moe-ffn-hidden-size {decoder.expert_ffn}"
    yield f"--moe-router-topk {decoder.top_k}"
    yield "--moe-grouped-gemm"
    if decoder.family == "deepseek_v3":
        dense = min(int(config.first_k_dense_replace), decoder.layers)
        yield f"--moe-layer-freq '([0]*{dense}+[1]*{decoder.layers - dense})'"
        shared = int(config.n_shared_experts) * decoder.expert_ffn
        yield f"--moe-shared-expert-intermediate-size {shared}"
        yield from ("--moe-router-score-function sigmoid", "--moe-router-enable-expert-bias")
        yield f"--moe-router-num-groups {int(config.n_group)}"
        yield f"--moe-router-group-topk {int(config.topk_group)}"
        yield f"--moe-router-topk-scaling-factor {float(config.routed_scaling_factor)}"
    elif decoder.family in ("qwen2_moe", "qwen3_moe"):
        yield from ["--moe-router-pre-softmax"] * (not config.norm_topk_prob)
        step, plain = int(config.decoder_sparse_step), config.mlp_only_layers or ()
        sparse = [int((at + 1) % step == 0 and at not in plain) for at in range(decoder.layers)]
        if not all(sparse):
            yield f"--moe-layer-freq '[{','.join(map(str, sparse))}]'"
        if shared := getattr(config, "shared_expert_intermediate_size", 0):
            yield f"--moe-shared-expert-intermediate-size {int(shared)}"
            yield "--moe-shared-expert-gate"
