"""Published training runs, and our estimates of them. docs/estimates.md gives the credits."""

import csv
import functools
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers

import hp_explore as hp

_FILE = Path(__file__).parents[2] / "benchmarks" / "data" / "measured_runs.csv"
_TEXT = ("trainer", "cluster", "family", "attention", "recompute")
# The Playbook's own bus bandwidths in GB/s, at 256 MB, by the number of devices.
_PLAYBOOK_COLLECTIVES = {
    "all_reduce": {8: 436, 16: 362, 32: 160, 64: 100, 128: 85},
    "all_gather": {8: 250, 16: 185, 32: 119, 64: 69, 128: 55},
    "reduce_scatter": {8: 250, 16: 182, 32: 116, 64: 69, 128: 55},
}


def measured_runs():
    def typed(key, text):
        return text if key in _TEXT else float(text or 0) if "." in text else int(text or 0)

    with _FILE.open(newline="") as file:
        rows = list(csv.DictReader(file))
    return [SimpleNamespace(**{key: typed(key, text) for key, text in row.items()}) for row in rows]


def hardware_of(run):
    if run.cluster != "h100-efa":
        return run.cluster
    rows = [
        {"kind": kind, "devices": devices, "bytes": 256e6, "bus_bandwidth": rate * 1e9}
        for kind, rates in _PLAYBOOK_COLLECTIVES.items()
        for devices, rate in rates.items()
    ]
    return {"like": "h100", "collectives": rows}


def _config(run):
    """GPT-2's code stands in for MPT's and for Megatron's GPT."""
    shape = {"num_hidden_layers": run.layers, "hidden_size": run.hidden, "vocab_size": run.vocab}
    shape |= {"num_attention_heads": run.heads, "tie_word_embeddings": bool(run.tied)}
    if run.family == "llama":
        return "llama", shape | {"num_key_value_heads": run.kv_heads, "intermediate_size": run.ffn}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), run.dropout)
    return "gpt2", shape | dropouts | {"n_positions": run.tokens, "activation_function": "gelu"}


@functools.lru_cache(maxsize=4)
def _traced(family, options, attention, batch, tokens):
    config = transformers.AutoConfig.for_model(family, **dict(options))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation=attention
        )
    ids = torch.zeros(batch, tokens, dtype=torch.long)
    return hp.trace(model.train(), (), {"input_ids": ids, "labels": ids, "use_cache": False})


def estimate_of(run):
    family, options = _config(run)
    program = _traced(family, tuple(options.items()), run.attention, run.batch, run.tokens)
    stages = {"schedule": "interleaved", "virtual_stages": run.chunks} if run.chunks > 1 else {}
    plan = hp.preset(
        program,
        hp.Mesh(pp=run.pp, dp=run.dp, tp=run.tp),
        pipeline="pp",
        data="dp",
        tensor="tp",
        sequence=bool(run.sequence),
        zero=run.zero,
        microbatches=run.microbatches,
        recompute=run.recompute or None,
        **stages,
    )
    return hp.infer(program, plan).cost(hardware_of(run), trainer=run.trainer)
