"""Small language models, and their standard plans, for the tests of other trainers' formats."""

import functools
import subprocess

import torch
import transformers

import hp_explore as hp

BATCH, TOKENS, LAYERS = 32, 16, 8
SIZES = {
    "num_hidden_layers": LAYERS,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 128,
}
_CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES),
    "experts": lambda: transformers.Qwen3MoeConfig(
        **SIZES | {"num_hidden_layers": 2},
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
    ),
}
ROLES = {
    "pp": "pipeline",
    "rep": "replicate",
    "dp": "data",
    "ep": "expert",
    "cp": "context",
    "tp": "tensor",
}


@functools.cache
def program_of(name="llama"):
    config, ids = _CONFIGS[name](), torch.zeros(BATCH, TOKENS, dtype=torch.long)
    config.dtype = "bfloat16"
    return hp.trace(config, (), {"input_ids": ids, "labels": ids, "use_cache": False})


def standard(axes, name="llama", **options):
    """The preset in which each axis has its usual role."""
    roles = {ROLES[axis]: axis for axis in axes}
    return hp.preset(program_of(name), hp.Mesh(**axes), **roles | options)


def with_starts(plan, *layers):
    starts = [f"model.layers.{layer}" for layer in layers]
    return plan.replace(
        pipeline={"axis": "pp", "starts": starts, "schedule": plan.pipeline.schedule},
        microbatches=plan.microbatches,
    )


def words_from_bash(script):
    """What bash passes to torchrun, which a function stands in for."""
    text = 'torchrun() { printf "%s\\0" "$@"; }\n' + script
    done = subprocess.run(["bash", "-c", text], capture_output=True, text=True, check=True)
    return done.stdout.split("\0")[:-1]
