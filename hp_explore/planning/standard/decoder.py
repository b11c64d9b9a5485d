"""The sizes of a transformers language model, by which other trainers build their own."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hp_explore.graph.program import Program


class Decoder(NamedTuple):
    config: Any
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    ffn: int
    vocabulary: int
    experts: int
    expert_ffn: int
    top_k: int

    @property
    def family(self) -> str:
        return str(self.config.model_type)

    @property
    def rope(self) -> Mapping[str, Any]:
        return getattr(self.config, "rope_parameters", None) or {}

    @property
    def is_tied(self) -> bool:
        return bool(getattr(self.config, "tie_word_embeddings", False))


SIZE_WORDS = {
    "layers": "layers",
    "hidden": "hidden features",
    "heads": "heads",
    "kv_heads": "KV heads",
    "ffn": "features in its MLP",
    "vocabulary": "tokens in its vocabulary",
    "experts": "experts",
    "expert_ffn": "features in an expert",
    "top_k": "experts for each token",
}

# The models that torchtitan 0.2.2 has, with their sizes in the order of `SIZE_WORDS`.
_FLAVORS = {
    ("llama3", "debugmodel"): (6, 256, 16, 16, 768, 2048),
    ("llama3", "8B"): (32, 4096, 32, 8, 14336, 128256),
    ("llama3", "70B"): (80, 8192, 64, 8, 28672, 128256),
    ("llama3", "405B"): (126, 16384, 128, 8, 53248, 128256),
    ("qwen3", "0.6B"): (28, 1024, 16, 8, 3072, 151936),
    ("qwen3", "1.7B"): (28, 2048, 16, 8, 6144, 151936),
    ("qwen3", "4B"): (36, 2560, 32, 8, 9728, 151936),
    ("qwen3", "8B"): (36, 4096, 32, 8, 12288, 151936),
    ("qwen3", "14B"): (40, 5120, 40, 8, 17408, 151936),
    ("qwen3", "32B"): (64, 5120, 64, 8, 25600, 151936),
    ("qwen3", "30B-A3B"): (48, 2048, 32, 4, 6144, 151936, 128, 768, 8),
    ("qwen3", "235B-A22B"): (94, 4096, 64, 4, 12288, 151936, 128, 1536, 8),
    ("deepseek_v3", "16B"): (27, 2048, 16, 16, 10944, 102400, 64, 1408, 6),
    ("deepseek_v3", "236B"): (60, 5120, 128, 128, 12288, 102400, 160, 1536, 6),
    ("deepseek_v3", "671B"): (61, 7168, 128, 128, 18432, 129280, 256, 2048, 8),
}
TORCHTITAN_FLAVORS = {
    key: dict.fromkeys(SIZE_WORDS, 0) | dict(zip(SIZE_WORDS, sizes, strict=False))
    for key, sizes in _FLAVORS.items()
}


def decoder_of(program: Program) -> Decoder | None:
    config = getattr(program.root.callee, "config", None)

    def size(*names: str) -> int:
        values = (getattr(config, name, None) for name in names)
        return next((value for value in values if type(value) is int and value), 0)

    layers, hidden = size("num_hidden_layers"), size("hidden_size")
    heads, vocabulary = size("num_attention_heads"), size("vocab_size")
    if not (layers and hidden and heads and vocabulary) or size(
        "decoder_layers", "num_decoder_layers"
    ):
        return None
    ffn = size("intermediate_size", "n_inner", "ffn_dim") or 4 * hidden
    experts = size("num_local_experts", "num_experts", "n_routed_experts")
    return Decoder(
        config,
        layers,
        hidden,
        heads,
        size("num_key_value_heads") or heads,
        size("head_dim") or hidden // heads,
        ffn,
        vocabulary,
        experts,
        experts and (size("moe_intermediate_size") or ffn),
        experts and size("num_experts_per_tok"),
    )


def weights_dtype(program: Program) -> str:
    """Name the dtype of the largest weight."""
    largest = max(program.params.values(), key=lambda value: value.type.numel, default=None)
    return str(largest.type.dtype).removeprefix("torch.") if largest else "float32"
