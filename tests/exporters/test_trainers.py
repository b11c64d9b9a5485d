"""Jobs for other trainers: read back, parsed by the trainers' own code, and trained on gloo.

The tests that need torchtitan or Megatron-LM are skipped unless those can be imported.
"""

import functools
import itertools
import os
import re
import sys
import textwrap
import types
import warnings

import pytest
import torch

import hp_explore as hp
from hp_explore.exporters import FORMATS
from hp_explore.plan.precision import Precision
from tests.support.gloo import on_workers, succeeded
from tests.support.models import llama3_program, tiny
from tests.support.trainer_jobs import BATCH, program_of, standard, with_starts, words_from_bash

pytestmark = pytest.mark.filterwarnings("ignore:torchtitan lacks")

BF16, HALF = {"precision": "bf16"}, {"precision": Precision("bfloat16", reduce="bfloat16")}
PIPELINE = {"sequence": True, "schedule": "interleaved", "microbatches": 4, **BF16}
THREE_AXES = {"pp": 2, "dp": 2, "tp": 2}
PLANS = {
    "megatron interleaved": lambda: with_starts(
        standard(THREE_AXES, zero=1, recompute="attention", **PIPELINE), 2, 4, 6
    ),
    "megatron uneven": lambda: with_starts(
        standard({"dp": 2, "pp": 2}, recompute="model.layers.{0,5}", microbatches=8, **HALF), 5
    ),
    "megatron context": lambda: standard(
        {"rep": 2, "dp": 2, "cp": 2}, attention="ring", zero=1, precision="fp16"
    ),
    "megatron experts": lambda: standard(
        {"dp": 2, "ep": 2, "tp": 2}, "experts", sequence=True, zero=1, **BF16
    ),
    "torchtitan interleaved": lambda: with_starts(
        standard(THREE_AXES, zero=3, recompute="layers", **PIPELINE), 1, 4, 7
    ),
    "torchtitan ddp": lambda: standard({"dp": 4}, recompute="model.layers.{2,5}", **BF16),
    "torchtitan experts": lambda: standard(
        {"dp": 2, "tp": 2}, "experts", expert="tp", sequence=True, zero=3, microbatches=2, **BF16
    ),
    "accelerate ddp": lambda: standard({"dp": 2}, microbatches=2, recompute="layers"),
    "accelerate deepspeed": lambda: standard({"dp": 16}, zero=2, microbatches=2, **HALF),
    "accelerate context": lambda: standard(
        {"rep": 2, "dp": 2, "cp": 2}, attention="all_gather", zero=3, recompute="layers", **HALF
    ),
}


def of(trainer):
    return pytest.mark.parametrize("case", [name for name in PLANS if name.startswith(trainer)])


@pytest.fixture
def exported(case, tmp_path):
    """The case's program and plan, and the file that it is written to."""
    trainer, name = case.split()[0], "experts" if "experts" in case else "llama"
    plan, path = PLANS[case](), tmp_path / FORMATS[trainer].filename
    hp.infer(program_of(name), plan).export(path, format=trainer)
    return program_of(name), plan, path


@of("")
def test_a_job_is_read_back_as_the_plan_that_it_was_written_from(exported):
    program, plan, path = exported
    with warnings.catch_warnings(action="error"):
        assert hp.import_plan(program, path) == plan


@pytest.mark.parametrize(
    "trainer, options, reason, nearest",
    [
        ("megatron", {"zero": 3}, "ZeRO 1, and the plan has ZeRO 3", "ZeRO 1"),
        ("megatron", {"schedule": "zero_bubble"}, "not zero-bubble", "1F1B"),
        ("torchtitan", {"zero": 3}, "always shards the sequence", "sequence parallel"),
        ("accelerate", {"zero": 3}, "no pipeline parallelism", "data 8, FSDP"),
    ],
)
def test_a_refusal_offers_the_nearest_plan_that_can_be_written(
    tmp_path, trainer, options, reason, nearest
):
    sharded = hp.infer(program_of(), standard(THREE_AXES, **options))
    with pytest.raises(hp.PlanError, match=rf"(?s){reason}.*nearest plan.*{nearest}") as refusal:
        sharded.export(tmp_path / "job", format=trainer)
    assert not (tmp_path / "job").exists() and refusal.value.nearest.mesh.size == 8
    hp.infer(program_of(), refusal.value.nearest).export(tmp_path / "job", format=trainer)


