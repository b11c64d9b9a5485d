"""The estimate of a whole training step, beside the inference of the same plan."""

import sys
from pathlib import Path

import transformers
from bench_inference import seconds
from measure import Row, show

import hp_explore as hp

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.models import llama3_config

LLAMA_405B = llama3_config("405b")


def row(microbatches: int) -> Row:
    def traced() -> hp.Program:
        return hp.trace(LLAMA_405B, batch=128 * microbatches, tokens=(1 << 19) // microbatches)

    roles = {"pipeline": "pp", "data": "dp", "tensor": "tp", "sequence": True, "zero": 1}
    step = {"schedule": "interleaved", "virtual_stages": 8, "microbatches": microbatches}
    plan = hp.preset(traced(), hp.Mesh(pp=16, dp=128, tp=8), **roles, **step)
    program, made = traced(), []  # A new program, of which nothing is cached.
    inference = seconds(lambda: made.append(hp.infer(program, plan)))
    estimate = seconds(lambda: made[0].cost(trainer="megatron"))
    work = f"First estimate of Llama 3 405B on 16,384 devices, {microbatches:,} microbatches"
    return Row(work, "its inference", estimate, inference, 2)


def rows() -> list[Row]:
    config = transformers.LlamaConfig(num_hidden_layers=1, architectures=["LlamaForCausalLM"])
    hp.infer(hp.trace(config), hp.Plan(hp.Mesh(x=1))).cost(trainer="megatron")  # The imports.
    return [row(64), row(1024)]


if __name__ == "__main__":
    show(rows())
