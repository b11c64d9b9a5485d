"""Jobs as people keep them become the preset that they run, and what is left out is named."""

import json
import warnings

import pytest

import hp_explore as hp
from hp_explore.plan.precision import Precision
from tests.support.trainer_jobs import program_of, standard, with_starts

MEGATRON = """\
#!/bin/bash
#SBATCH --nodes=2
source ~/venv/bin/activate
TP=${TP:-2}   # Within a node.
GPUS=8
MODEL=(
    --num-layers 8 --hidden-size 64 --swiglu
    # --tensor-model-parallel-size 4
    --seq-length 16
)
STEP="--micro-batch-size 2 --global-batch-size $((2 * 16)) --bf16 --lr 3e-4"
srun torchrun --nnodes $SLURM_NNODES --nproc_per_node=$GPUS --master_addr $(hostname) \\
    pretrain_gpt.py "${MODEL[@]}" $STEP --data-path $1 \\
    --tensor-model-parallel-size $TP --sequence-parallel \\
    --pipeline-model-parallel-size 2 \\
    --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather FLAGS 2>&1 | tee log
"""
TITAN = """\
[metrics]
log_freq = 10

[training]
local_batch_size = 4  # On each replica.
seq_len = 16

[compile]
enable = true

[parallelism]
data_parallel_shard_degree = -1
tensor_parallel_degree = 2
"""
ACCELERATE = """\
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
downcast_bf16: 'no'
fsdp_config:
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_offload_params: false
  fsdp_sharding_strategy: HYBRID_SHARD
mixed_precision: bf16
num_machines: 2
num_processes: 8
tpu_env: []
"""
DEEPSPEED = {
    "train_batch_size": 32,
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 4,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 2, "overlap_comm": True, "reduce_bucket_size": 5e8},
}
HALF = Precision("bfloat16", reduce="bfloat16")


