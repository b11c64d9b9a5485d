"""A shell script that starts Megatron-LM's `pretrain_gpt.py`."""

import itertools
from collections.abc import Iterator

from hp_explore.exporters.formats.trainers.common import Runnable, language_model, runnable
from hp_explore.exporters.formats.trainers.megatron_model import model_flags, model_notes
from hp_explore.inference import RankProgram
from hp_explore.plan.precision import Precision
from hp_explore.planning.standard.limits import USUAL_ORDER, first_layers_recomputed, is_in_order

_ATTENTION = {"ring": "p2p", "ulysses": "a2a", "all_gather": "all_gather"}
_USAGE = (
    "Start it in Megatron-LM's folder, on each node, with NODE_RANK and MASTER_ADDR set.",
    "It trains on mock data at a trial learning rate: change DATA_ARGS and OPTIMIZER_ARGS.",
)
_LAUNCH = """
torchrun --nnodes "$NNODES" --nproc_per_node "$GPUS_PER_NODE" --node_rank "${NODE_RANK:-0}" \\
    --master_addr "${MASTER_ADDR:-localhost}" --master_port "${MASTER_PORT:-29500}" \\
    pretrain_gpt.py "${MODEL_ARGS[@]}" "${PARALLEL_ARGS[@]}" "${STEP_ARGS[@]}" \\
    "${OPTIMIZER_ARGS[@]}" "${DATA_ARGS[@]}" "$@"
"""


def megatron_script(ranks: RankProgram) -> str:
    decoder, run = language_model(ranks.program, "Megatron-LM"), runnable(ranks, "megatron")
    groups = {
        "MODEL_ARGS": model_flags(decoder, run.tokens),
        "PARALLEL_ARGS": _parallel_flags(run, bool(decoder.experts)),
        "STEP_ARGS": _step_flags(run),
        "OPTIMIZER_ARGS": ["--lr 1e-4", "--train-iters 100", "--log-interval 1"],
        "DATA_ARGS": [
            "--mock-data",
            "--tokenizer-type NullTokenizer",
            f"--vocab-size {decoder.vocabulary}",
            "--eval-iters 0",
            "--eval-interval 1000",
        ],
    }
    arrays = "".join(
        f"\n{name}=(\n" + "".join(f"    {flag}\n" for flag in flags) + ")\n"
        for name, flags in groups.items()
    )
    return (
        "#!/bin/bash\n"
        + run.header("Megatron-LM 0.20", _USAGE, list(model_notes(decoder)))
        + "set -euo pipefail\n\nexport CUDA_DEVICE_MAX_CONNECTIONS=1\n"
        + f"GPUS_PER_NODE=${{GPUS_PER_NODE:-{run.nodes[1]}}}\n"
        + f"NNODES=$(({run.standard.mesh.size} / GPUS_PER_NODE))\n"
        + arrays
        + _LAUNCH
    )


def _parallel_flags(run: Runnable, has_experts: bool) -> Iterator[str]:
    standard = run.standard
    yield f"--tensor-model-parallel-size {standard.degree('tensor')}"
    yield from ["--sequence-parallel"] * standard.sequence
    if standard.context:
        yield f"--context-parallel-size {standard.degree('context')}"
        yield f"--cp-comm-type {_ATTENTION[standard.attention]}"
    if has_experts:
        yield f"--expert-model-parallel-size {standard.degree('expert')}"
        yield f"--expert-tensor-parallel-size {run.expert_tensor_degree}"
        yield "--moe-token-dispatcher-type alltoall"
    yield f"--pipeline-model-parallel-size {standard.degree('pipeline')}"
    counts = run.stage_layers
    if len(set(counts)) > 1:
        yield f"--pipeline-model-parallel-layout '{_layout(counts)}'"
    elif standard.virtual_stages > 1:
        yield f"--num-layers-per-virtual-pipeline-stage {counts[0]}"
    yield from ["--use-tp-pp-dp-mapping"] * (not is_in_order(standard, USUAL_ORDER))
    yield "--overlap-grad-reduce"
    if standard.zero:
        yield from ("--use-distributed-optimizer", "--overlap-param-gather")
        if standard.replicate:
            yield f"--num-distributed-optimizer-instances {standard.degree('replicate')}"


def _layout(counts: list[int]) -> str:
    """Write the stages' layers, as in `Et*3|(tttt|)*6t*3L`."""

    def layers(count: int) -> str:
        return f"t*{count}" if count > 2 else "t" * count

    runs = ((count, len(list(same))) for count, same in itertools.groupby(counts[1:-1]))
    middle = "".join(
        f"({layers(count)}|)*{times}" if times > 2 else f"{layers(count)}|" * times
        for count, times in runs
    )
    return f"E{layers(counts[0])}|{middle}{layers(counts[-1])}L"


def _step_flags(run: Runnable) -> Iterator[str]:
    yield f"--seq-length {run.tokens}"
    yield f"--micro-batch-size {run.microbatch}"
    yield f"--global-batch-size {run.batch}"
    yield from _precision_flags(run.precision)
    yield "--cross-entropy-loss-fusion"
    recompute = run.standard.recompute
    if recompute == ("attention",):
        yield "--recompute-granularity selective"
    elif recompute:
        count = first_layers_recomputed(run.standard, run.program)
        yield "--recompute-granularity full"
        yield f"--recompute-method {'block' if count else 'uniform'}"
        yield f"--recompute-num-layers {count or 1}"


def _precision_flags(precision: Precision) -> Iterator[str]:
    is_wide = precision.reduce == "float32"
    if precision.compute == "bfloat16":
        yield from ("--bf16", *["--grad-reduce-in-bf16"] * (not is_wide))
    elif precision.compute == "float16":
        yield from ("--fp16", *["--accumulate-allreduce-grads-in-fp32"] * is_wide)
    yield from ["--fp8-format hybrid"] * precision.fp8
