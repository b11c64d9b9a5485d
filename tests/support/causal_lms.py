"""Any causal language model of transformers at a tiny size."""

import dataclasses
import re

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

BATCH, TOKENS, VOCABULARY, LAYERS = 4, 6, 99, 4
MOST_PARAMETERS = 20_000_000

# The first pattern that matches a field of a config gives its size. None leaves it as it is.
_SIZES = [
    (r"_token_(id|index)$", None),
    (r"(^|_)vocab_size$|^vocab_size_per|_vocab$|^ngram_vocab_size_base$", VOCABULARY),
    (r"^(num_hidden_|n_|num_|(num_)?(en|de)coder_)layers?$|^num_blocks$", LAYERS),
    (r"^(num_(key_value|kv)_heads|num_query_groups|swa_num_key_value_heads)$", 2),
    (r"^indexer_kv_heads$", 1),
    (r"heads?$(?<!d_head)(?<!dim_head)", 4),
    (r"^(num_experts_per_tok|moe_topk|moe_k|top_k_experts)$", 2),
    (r"^(n_routed|num|num_local|moe_num)_experts$|^zero_expert_num$", 4),
    (r"^n_groups$", 2),
    (r"^(n_group|topk_group|first_k_dense_replace|(attn|expert)_layer_offset)$", 1),
    (r"^(attn|expert)_layer_period$", 2),
    (r"^(hidden_size|d_model|n_embd|emb_dim|embedding_(dim|size)|word_embed_proj_dim)$", 32),
    (r"^(lru_width|(input|output)_embedding_size|hidden_size_global|ple_embed_dim)$", 32),
    (r"^(qk_nope|qk_rope)_head_dim$|^rotary_dim$", 4),
    (r"^(mamba_d_head|mamba_head_?dim)$", 16),
    (r"head_(dim|size)$|^(d_head|dim_head|kv_channels)$", 8),
    (r"intermediate_size|ffn_(dim|hidden_size)$|^(d_inner|n_inner|dff|dim_ff|mlp_dim)$", 64),
    (r"^(feed_forward_size|mamba_d_ssm|mlp_hidden_size)$", 64),
    (r"_hidden_size$|^(mm_embed_dim|output_proj_dims|(shape_|pronunciation_)?embed_dim|d_ff)$", 32),
    (r"_rank$|_lowrank$|state_size$|d_state$|per_layer_input$|router_hidden_size", 8),
    (r"chunk_size$|^(sliding_)?window(_size)?$|^index_topk$", 4),
    (
        r"^(max_(position_embeddings|target_positions)|n_positions|n_ctx|max_seq_len|context_length)$",
        64,
    ),
]

# Some configs leave these open, and their models cannot do without them.
_NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")

_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 8}
_HYBRID = ["linear_attention", "hybrid"] * 2
# Where settings must agree in ways that the patterns do not know.
_PARTICULAR = {
    "CohereCompassTextConfig": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [1, 1, 2],
            }
        }
    },
    "DbrxConfig": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "Dots1Config": {"n_shared_experts": 1},
    "Dots3NoteTextConfig": {
        **dict.fromkeys(("swa_num_attention_heads", "swa_num_key_value_heads"), 4),
        **dict.fromkeys(("swa_q_lora_rank", "swa_kv_lora_rank", "swa_v_head_dim"), 8),
        **{"swa_head_dim": 8, "swa_qk_nope_head_dim": 4},
    },
    "GPTNeoConfig": {"attention_types": [[["global", "local"], 2]]},
    "Gemma3nTextConfig": {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "Kolibri1_1Config": {"head_dim": 16, "index_num_heads": 2},
    "Lfm2MoeConfig": {"layer_types": ["conv", "full_attention"] * 2},
    "LongcatFlashConfig": {"head_dim": 4},
    "Mamba2Config": {"head_dim": 16},
    "MoshiConfig": {"audio_vocab_size": VOCABULARY},
    "Qwen4ExpTextConfig": _INDEXER | {"indexer_budget": 4, "indexer_compress_ratio": 2},
    "ReformerConfig": {"axial_pos_embds_dim": [8, 24], "axial_pos_shape": [8, 8]},
    "XmodConfig": {"default_language": "en_XX"},
    "Zamba2Config": {"layers_block_type": _HYBRID},
    "ZambaConfig": {"layers_block_type": _HYBRID},
    "ZayaConfig": {"num_experts_per_tok": 1},
}


def class_names():
    named = {name for name in dir(transformers) if re.fullmatch(r"(?!Auto)\w+ForCausalLM", name)}
    return sorted(named | set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()))


def tiny_settings(config_class):
    settings = {}
    for field in dataclasses.fields(config_class):
        name, default = field.name, field.default
        part = config_class.sub_configs.get(name)
        size = next((size for pattern, size in _SIZES if re.search(pattern, name)), None)
        if part is transformers.AutoConfig:
            part = getattr(config_class(), name) and type(getattr(config_class(), name))
        if part:
            settings[name] = tiny_settings(part) | {"model_type": part.model_type}
        elif name.endswith(("_token_id", "_token_index")) and default is not None:
            settings[name] = default if type(default) is int and default < 3 else 2
        elif size and (default > 0 if type(default) is int else name in _NEEDED):
            settings[name] = size
        elif name == "is_decoder":
            settings[name] = True
    if "qk_rope_head_dim" in settings:  # Latent attention has as many KV heads as query heads.
        settings |= {"num_key_value_heads": 4} if "num_key_value_heads" in settings else {}
        settings.pop("head_dim", None)
    return settings | _PARTICULAR.get(config_class.__name__, {})


def tiny_causal_lm(name):
    """The model and its inputs."""
    model_class = getattr(transformers, name)
    config = model_class.config_class(**tiny_settings(model_class.config_class))
    model = with_random_weights(lambda: model_class(config))
    return model, {"input_ids": torch.randint(3, VOCABULARY, (BATCH, TOKENS)), "use_cache": False}


def with_random_weights(build):
    """The model in eval mode. No bias is zero and no norm weight is one."""
    with torch.device("meta"):
        count = sum(weight.numel() for weight in build().parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"{count:,} parameters are not tiny")
    torch.manual_seed(0)
    model = build().float().eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) / 20
    return model
