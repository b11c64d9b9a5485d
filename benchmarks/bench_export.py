"""From a large model's config to its exported file, beside building it and one forward on meta."""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from measure import Row, show

import hp_explore as hp

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.models import llama3_config

TOKENS = 4096
LLAMA_405B = llama3_config("405b")
DEEPSEEK_V3 = transformers.DeepseekV3Config(
    architectures=["DeepseekV3ForCausalLM"], dtype="bfloat16"
)


def on_meta(config: transformers.PreTrainedConfig, batch: int) -> float:
    start = time.process_time()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
        # With no cache, transformers would read the positions, which meta tensors do not have.
        model(input_ids=torch.zeros(batch, TOKENS, dtype=torch.long), use_cache=True)
    return time.process_time() - start


def row(name: str, config: Any, batch: int, mesh: hp.Mesh, **roles: Any) -> Row:
    on_meta(config, batch)  # Imports the model's code.
    before, start = on_meta(config, batch), time.process_time()
    program = hp.trace(config, batch=batch, tokens=TOKENS)
    with tempfile.TemporaryDirectory() as folder:
        sharded = hp.infer(program, hp.preset(program, mesh, **roles))
        sharded.export(Path(folder, "parallel.py"), "torch")
    ours = time.process_time() - start
    peer = (before + on_meta(config, batch)) / 2  # A shared machine's speed drifts meanwhile.
    work = f"From {name}'s config to its `torch` export"
    return Row(work, "building it on meta, and one forward", ours, peer, 5)


def rows() -> list[Row]:
    dense = {"data": "dp", "tensor": "tp", "zero": 3}
    return [
        row("Llama 3 405B", LLAMA_405B, 64, hp.Mesh(dp=64, tp=8), **dense),
        row("DeepSeek-V3", DEEPSEEK_V3, 64, hp.Mesh(ep=64), data="ep", expert="ep"),
    ]


if __name__ == "__main__":
    show(rows())