def read(source, name="llama", **options):
    """The plan, and the text of its warning."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        plan = hp.import_plan(program_of(name), source, **options)
    return plan, "\n".join(str(each.message) for each in said)


def megatron(flags=""):
    return MEGATRON.replace("FLAGS", flags)


def stages(plan):
    return [start.removeprefix("model.layers.") for start in plan.pipeline.starts]


@pytest.mark.parametrize(
    "encode", [str.encode, lambda t: t.replace("\n", "\r\n").encode("utf-8-sig")]
)
def test_a_slurm_script_for_megatron_is_known_by_its_content(tmp_path, encode):
    (tmp_path / "job").write_bytes(encode(megatron()))
    step = {"sequence": True, "zero": 1, "microbatches": 4, "precision": "bf16"}
    expected = with_starts(standard({"pp": 2, "dp": 4, "tp": 2}, **step), 4)
    assert read(tmp_path / "job") == (expected, "")


@pytest.mark.parametrize(
    "flags, starts",
    [
        ("--num-layers-per-virtual-pipeline-stage 2", ["2", "4", "6"]),
        ("--decoder-last-pipeline-num-layers 3", ["5"]),
        ("--decoder-first-pipeline-num-layers 2 --num-virtual-stages-per-pipeline-rank 2", "145"),
        ("--pipeline-model-parallel-layout 'Et|(t*3|)*2,tL'", ["1", "4", "7"]),
        ("--pipeline-model-parallel-layout 'Et*8|L'", ["lm_head"]),
    ],
)
def test_megatron_s_stages(flags, starts):
    assert stages(read(megatron(flags))[0]) == list(starts)


@pytest.mark.parametrize("line", ["-N2", "-N 2  # Two.", "--time=1:00 --nodes 2"])
def test_slurm_s_other_spellings(line):
    assert read(megatron().replace("--nodes=2", line))[0].mesh.size == 16


def test_megatron_s_block_method_recomputes_the_first_layers_of_each_stage():
    flags = "--recompute-granularity full --recompute-method block --recompute-num-layers 1"
    assert read(megatron(flags))[0].recompute == ("model.layers.{0,4}",)


def test_experts_take_their_ranks_from_data_parallelism():
    text = "torchrun --nproc_per_node 8 pretrain_gpt.py \\\n --expert-model-parallel-size 4 --bf16"
    assert read(text, "experts")[0] == standard({"dp": 2, "ep": 4}, "experts", precision="bf16")


@pytest.mark.parametrize(
    "flags, named",
    [
        ("--cpu-offloading-num-layers 2", "--cpu-offloading-num-layers"),
        ("--context-paralel-size 2", "did you mean --context-parallel-size?"),
        ("--optimizer muon", "--optimizer"),
        ("$EXTRA_ARGS", "$EXTRA_ARGS"),
        ("--log-interval 1 $(cat more)", "$(cat more)"),
        ("--num-layers 32", "it has 32 layers, not 8"),
        ("--global-batch-size 64", "trace with batch=64"),
        ("--seq-length 4096", "trace with tokens=4096"),
    ],
)
def test_what_the_plan_leaves_out_is_named(flags, named):
    assert named in read(megatron(flags))[1]


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("${TP:-2}", "$2", r"line 14: --tensor-model-parallel-size: .* depends on \$2"),
        ("${TP:-2}", "two", "line 14: .* whole number"),
        ("${TP:-2}", "3", "pipeline 2 × tensor 3 makes 6, which does not divide its 16"),
        ("--sequence-parallel \\", "--sequence-parallel \\ ", "line 15: .* a command of its own"),
        ("#SBATCH --nodes=2", "", "does not say how many devices"),
        ("GPUS=8", "GPUS=8\ntorchrun pretrain_gpt.py --fp16", "another job"),
        ("--lr 3e-4", "--num-layers-per-virtual-pipeline-stage 3", "equal stages of 3"),
    ],
)
def test_a_job_that_cannot_be_read_says_why(old, new, message):
    with pytest.raises(hp.PlanError, match=message):
        read(megatron().replace(old, new))


def test_torchtitan_s_defaults_are_fsdp_and_every_second_layer_recomputed():
    step = {"sequence": True, "zero": 3, "precision": "bf16"}
    expected = standard({"dp": 8, "tp": 2}, recompute="model.layers.{1,3,5,7}", **step)
    assert read(TITAN, mesh=16) == (expected, "")
    assert list(read(TITAN, mesh=hp.Mesh(fsdp=8, model=2))[0].mesh.shape) == ["fsdp", "model"]


def test_flags_override_torchtitan_s_toml_whose_end_stages_have_a_layer_less(tmp_path):
    (tmp_path / "llama.toml").write_text(TITAN + "enable_async_tensor_parallel = true\n")
    (tmp_path / "go.sh").write_text(
        "NGPU=64 CONFIG_FILE=./configs/llama.toml ./run_train.sh "
        "--parallelism.pipeline-parallel-degree 4 --activation_checkpoint.mode=none"
    )
    plan, said = read(tmp_path / "go.sh")
    assert (plan.mesh, plan.microbatches, plan.recompute) == (hp.Mesh(pp=4, dp=8, tp=2), 4, ())
    assert stages(plan) == ["2", "5", "7"]  # Ten, with the embedding and the head, as 3, 3, 2, 2.
    assert said.endswith("estimate: parallelism.enable_async_tensor_parallel.")


def test_accelerate_s_hybrid_shard_is_hsdp_over_its_machines():
    plan, said = read(ACCELERATE)
    assert plan == standard({"rep": 2, "dp": 4}, zero=3, precision=HALF)
    assert said.endswith("limits:\n- It gives no batch size, so the plan has one microbatch.")


def test_deepspeed_s_three_batch_sizes_give_the_devices():
    assert read(DEEPSPEED) == (standard({"dp": 4}, zero=2, microbatches=4, precision=HALF), "")
    offloaded = {"stage": 3, "offload_param": {"device": "cpu"}}
    assert "offload_param.device" in read(DEEPSPEED | {"zero_optimization": offloaded})[1]


def test_a_script_s_flags_fill_in_what_deepspeed_s_json_leaves_to_auto():
    config = dict.fromkeys(DEEPSPEED, "auto") | {"bf16": {"enabled": "auto"}}
    text = (
        f"cat > ds.json <<EOF\n{json.dumps(config | {'zero_optimization': {'stage': 1}})}\nEOF\n"
        "deepspeed --num_gpus 4 train.py --deepspeed ds.json --bf16 True --gradient_checkpointing "
        "--per_device_train_batch_size 4 --gradient_accumulation_steps 2 --learning_rate 1e-5"
    )
    step = {"zero": 1, "microbatches": 2, "recompute": "layers", "precision": HALF}
    assert read(text) == (standard({"dp": 4}, **step), "")
    with pytest.raises(hp.PlanError, match=r"--deepspeed: There is no file other\.json"):
        read(text.replace("--deepspeed ds.json", "--deepspeed other.json"))