def test_a_plan_with_one_layout_of_its_own_is_refused(tmp_path):
    plan = standard({"tp": 2})
    plan = plan.replace(params={**plan.params, "model.layers.3.mlp.up_proj.weight": "[_, tp]"})
    with pytest.raises(hp.PlanError, match=r"layers\.3\.mlp\.up_proj\.weight as \[_, tp\]"):
        hp.infer(program_of(), plan).export(tmp_path / "job.sh")


def test_llama_3_is_torchtitan_s_own_flavor(tmp_path):
    program = llama3_program()
    with warnings.catch_warnings(action="error"):
        hp.infer(program, hp.Plan(hp.Mesh(dp=1))).export(tmp_path / "job.toml")
    assert 'name = "llama3"\nflavor = "8B"' in (tmp_path / "job.toml").read_text()


def stage_sizes(plan):
    starts = [int(name.rpartition(".")[2]) for name in plan.pipeline.starts]
    return [end - start for start, end in zip([0, *starts], [*starts, 8], strict=True)]


@of("megatron")
def test_megatron_validates_the_flags_and_makes_the_plan_s_stages(exported, monkeypatch):
    arguments = pytest.importorskip("megatron.training.arguments", exc_type=ImportError)
    from megatron.core import parallel_state
    from megatron.core.transformer.transformer_block import get_num_layers_to_build
    from megatron.training.argument_utils import core_transformer_config_from_args

    _, plan, path = exported
    words = words_from_bash(path.read_text())
    assert int(words[1]) * int(words[3]) == plan.mesh.size
    monkeypatch.setattr(sys, "argv", words[words.index("pretrain_gpt.py") :])
    monkeypatch.setattr(arguments, "get_device_arch_version", lambda: 9)
    card = types.SimpleNamespace(major=9, minor=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *device: card)
    monkeypatch.setenv("WORLD_SIZE", str(plan.mesh.size))
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    given = arguments.validate_args(arguments.parse_args())
    given.apply_rope_fusion = False  # It needs Transformer Engine, which needs a GPU.
    config = core_transformer_config_from_args(given)
    assert given.micro_batch_size * given.data_parallel_size * plan.microbatches == BATCH
    if plan.pipeline:
        virtual = config.virtual_pipeline_model_parallel_size
        sizes = []
        for stage, rank in itertools.product(range(virtual) if virtual else [None], range(2)):
            monkeypatch.setattr(parallel_state, "_MPU_PIPELINE_MODEL_PARALLEL_RANK", rank)
            sizes.append(get_num_layers_to_build(config, stage, rank))
        assert sizes == stage_sizes(plan)


@of("torchtitan")
def test_torchtitan_parses_the_config_and_builds_a_model_of_the_same_size(exported):
    pytest.importorskip("torchtitan.models.llama3", exc_type=ImportError)
    from torchtitan.config import ConfigManager
    from torchtitan.distributed import ParallelDims
    from torchtitan.protocols import train_spec

    program, plan, path = exported
    job = ConfigManager().parse_args(["--job.config_file", str(path)])
    names = ("data_parallel_replicate", "data_parallel_shard", "context_parallel")
    names += ("tensor_parallel", "pipeline_parallel", "expert_parallel", "expert_tensor_parallel")
    degrees = [getattr(job.parallelism, f"{name}_degree") for name in names]
    ParallelDims(*degrees, world_size=plan.mesh.size)  # It checks their product.
    source = re.search(r"custom_model\.py:\n((?:#  .*\n)+)", path.read_text())[1]
    train_spec._extra_train_specs.clear()
    exec(textwrap.dedent(re.sub("(?m)^#", "", source)), {})
    spec = train_spec.get_train_spec(job.model.name)
    with torch.device("meta"):
        model = spec.model_cls(spec.model_args[job.model.flavor])
    ours = sum(value.type.numel for value in program.params.values())
    assert sum(weight.numel() for weight in model.parameters()) == ours
    for part in job.parallelism.module_fqns_per_model_part or ():
        assert all(map(model.get_submodule, part))


