"""Names a model as torchtitan does, or writes the module that adds it."""

from typing import Any, NamedTuple

from hp_explore.planning.standard.decoder import TORCHTITAN_FLAVORS, Decoder

_NAMES = {"llama": "llama3", "mistral": "llama3", "qwen3_moe": "qwen3"}
_MODULE = """\
import dataclasses
from torchtitan.distributed.pipeline_parallel import pipeline_llm
from torchtitan.models import {family}
{imports}from torchtitan.protocols.train_spec import register_train_spec
args = {family}.{kind}(
{arguments})
spec = dataclasses.replace(
    {family}.get_train_spec(), model_args={{"custom": args}}, pipelining_fn=pipeline_llm
)
register_train_spec("{family}_custom", spec)
"""


class TitanModel(NamedTuple):
    name: str
    flavor: str
    notes: tuple[str, ...] = ()
    source: str = ""  # Of `module`, which registers it.
    module: str = "custom_model"


def titan_model(decoder: Decoder, tokens: int, has_pipeline: bool) -> TitanModel:
    name, config = _NAMES.get(decoder.family, decoder.family), decoder.config
    is_usual = (
        getattr(config, "hidden_act", None) == "silu"
        and not any(getattr(config, key, False) for key in ("attention_bias", "mlp_bias"))
        and (getattr(config, "sliding_window", None) or tokens) >= tokens
        and not getattr(config, "mlp_only_layers", None)
        and getattr(config, "decoder_sparse_step", 1) == 1
    )
    if name == "llama3":
        is_usual &= not decoder.is_tied and decoder.head_size * decoder.heads == decoder.hidden
    if is_usual and (flavor := _flavor(name, decoder)) and not (name == "qwen3" and has_pipeline):
        return TitanModel(name, flavor)
    if not is_usual or name not in ("llama3", "qwen3"):
        note = (
            f"torchtitan has no such {decoder.family} model. Register a TrainSpec for it, and name "
            "that under [model]; the rest of this file holds for it."
        )
        return TitanModel(name, "custom", (note,))
    arguments = _llama(decoder) if name == "llama3" else _qwen(decoder)
    imported = (
        "llama3.model.args import RoPEScalingArgs" if name == "llama3" else "moe import MoEArgs"
    )
    source = _MODULE.format(
        family=name,
        kind="TransformerModelArgs" if name == "llama3" else "Qwen3ModelArgs",
        imports=f"from torchtitan.models.{imported}\n" * (name == "llama3" or decoder.experts > 0),
        arguments="".join(f"    {key}={value},\n" for key, value in arguments.items()),
    )
    lacks = "a pipeline for this model" if _flavor(name, decoder) else "a model of these sizes"
    note = f"torchtitan lacks {lacks}, so save custom_model.py from the file's header beside it."
    return TitanModel(f"{name}_custom", "custom", (note,), source)


def _flavor(name: str, decoder: Decoder) -> str | None:
    for (family, flavor), sizes in TORCHTITAN_FLAVORS.items():
        is_alike = all(getattr(decoder, key) == size for key, size in sizes.items())
        is_tied = flavor in ("0.6B", "1.7B", "4B")
        if family == name and is_alike and is_tied == decoder.is_tied:
            return flavor if name != "qwen3" or decoder.head_size == 128 else None
    return None


def _sizes(decoder: Decoder) -> dict[str, Any]:
    return {
        "dim": decoder.hidden,
        "n_layers": decoder.layers,
        "n_heads": decoder.heads,
        "n_kv_heads": decoder.kv_heads,
        "vocab_size": decoder.vocabulary,
        "norm_eps": float(decoder.config.rms_norm_eps),
        "rope_theta": float(decoder.rope.get("rope_theta", 10000)),
    }


def _llama(decoder: Decoder) -> dict[str, Any]:
    factor = decoder.rope["factor"] if decoder.rope.get("rope_type") == "llama3" else 1
    # The MLP's width is 8/3 of dim, times the multiplier, rounded up to a multiple.
    return _sizes(decoder) | {
        "ffn_dim_multiplier": f"1 / {decoder.hidden}",
        "multiple_of": decoder.ffn,
        "rope_scaling_args": f"RoPEScalingArgs(scaling_factor={float(factor)})",
    }


def _qwen(decoder: Decoder) -> dict[str, Any]:
    arguments = _sizes(decoder) | {"head_dim": decoder.head_size, "hidden_dim": decoder.ffn}
    arguments["enable_weight_tying"] = decoder.is_tied
    if decoder.experts:
        arguments |= {"moe_enabled": True, "moe_inter_dim": decoder.expert_ffn}
        arguments["moe_args"] = (
            f"MoEArgs({decoder.experts}, num_shared_experts=0, top_k={decoder.top_k}, "
            f'score_func="softmax", route_norm={bool(decoder.config.norm_topk_prob)}, '
            "score_before_experts=False)"
        )
    return arguments
