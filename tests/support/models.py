"""Unmodified transformers models for tests and benchmarks: tiny with weights, large on meta."""

import functools

import torch
import transformers

import hp_explore as hp

BATCH, TOKENS, VOCABULARY = 4, 8, 67

_ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_TEXT = _ENCODER | {"vocab_size": VOCABULARY, "max_position_embeddings": 64}
_DECODER = _TEXT | {
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

FAMILIES = {
    "llama": ("LlamaForCausalLM", _DECODER | {"tie_word_embeddings": True}),
    "gpt2": (
        "GPT2LMHeadModel",
        {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64, "vocab_size": VOCABULARY}
        | {"bos_token_id": 1, "eos_token_id": 2},
    ),
    "qwen3": ("Qwen3ForCausalLM", _DECODER | {"head_dim": 8}),
    "phi3": ("Phi3ForCausalLM", _DECODER),
    "bert": ("BertModel", _TEXT),
    "vit": ("ViTModel", _ENCODER | {"image_size": 16, "patch_size": 4}),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_heads": 4, "num_layers": 2}
        | {"vocab_size": VOCABULARY},
    ),
    "mixtral": ("MixtralForCausalLM", _DECODER | {"num_local_experts": 4}),
}

# Layers, width, feed-forward width and heads, from table 3 of "The Llama 3 Herd of Models".
_LLAMA3 = {
    "8b": (32, 4096, 14336, 32),
    "70b": (80, 8192, 28672, 64),
    "405b": (126, 16384, 53248, 128),
}


def tiny(family, **config):
    """A new model in eval mode, and its keyword inputs. No bias is zero, no norm weight one."""
    class_name, sizes = FAMILIES[family]
    model_class = getattr(transformers, class_name)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = model_class(model_class.config_class(**sizes | config)).eval()
        for weight in model.parameters():
            weight += torch.randn_like(weight) / 16
        if family == "vit":
            return model, {"pixel_values": torch.randn(BATCH, 3, 16, 16)}
        names = ["input_ids", "decoder_input_ids"] if family == "t5" else ["input_ids"]
        inputs = {n: torch.randint(3, model.config.vocab_size, (BATCH, TOKENS)) for n in names}
    return model, inputs if family == "bert" else inputs | {"use_cache": False}


@functools.cache
def tiny_program(family):
    model, inputs = tiny(family)
    return hp.trace(model, (), inputs)


def llama3_config(size="8b", layers=None):
    depth, width, feed_forward, heads = _LLAMA3[size]
    return transformers.LlamaConfig(
        num_hidden_layers=layers or depth,
        hidden_size=width,
        intermediate_size=feed_forward,
        num_attention_heads=heads,
        num_key_value_heads=8,
        vocab_size=128_256,
        max_position_embeddings=8192,
        rope_parameters={"rope_type": "default", "rope_theta": 500_000.0},
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
    )


def llama3(size="8b", layers=None):
    """In bfloat16 on the meta device."""
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(llama3_config(size, layers)).eval()


@functools.cache
def llama3_program(size="8b", layers=None, batch=8, tokens=128):
    return hp.trace(llama3(size, layers), batch=batch, tokens=tokens)