def launch_environment(path):
    """What `accelerate launch` sets for its workers under this config."""
    from accelerate.commands import launch
    from accelerate.utils import prepare_multi_gpu_env

    words = ["--config_file", str(path), "--main_process_port", "0", "train.py"]
    given = launch._validate_launch_command(launch.launch_command_parser().parse_args(words))[0]
    return {k: v for k, v in prepare_multi_gpu_env(given).items() if os.environ.get(k) != v}


def train(model, batches, optimizer, backward, accumulating):
    for batch in batches:
        with accumulating(model):
            backward(model(input_ids=batch, labels=batch, use_cache=False).loss)
            optimizer.step()
            optimizer.zero_grad()


def with_accelerate(environment, model, ids, microbatches, rank):
    import accelerate

    os.environ.update(environment, LOCAL_WORLD_SIZE="4", MASTER_ADDR="127.0.0.1")
    # accelerate takes FSDP for GPUs alone. Told that these are such, it runs the same code on gloo.
    accelerate.PartialState(cpu=True).distributed_type = accelerate.DistributedType.MULTI_GPU
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=microbatches)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.5))
    batches = [part for step in ids for part in step.chunk(4)[rank].chunk(microbatches)]
    train(model, batches, optimizer, accelerator.backward, accelerator.accumulate)
    weights = {k.replace("_checkpoint_wrapped_module.", ""): v for k, v in model.named_parameters()}
    return {name: (tuple(v.to_local().shape), v.full_tensor()) for name, v in weights.items()}


def test_accelerate_trains_the_export_on_gloo_like_a_single_process(tmp_path):
    model, _ = tiny("llama", tie_word_embeddings=False)
    ids = torch.randint(3, 40, (2, 8, 8), generator=torch.Generator().manual_seed(0))
    program = hp.trace(
        model.train(), (), {"input_ids": ids[0], "labels": ids[0], "use_cache": False}
    )
    step = {"zero": 3, "microbatches": 2, "recompute": "layers"}
    plan = hp.preset(program, hp.Mesh(rep=2, dp=2), replicate="rep", data="dp", **step)
    sharded = hp.infer(program, plan)
    sharded.export(tmp_path / "job.yaml", format="accelerate")
    environment = launch_environment(tmp_path / "job.yaml")
    job = functools.partial(with_accelerate, environment, model, ids, 2)
    results = succeeded(on_workers(4, {"train": job})["train"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    train(model, ids, optimizer, torch.Tensor.backward, lambda model: torch.enable_grad())
    for rank, weights in enumerate(results):
        for name, expected in model.named_parameters():
            assert weights[name][0] == sharded.params[name].local_shape(expected.shape, rank)
            torch.testing.assert_close(weights[name][1], expected)


@of("accelerate")
def test_accelerate_s_own_loader_takes_the_config(exported):
    from accelerate.commands.config.config_args import load_config_from_file
    from accelerate.commands.launch import launch_command_parser

    _, plan, path = exported
    config = load_config_from_file(str(path))
    options = vars(launch_command_parser().parse_args(["train.py"]))
    assert config.num_processes == plan.mesh.size and config.mixed_precision == "bf16"
    assert {*config.fsdp_config, *config.deepspeed_config, *config.parallelism_config} <= {*options}
